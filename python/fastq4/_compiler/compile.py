"""`compile`: traces a function into a program, and runs that in one native call."""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .._backends.dispatch import Program, device_for
from .._core.arrays import FLOAT32, Array, clean
from .._core.primitives import Operand
from .._core.settings import for_call, state
from .._ops.attention import CachedSoFar, KVCache
from .._ops.call import Call
from .._ops.elementwise import copy_into
from .arguments import Signature, describe, fields_of, make_record, rebuild, sequence_maker
from .planning import fuse, plan_arena
from .trace import Trace
from .traced import Buffer, Inputs, Traced, read_view

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 64  # for each function; the least recently used goes first

_ResultBuilder = Callable[[list[Array], Inputs], Any]


class _Slots:
    """Numbers the arrays of a program: the arena is 0, then come the results, then the inputs."""

    def __init__(self, offsets: dict[Buffer, int], results: Iterable[Buffer]) -> None:
        self._offsets = offsets
        self._slots: dict[object, int] = {result: 1 + i for i, result in enumerate(results)}
        self.arrays: list[Any] = [None] * len(self._slots)  # the constants, and room for the rest
        self.fetchers: list[tuple[int, Callable[[Inputs], Array]]] = []

    def locate(self, operand: Operand) -> tuple[int, int]:
        is_traced = isinstance(operand, Traced)
        key, offset = (operand.buffer, operand.offset) if is_traced else (id(operand), 0)
        if key in self._offsets:
            return 0, self._offsets[operand.buffer] + offset
        if key not in self._slots:
            if is_traced:
                self.fetchers.append((len(self.arrays), operand.buffer.fetch))
            self.arrays.append(None if is_traced else operand)
            self._slots[key] = len(self.arrays)
        return self._slots[key], offset


class _Program:
    """One trace of a function. Nothing in it changes when it runs, so threads can share it."""

    def __init__(self, function: Callable[..., Any], signature: Signature, inputs: int) -> None:
        trace = Trace(inputs)
        self._results: dict[Buffer, Traced] = {}
        state.trace = trace
        try:
            arguments, keywords = rebuild(signature, trace, itertools.count())
            self._build_result = self._plan_result(trace, function(*arguments, **(keywords or {})))
        finally:
            state.trace = None

        steps = fuse(trace.steps, self._results)
        offsets, arena_bytes = plan_arena(steps, self._results)
        self._slots = _Slots(offsets, self._results)
        self._steps = Program(steps, self._slots.locate, arena_bytes)
        self._backend = trace.backend
        self._result_kinds = [(result.shape, result.dtype) for result in self._results.values()]
        self._captured, self._checks = trace.captured, trace.checks
        self._appends = [(cache.slot, cache.appended) for cache in trace.caches]
        vars(trace).clear()  # its cycles would keep captured weights until the next collection

    def _plan_result(self, trace: Trace, value: Any) -> _ResultBuilder:
        """Results get new arrays on each call, which the steps write directly where they can."""
        if isinstance(value, tuple | list):
            make, items = sequence_maker(type(value)), [self._plan_result(trace, v) for v in value]
            return lambda arrays, inputs: make([item(arrays, inputs) for item in items])
        if isinstance(value, dict):
            keys, values = list(value), self._plan_result(trace, list(value.values()))
            return lambda arrays, inputs: dict(zip(keys, values(arrays, inputs), strict=True))
        if dataclasses.is_dataclass(type(value)):
            kind, fields = type(value), self._plan_result(trace, fields_of(value))
            return lambda arrays, inputs: make_record(kind, fields(arrays, inputs))
        if isinstance(value, np.ndarray):
            return lambda *_: value.copy()
        if value is None or isinstance(value, str | numbers.Number | np.generic):
            return lambda *_: value
        if isinstance(value, CachedSoFar):
            value.refuse()
        if not isinstance(value, Traced):
            name = "KVCache" if isinstance(value, KVCache) else type(value).__name__
            raise TypeError(f"compile: returning a {name} cannot be traced; return arrays")

        call = trace.begin("compile", None)
        call.array("the result", value)
        if value.buffer.fetch is not None:
            if value.dtype.kind not in "iu":
                return lambda _, inputs: clean(read_view(value, inputs), FLOAT32).copy()
            return lambda _, inputs: read_view(value, inputs).copy()[()]
        is_whole = value.is_contiguous and value.nbytes == value.buffer.nbytes
        if not is_whole or value.buffer in self._results:
            if value.dtype != FLOAT32:
                raise TypeError("compile: a Q8's values can be traced into one result, whole")
            value = copy_into(call, value, call.new(value.shape))
        place = len(self._results)
        self._results[value.buffer] = value
        return lambda arrays, _: arrays[place]

    def run(self, call: Call, inputs: Inputs) -> Any:
        settings = call.settings
        if self._backend:
            if call.backend not in (None, "auto", self._backend):
                raise call.error(
                    f"backend is {call.backend!r}, but an operation names {self._backend!r}"
                )
            settings = settings._replace(backend=self._backend)
        if self._captured and not set(map(id, self._captured)).isdisjoint(map(id, inputs)):
            raise call.error("a cache is both an argument and captured by the function")
        inputs += self._captured
        ends: list[tuple[KVCache, int]] = []
        for slot, count in self._appends:
            cache = inputs[slot]
            inputs[slot] = snapshot = cache._snapshot()
            if count:
                ends.append((cache, cache._claim_rows(call.function, snapshot.position, count)))
        views = [(slot, v) for slot, v in enumerate(inputs) if getattr(v, "base", None) is not None]
        if ends and views:  # one may show rows that are about to be overwritten
            storage = {id(rows) for cache, _ in ends for rows in (cache._keys, cache._values)}
            for slot, view in views:
                if id(view.base) in storage:
                    inputs[slot] = _copy_with_strides(view)
        for check in self._checks:
            check(inputs)

        arrays = self._slots.arrays.copy()
        for place, (shape, dtype) in enumerate(self._result_kinds):
            arrays[place] = np.empty(shape, dtype)
        for place, fetch in self._slots.fetchers:
            arrays[place] = fetch(inputs)
        self._steps.run(call.function, settings, arrays)
        result = self._build_result(arrays, inputs)
        for cache, end in ends:  # only now, so that a failed call leaves its caches as they were
            cache._position = end
        return result


def _copy_with_strides(view: Any) -> Array:
    """The trace may rely on the strides, so the array behind the view is copied."""
    offset = view.ctypes.data - view.base.ctypes.data
    return np.ndarray(view.shape, view.dtype, view.base.copy(), offset, view.strides)


class Compiled:
    """A function with its traces. A built-in one serves every caller, so it keeps more."""

    def __init__(self, function: Callable[..., Any], traces: int = 8 * MAX_TRACES) -> None:
        self._function = function
        self._program_for = functools.lru_cache(traces)(functools.partial(_Program, function))

    def run(self, call: Call, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if state.trace is not None:  # becomes part of the caller's program
            state.trace.begin(call.function, call.backend)
            return self._function(*arguments, **keywords)
        inputs: Inputs = []
        signature = describe(call.function, (arguments, keywords or None), inputs)
        return self._program_for(signature, len(inputs)).run(call, inputs)


def compile(fn: Callable[P, R], *, backend: str | None = None) -> Callable[P, R]:
    """Makes each call of `fn`, a function built from fastq4's operations, one native dispatch.

    `fn` is traced once for each set of input shapes. Arrays, Python ints and caches are run-time
    inputs. Strings, booleans, Python floats outside lists, and a dataclass's ints are constants,
    so a new one is traced anew.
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
