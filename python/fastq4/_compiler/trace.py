"""Records the steps of a function that is being compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core.arrays import FLOAT32, INT64, Array, Shape, as_array, check_real, clean
from .._core.primitives import Operand, Step
from .._ops.call import Call, Fail
from .._ops.elementwise import copy_into
from .._ops.kv_cache import KVCache
from .._tensor.kv_state import KVState
from .traced import Buffers, Inputs, Traced, byte_span, read_view, untraceable


class Trace:
    """The steps, checks and caches that one run of a function on traced values recorded."""

    def __init__(self, argument_count: int) -> None:
        self.buffers = Buffers(argument_count)
        self.steps: list[Step] = []
        self.backend: str | None = None  # set if an operation names one
        self.stand_ins: dict[int, KVCache] = {}  # by the slot of the real cache
        self.captured_caches: dict[KVCache, int] = {}  # each with its slot
        self.checks: dict[object, Traced] = {}  # see Call.check
        self.flags: dict[Fail, Traced] = {}  # see Call.run_flagged
        self.captured_arrays: list[Any] = []  # the arrays and tensors that are not arguments
        self.has_array_settings = False

    def begin(self, function: str, backend: str | None) -> Call:
        call = TracedCall(function, backend, self)
        if backend not in (None, "auto"):
            if self.backend not in (None, backend):
                raise call.error(
                    f"backend is {backend!r}, but one program cannot also run on {self.backend!r}"
                )
            self.backend = backend
        return call

    def note_setting(self, value: Any) -> None:
        if isinstance(value, np.generic):
            self.captured_arrays.append(value)
        elif hasattr(value, "shape"):
            self.has_array_settings = True

    def add_cache(self, slot: int, shape: Shape, dtype: np.dtype[Any]) -> KVCache:
        """Makes the stand-in for a cache. Each call puts the real cache's state in `slot`."""
        fetched = self.buffers.fetched
        self.stand_ins[slot] = cache = object.__new__(KVCache)
        cache._state = KVState(
            keys=fetched(lambda inputs: inputs[slot].keys, shape, dtype),
            values=fetched(lambda inputs: inputs[slot].values, shape, dtype),
            length=0,
            start=fetched(lambda inputs: np.array(inputs[slot].length, INT64), (), INT64),
            position=fetched(lambda inputs: np.array(inputs[slot].position, INT64), (), INT64),
        )
        return cache


class TracedCall(Call):
    """A call that records its steps. Its operands are traced values, or captured arrays."""

    __slots__ = ("buffers", "trace")

    def __init__(self, function: str, backend: str | None, trace: Trace) -> None:
        super().__init__(function, backend)
        self.trace, self.buffers = trace, trace.buffers

    def array(self, name: str, value: Any) -> Operand:
        if isinstance(value, Traced):
            if value.buffers is not self.buffers:
                raise TypeError(f"{self.function}: {name} was traced in another compiled function")
            _check_not_stale(value)
            return value
        if type(value) in (list, tuple) and _holds_arrays(value):
            return self._stack(name, value)
        array = super().array(name, value)
        is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        if is_tensor or isinstance(value, np.ndarray | np.generic):
            self.trace.captured_arrays.append(value)
        return self._movable(name, value, array) if is_tensor and array.size else array

    def cache(self, cache: Any) -> Any:
        state, trace = cache._state, self.trace
        if state.start is not None:
            self.array("the cache", state.start)
            return cache
        if cache not in trace.captured_caches:
            trace.captured_caches[cache] = slot = self.buffers.new_slot()
            trace.add_cache(slot, state.keys.shape, state.keys.dtype)
        return trace.stand_ins[trace.captured_caches[cache]]

    def convert(self, array: Operand, dtype: np.dtype[Any]) -> Operand:
        if isinstance(array, np.ndarray):
            if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
                return array
            # A captured array may change between calls, so each call converts it again.
            return self.buffers.fetched(lambda _: clean(array, dtype), array.shape, dtype)
        _check_not_stale(array)
        is_usable = array.dtype == dtype and array.buffer.is_aligned
        if is_usable and array.is_contiguous:
            return array
        if is_usable and dtype == FLOAT32:
            return copy_into(self, array, self.new(array.shape))
        if array.buffer.fetch is None:
            raise untraceable(f"{self.function}: converting or gathering a result of {array.dtype}")
        return self.buffers.fetched(
            lambda inputs: clean(read_view(array, inputs), dtype), array.shape, dtype, [array]
        )

    def check(self, check: Callable[[Any], None], array: Operand) -> None:
        """Makes each call run `check` while it fetches its inputs, once for each array."""

        def fetch(inputs: Inputs) -> Array:
            check(contents := read_view(array, inputs))
            return contents

        is_input = not isinstance(array, Traced) or array.buffer.fetch is not None
        if is_input and (check, id(array)) not in self.trace.checks:
            self.trace.checks[check, id(array)] = self.buffers.fetched(fetch, (), INT64, [array])

    def run_flagged(self, make_step: Callable[[Operand], Step], fail: Fail) -> None:
        """Steps that fail in the same way share a flag, which each call checks at its end."""
        flags, int32 = self.trace.flags, np.dtype(np.int32)
        if fail not in flags:
            flags[fail] = self.buffers.fetched(lambda _: np.zeros(1, int32), (1,), int32)
        self.run(make_step(flags[fail]))

    def new(self, shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Operand:
        return self.buffers.new(shape, dtype)

    def result(self, shape: Shape, out: Any, may_be: tuple[str, ...] = ()) -> Operand:
        if out is not None:
            raise TypeError(f"{self.function}: out cannot be traced; return the result instead")
        return self.new(shape)

    def run(self, step: Step) -> None:
        self.trace.steps.append(step)

    def _movable(self, name: str, tensor: Any, first_view: Array) -> Traced:
        """A captured PyTorch or MLX tensor. Its memory may move, so each call views it again."""
        function, layout = self.function, _layout_of(first_view)
        shape, dtype, strides, is_aligned = layout
        elements = byte_span(shape, strides, dtype) // dtype.itemsize

        def fetch(_: Inputs) -> Array:
            array = as_array(function, name, tensor)
            if _layout_of(array) != layout:
                raise ValueError(
                    f"{function}: {name} is a captured tensor whose shape, type or strides have "
                    "changed; compile the function again"
                )
            return as_strided(array, (elements,), (dtype.itemsize,), writeable=False)

        return self.buffers.fetched(fetch, shape, dtype, strides=strides, is_aligned=is_aligned)

    def _stack(self, name: str, items: Any) -> Traced:
        """Makes one array, on each call, from a list of inputs or captured arrays."""
        parts = [self.array(name, item) for item in items]
        if any(isinstance(part, Traced) and part.buffer.fetch is None for part in parts):
            raise untraceable(f"{self.function}: making {name} from a list of results")
        if len({part.shape for part in parts}) > 1:
            raise self.error(f"{name} cannot be read as an array: its items differ in shape")
        for item, part in zip(items, parts, strict=True):
            check_real(self.function, name, item, part.dtype)
        dtype: np.dtype[Any] = INT64
        if any(part.dtype.kind not in "iu" for part in parts):  # wider floats keep their range
            dtype = np.result_type(FLOAT32, *{p.dtype for p in parts if p.dtype.kind == "f"})

        def fetch(inputs: Inputs) -> Array:
            return np.array([clean(read_view(part, inputs), dtype) for part in parts])

        return self.buffers.fetched(fetch, (len(parts), *parts[0].shape), dtype, parts)


def _holds_arrays(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, Traced | np.generic) or hasattr(value, "__dlpack__")


def _layout_of(array: Array) -> tuple[Shape, np.dtype[Any], Shape, bool]:
    return array.shape, array.dtype, array.strides, array.flags.aligned


def _check_not_stale(value: Traced) -> None:
    if value.buffer.is_stale:
        raise TypeError(
            "using a value after changing it in place under another name cannot be traced; "
            "write x = x + y instead of x += y"
        )
