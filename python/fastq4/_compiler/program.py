"""TracedProgram: one trace of a function, fused, planned and ready to run."""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from .._backends.dispatch import Definition, Program
from .._core.arrays import FLOAT32, Array, clean
from .._core.primitives import Operand, Step
from .._core.results import new_result
from .._core.tracing import tracing
from .._ops.call import Call
from .._ops.elementwise import copy_into
from .._ops.kv_cache import Append, KVCache, TracedRows, commit_appends
from .arena import plan_arena
from .arguments import Signature, fields_of, make_record, rebuild, sequence_maker
from .captures import Captures
from .fusion import fuse
from .gpu_fusion import fuse_for_gpu
from .guards import Guards
from .trace import Trace
from .traced import Buffer, Inputs, Traced, buffers_in, read_view

# Makes the function's return value from the program's arrays and the call's inputs.
_ResultBuilder = Callable[[list[Array], Inputs], Any]


class TracedProgram:
    """One trace, ready to run. A run does not modify it, so threads can share it."""

    def __init__(self, function: Callable[..., Any], signature: Signature, inputs: int) -> None:
        captures = Captures(function)
        trace = Trace(inputs)
        results = _Results(trace)
        tracing.tracer = trace
        try:
            arguments, keywords = rebuild(signature, trace, itertools.count())
            self._build_result = results.plan(function(*arguments, **(keywords or {})))
        finally:
            tracing.tracer = None

        self.guards = Guards(captures, Captures(function), trace)
        steps = fuse(trace.steps, results.written)
        self._slots = slots = _ArraySlots(written := results.written)
        self._program = Program(
            _define(steps, written, slots),
            lambda: _define(fuse_for_gpu(steps, written), written, slots),
        )
        self._result_layouts = [(value.shape, value.dtype) for value in results.written.values()]

        self._backend = trace.backend
        read = (*steps, *results.passed_through, *trace.checks.values())
        self._fetches = trace.buffers.fetches_for(buffers_in(read))
        self._empty_slots = [None] * (trace.buffers.slot_count - inputs)
        self._flags = [(flag.buffer.slot, fail) for fail, flag in trace.flags.items()]
        self._captured_caches = trace.captured_caches
        self._appends = [(slot, cache._state.length) for slot, cache in trace.stand_ins.items()]
        # The trace's reference cycles would keep captured weights alive until the next collection.
        vars(trace.buffers).clear()

    def run(self, call: Call, inputs: Inputs) -> Any:
        settings = call.settings
        if self._backend:
            if call.backend not in (None, "auto", self._backend):
                raise call.error(
                    f"backend is {call.backend!r}, but an operation names {self._backend!r}"
                )
            settings = settings._replace(backend=self._backend)
        argument_count = len(inputs)
        inputs += self._empty_slots
        appends = self._read_caches(call, inputs, argument_count) if self._appends else []
        for slot, fetch in self._fetches:
            inputs[slot] = fetch(inputs)

        arrays = self._slots.arrays.copy()
        for index, (shape, dtype) in enumerate(self._result_layouts):
            arrays[index] = new_result(shape, dtype)
        for index, slot in self._slots.fetched:
            arrays[index] = inputs[slot]
        self._program.run(call.function, settings, arrays)
        for slot, fail in self._flags:
            if inputs[slot][0]:
                fail(call.function)
        result = self._build_result(arrays, inputs)
        if appends:
            commit_appends(call.function, appends)
        return result

    def _read_caches(self, call: Call, inputs: Inputs, argument_count: int) -> list[Append]:
        """Replaces each cache in `inputs` by its state. Returns the caches that will grow."""
        for value in inputs[:argument_count] if self._captured_caches else ():
            if isinstance(value, KVCache) and value in self._captured_caches:
                raise call.error("a cache is both an argument and captured by the function")
        for cache, slot in self._captured_caches.items():
            inputs[slot] = cache
        appends = []
        for slot, rows in self._appends:
            cache = inputs[slot]
            inputs[slot] = state = cache._state
            if rows:
                state.prepare_append(call.function, rows)
                appends.append((cache, state, rows))

        # After a `truncate`, an argument may be a view of rows that this call will overwrite.
        views = [i for i in range(argument_count) if getattr(inputs[i], "base", None) is not None]
        if views:
            written = {id(array) for _, state, _ in appends for array in (state.keys, state.values)}
            for slot in views:
                if id(inputs[slot].base) in written:
                    inputs[slot] = _copy_with_strides(inputs[slot])
        return appends


class _Results:
    """Works out how to build a function's return value, with new arrays on each call."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.written: dict[Buffer, Traced] = {}  # results that steps write directly
        self.passed_through: list[Traced] = []  # results that are copies of inputs

    def plan(self, value: Any) -> _ResultBuilder:
        if isinstance(value, tuple | list):
            make, items = sequence_maker(type(value)), [self.plan(item) for item in value]
            return lambda arrays, inputs: make([item(arrays, inputs) for item in items])
        if isinstance(value, dict):
            keys, values = list(value), self.plan(list(value.values()))
            return lambda arrays, inputs: dict(zip(keys, values(arrays, inputs), strict=True))
        if dataclasses.is_dataclass(type(value)):
            kind, fields = type(value), self.plan(fields_of(value))
            return lambda arrays, inputs: make_record(kind, fields(arrays, inputs))
        if isinstance(value, np.ndarray | np.generic):
            self._trace.captured_arrays.append(value)
            return lambda *_: value.copy()
        if value is None or isinstance(value, str | numbers.Number):
            return lambda *_: value
        if isinstance(value, TracedRows):
            value.refuse()
        if not isinstance(value, Traced):
            name = type(value).__name__
            raise TypeError(f"compile: returning a {name} cannot be traced; return arrays")
        return self._plan_array(value)

    def _plan_array(self, value: Traced) -> _ResultBuilder:
        call = self._trace.begin("compile", None)
        call.array("the result", value)
        if value.buffer.fetch is not None:
            self.passed_through.append(value)
            if value.dtype.kind not in "iu":
                return lambda _, inputs: clean(read_view(value, inputs), FLOAT32).copy()
            return lambda _, inputs: read_view(value, inputs).copy()[()]
        is_whole = value.is_contiguous and value.nbytes == value.buffer.nbytes
        if not is_whole or value.buffer in self.written:
            if value.dtype != FLOAT32:
                return self._plan_integer_view(value)
            whole = call.new(value.shape)
            copy_into(call, value, whole)
            value = whole
        index = len(self.written)
        self.written[value.buffer] = value
        return lambda arrays, _: arrays[index]

    def _plan_integer_view(self, view: Traced) -> _ResultBuilder:
        """No step copies integers, so the whole buffer is a result, and NumPy copies the view."""
        buffer, dtype = view.buffer, view.dtype
        whole = Traced(view.buffers, buffer, (buffer.nbytes // dtype.itemsize,), dtype)
        self.written.setdefault(buffer, whole)
        index, shape, place = (
            list(self.written).index(buffer),
            view.shape,
            (view.offset, view.strides),
        )
        return lambda arrays, _: np.ndarray(shape, dtype, arrays[index], *place).copy()


class _ArraySlots:
    """Numbers a program's arrays: 0 is the arena, then come the results, then the inputs."""

    def __init__(self, results: Iterable[Buffer]) -> None:
        self._slots: dict[object, int] = {result: 1 + i for i, result in enumerate(results)}
        self.arrays: list[Any] = [None] * len(self._slots)  # captured arrays, or None until a call
        self.fetched: list[tuple[int, int]] = []  # (index in `arrays`, slot in the call's inputs)

    def locate(self, offsets: dict[Buffer, int], operand: Operand) -> tuple[int, int]:
        is_traced = isinstance(operand, Traced)
        key, offset = (operand.buffer, operand.offset) if is_traced else (id(operand), 0)
        if key in offsets:
            return 0, offsets[operand.buffer] + offset
        if key not in self._slots:
            if is_traced:
                self.fetched.append((len(self.arrays), operand.buffer.slot))
            self.arrays.append(None if is_traced else operand)
            self._slots[key] = len(self.arrays)
        return self._slots[key], offset


def _define(steps: list[Step], results: Collection[Buffer], slots: _ArraySlots) -> Definition:
    offsets, arena_bytes = plan_arena(steps, results)
    return steps, functools.partial(slots.locate, offsets), arena_bytes


def _copy_with_strides(view: Any) -> Array:
    """The trace may rely on the view's strides, so the whole array behind it is copied."""
    offset = view.ctypes.data - view.base.ctypes.data
    return np.ndarray(view.shape, view.dtype, view.base.copy(), offset, view.strides)
