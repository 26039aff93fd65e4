"""Measures Python work by counting, since a timed test would be flaky."""

import sys


def lines_run(function):
    """How many lines of Python `function()` executes."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count
