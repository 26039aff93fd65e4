"""Measures Python work by counting, since a timed test would be flaky."""

import sys


def lines_run(function, folder=""):
    """How many lines of Python `function()` executes, in files under `folder` if it is given."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(folder) else None)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count
