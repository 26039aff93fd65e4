"""Records the steps of a function that is being compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core.arrays import FLOAT32, INT64, Array, Shape, as_array, clean
from .._core.dlpack import can_move
from .._core.primitives import Operand, Step
from .._ops.attention import CachedSoFar, KVCache
from .._ops.call import Call
from .._ops.elementwise import copy_into
from .traced import Buffer, Inputs, Traced, read_view, untraceable


class Trace:
    def __init__(self, argument_count: int) -> None:
        self.steps: list[Step] = []
        self.backend: str | None = None  # if an operation named one
        self.argument_count = argument_count
        self.captured: list[KVCache] = []
        self.caches: list[TracedCache] = []
        self.checks: list[Callable[[Inputs], None]] = []  # run before each dispatch

    def begin(self, function: str, backend: str | None) -> Call:
        call = TracedCall(function, backend, self)
        if backend not in (None, "auto"):
            if self.backend not in (None, backend):
                raise call.error(
                    f"backend is {backend!r}, but one program cannot also run on {self.backend!r}"
                )
            self.backend = backend
        return call

    def new(self, shape: Shape, dtype: np.dtype[Any]) -> Traced:
        """A value that a step will write."""
        return Traced(self, Buffer(math.prod(shape) * dtype.itemsize), shape, dtype)

    def fetched(
        self, fetch: Callable[[Inputs], Array], shape: Shape, dtype: np.dtype[Any]
    ) -> Traced:
        """A value that `fetch` gives, contiguous, at the start of each call."""
        return Traced(self, Buffer(math.prod(shape) * dtype.itemsize, fetch), shape, dtype)

    def stand_in_for(self, cache: KVCache) -> TracedCache:
        """For a cache that the function refers to without receiving it as an argument."""
        if cache not in self.captured:
            self.captured.append(cache)
            keys = cache._keys
            TracedCache(self, self.argument_count + len(self.captured) - 1, keys.shape, keys.dtype)
        slot = self.argument_count + self.captured.index(cache)
        return next(traced for traced in self.caches if traced.slot == slot)


def _holds_traced(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_traced, value))
    return isinstance(value, Traced)


def _layout_of(array: Array) -> tuple[Shape, np.dtype[Any], Shape, bool]:
    return array.shape, array.dtype, array.strides, array.flags.aligned


def _check_fresh(value: Traced) -> None:
    if value.buffer.is_stale:
        raise TypeError(
            "using a value after changing it in place under another name cannot be traced; "
            "write x = x + y instead of x += y"
        )


class TracedCall(Call):
    __slots__ = ("trace",)

    def __init__(self, function: str, backend: str | None, trace: Trace) -> None:
        super().__init__(function, backend)
        self.trace = trace

    def array(self, name: str, value: Any) -> Operand:
        if isinstance(value, Traced):
            if value.trace is not self.trace:
                raise TypeError(f"{self.function}: {name} was traced in another compiled function")
            _check_fresh(value)
            return value
        if type(value) in (list, tuple) and _holds_traced(value):
            return self._gather(name, value)
        array = super().array(name, value)
        return self._afresh(name, value, array) if can_move(value) and array.size else array

    def _afresh(self, name: str, tensor: Any, first: Array) -> Traced:
        """A captured tensor whose memory may move is viewed again at the start of each call."""
        function, layout = self.function, _layout_of(first)
        shape, dtype, strides, is_aligned = layout
        span = dtype.itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))

        def fetch(_: Inputs) -> Array:
            array = as_array(function, name, tensor)
            if _layout_of(array) != layout:
                raise ValueError(
                    f"{function}: {name} is a captured tensor whose shape, type or strides have "
                    "changed; compile the function again"
                )
            return as_strided(array, (span // dtype.itemsize,), (dtype.itemsize,), writeable=False)

        return Traced(self.trace, Buffer(span, fetch, is_aligned), shape, dtype, strides=strides)

    def _gather(self, name: str, items: Any) -> Traced:
        """A list of the call's own numbers or arrays, such as token ids, as one array."""
        parts = [self.array(name, item) for item in items]
        if any(isinstance(part, Traced) and part.buffer.fetch is None for part in parts):
            raise untraceable(f"{self.function}: making {name} from a list of results")
        if len({part.shape for part in parts}) > 1:
            raise self.error(f"{name} cannot be read as an array: its items differ in shape")
        dtype = INT64 if all(part.dtype.kind in "iu" for part in parts) else FLOAT32

        def fetch(inputs: Inputs) -> Array:
            arrays = (read_view(p, inputs) if isinstance(p, Traced) else p for p in parts)
            return np.array([clean(array, dtype) for array in arrays])

        return self.trace.fetched(fetch, (len(parts), *parts[0].shape), dtype)

    def convert(self, array: Operand, dtype: np.dtype[Any]) -> Operand:
        if isinstance(array, np.ndarray):
            if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
                return array
            # converted on every call, since the caller may change a plain array between them
            return self.trace.fetched(lambda _: clean(array, dtype), array.shape, dtype)
        _check_fresh(array)
        is_usable = array.dtype == dtype and array.buffer.is_aligned
        if is_usable and array.is_contiguous:
            return array
        if is_usable and dtype == FLOAT32:
            return copy_into(self, array, self.new(array.shape))
        if array.buffer.fetch is None:
            raise untraceable(f"{self.function}: converting or gathering a result of {array.dtype}")
        return self.trace.fetched(
            lambda inputs: clean(read_view(array, inputs), dtype), array.shape, dtype
        )

    def broadcast(self, array: Operand, shape: Shape) -> Operand:
        if isinstance(array, Traced):
            return self.convert(array.expanded(shape), FLOAT32)
        return super().broadcast(array, shape)

    def new(self, shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Operand:
        return self.trace.new(shape, dtype)

    def result(self, shape: Shape, out: Any, may_be: tuple[str, ...] = ()) -> Operand:
        if out is not None:
            raise TypeError(f"{self.function}: out cannot be traced; return the result instead")
        return self.new(shape)

    def run(self, step: Step) -> None:
        self.trace.steps.append(step)


class TracedCache(KVCache):
    """Stands for the cache whose `_snapshot()` is at `slot` of a call's inputs."""

    def __init__(self, trace: Trace, slot: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.trace, self.slot, self.appended = trace, slot, 0
        self._keys = trace.fetched(lambda inputs: inputs[slot].keys, shape, dtype)
        self._values = trace.fetched(lambda inputs: inputs[slot].values, shape, dtype)
        self._positions: dict[int, Traced] = {}
        trace.caches.append(self)

    @property
    def position(self) -> Any:
        slot, appended = self.slot, self.appended
        if appended not in self._positions:
            self._positions[appended] = self.trace.fetched(
                lambda inputs: np.array(inputs[slot].position + appended, INT64), (), INT64
            )
        return self._positions[appended]

    def append(self, k: Any, v: Any) -> tuple[Any, Any]:
        call = self.trace.begin("KVCache.append", None)
        keys, values = self._read_rows(call, k, v)
        self._write(call, keys, values, self.position)
        self.appended += keys.shape[0]
        start = self.slot, self.appended
        return (
            CachedSoFar(self._keys, self.position, *start),
            CachedSoFar(self._values, self.position, *start),
        )
