"""`compile`: keeps a function's traces, and finds the one that fits a call's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._backends.dispatch import device_for
from .._core.settings import for_call
from .._core.tracing import tracing
from .._ops.call import Call
from .arguments import Arguments
from .program import TracedProgram

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 64  # for each function; the least recently used is dropped first


class _Entry:
    """The latest trace for one signature."""

    program: TracedProgram | None = None


class Compiled:
    """A function and its traces. The default limit is for composites, which all callers share."""

    def __init__(self, function: Callable[..., Any], traces: int = 8 * MAX_TRACES) -> None:
        self._function = function
        self._entry_for = functools.lru_cache(traces)(lambda signature: _Entry())

    def run(self, call: Call, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if tracing.tracer is not None:  # its steps become part of the caller's program
            tracing.tracer.begin(call.function, call.backend)
            return self._function(*arguments, **keywords)
        given = Arguments(call.function)
        signature = given.describe((arguments, keywords or None))
        entry = self._entry_for(signature)
        program = entry.program
        if program is None or not program.guards.hold():
            program = entry.program = TracedProgram(self._function, signature, len(given.inputs))
        return program.run(call, given.inputs)


def compile(fn: Callable[P, R], *, backend: str | None = None) -> Callable[P, R]:
    """Makes each call of `fn`, a function built from fastq4's operations, one native call.

    `fn` is traced once for each set of input shapes. Arrays, Python ints and caches are run-time
    inputs. Strings, booleans, Python floats outside lists, and a dataclass's ints are constants,
    so a new value of one is traced again.

    Each call reads captured arrays again. If another captured value has changed, such as a
    global, an attribute or a list, `fn` is traced again.
    """
    if not callable(fn):
        raise TypeError(f"compile: fn must be callable, not {type(fn).__name__}")
    if backend is not None:
        device_for("compile", for_call("compile", backend).backend, 0)
    name = getattr(fn, "__name__", "compiled function")
    compiled = Compiled(fn, MAX_TRACES)

    @functools.wraps(fn)
    def run(*arguments: P.args, **keywords: P.kwargs) -> R:
        result: R = compiled.run(Call(name, backend), arguments, keywords)
        return result

    return run
