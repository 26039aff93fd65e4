"""Splits a compiled function's arguments into a hashable signature and run-time inputs.

Calls with equal signatures share a trace. A signature is a tuple `(builder, *details)`, and
`builder(trace, slots, *details)` makes the stand-in that the function sees while it is traced.
`slots` counts through the inputs in the order in which they were collected.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core import _fastq4
from .._core.arrays import INT64, Array, Shape, as_array, check_real, clean, unbroadcast
from .._core.formats import BY_CODE
from .._core.primitives import Matrix
from .._ops.kv_cache import KVCache
from .._tensor.columns import Columns
from .._tensor.qtensor import QTensor, Transposed, wrap
from .trace import Trace
from .traced import Inputs, Traced, byte_span

Signature = tuple[Any, ...]
_Slots = Iterator[int]


class Arguments:
    """Collects the run-time inputs of one call."""

    __slots__ = ("_cache_slots", "_function", "inputs")

    def __init__(self, function: str) -> None:
        self._function = function
        self.inputs: Inputs = []
        self._cache_slots: dict[KVCache, int] = {}

    def describe(self, value: Any) -> Signature:
        """Appends the value's run-time parts to `inputs`, and returns the rest as a signature."""
        kind = type(value)
        if kind is np.ndarray:
            return self._describe_array(value)
        if kind is QTensor:
            return self._describe_tensor(value)
        if value is None or isinstance(value, str | bool):
            return (_constant, value)
        if kind is float:
            return (_float, value.hex())  # NaN would equal nothing, and -0.0 would equal 0.0
        if kind is int:
            if not -(2**63) <= value < 2**63:
                raise ValueError(f"{self._function}: the integer {value} does not fit 64 bits")
            return self._describe_array(np.array(value, INT64))
        if kind is list:  # a list may stand for an array, so its floats are data, not constants
            value = [np.array(item) if type(item) is float else item for item in value]
        if isinstance(value, tuple | list):
            return (_sequence, kind, *map(self.describe, value))
        if isinstance(value, KVCache):
            return self._describe_cache(value)
        if kind is Transposed:
            return (_transposed, self._describe_tensor(value.T))
        if isinstance(value, dict):
            return (_mapping, tuple(value), *map(self.describe, value.values()))
        if dataclasses.is_dataclass(kind):
            return self._describe_record(value)
        array = as_array(self._function, "an argument", value)
        if array.dtype == object:
            raise TypeError(
                f"{self._function}: an argument of type {kind.__name__} cannot be traced; pass "
                "arrays, numbers, weights and caches, and let the function capture anything else"
            )
        return self._describe_array(array)

    def _describe_array(self, array: Array) -> Signature:
        flags, strides = array.flags, array.strides
        if not (flags.c_contiguous and flags.aligned) and array.ndim >= 2 and array.size:
            if strides[-1] == array.itemsize and min(strides) >= 0:
                self.inputs.append(array)
                return (_rows, self._function, array.shape, array.dtype, strides, flags.aligned)
            if array.ndim == 2 and strides[0] == array.itemsize and strides[1] >= 0:
                return (_transposed, self._describe_array(array.T))
        if not flags.c_contiguous and array.ndim <= _fastq4.MAX_AXES:
            stored = unbroadcast(array)
            if stored.size < array.size:
                return (_broadcast, self._describe_array(stored), array.shape)
        self.inputs.append(array)
        return (_array, self._function, array.shape, array.dtype)

    def _describe_tensor(self, tensor: QTensor) -> Signature:
        """Only the layout is in the signature, so one trace serves all weights of that layout."""
        if tensor._columns:
            columns = (self.describe(array) for array in tensor._columns)
            return (_with_columns, tensor._shape, self._describe_tensor(tensor.stored), *columns)
        matrix = tensor._matrix
        self.inputs.append(matrix)
        scales = None if matrix.scales is None else (matrix.scales.shape, matrix.scales.dtype)
        return (_tensor, matrix[:-3], len(matrix.data), scales, tensor._shape, tensor._is_packed)

    def _describe_cache(self, cache: KVCache) -> Signature:
        if cache in self._cache_slots:
            return (_repeated_cache, self._cache_slots[cache])
        self._cache_slots[cache] = len(self.inputs)
        self.inputs.append(cache)
        keys = cache._state.keys
        return (_cache, keys.shape, keys.dtype)

    def _describe_record(self, record: Any) -> Signature:
        """The integers of a dataclass such as `Layer` are settings, so they are constants."""
        fields = fields_of(record)
        values = [
            (_constant, value) if value is None or type(value) is int else self.describe(value)
            for value in fields.values()
        ]
        return (_record, type(record), tuple(fields), *values)


def rebuild(signature: Signature, trace: Trace, slots: _Slots) -> Any:
    return signature[0](trace, slots, *signature[1:])


def fields_of(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def make_record(kind: type, fields: dict[str, Any]) -> Any:
    """Builds a dataclass without running its checks, which the original has passed."""
    record: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _constant(trace: Trace, slots: _Slots, value: object) -> object:
    return value


def _float(trace: Trace, slots: _Slots, digits: str) -> float:
    return float.fromhex(digits)


def _array(
    trace: Trace, slots: _Slots, function: str, shape: Shape, dtype: np.dtype[Any]
) -> Traced:
    check_real(function, "an argument", np.empty(0), dtype)
    slot, native = next(slots), dtype if dtype.isnative else dtype.newbyteorder()
    return trace.buffers.fetched(lambda inputs: clean(inputs[slot], native), shape, native)


def _rows(
    trace: Trace,
    slots: _Slots,
    function: str,
    shape: Shape,
    dtype: np.dtype[Any],
    strides: Shape,
    is_aligned: bool,
) -> Traced:
    """An array of padded or unaligned rows. It keeps its strides, so weights need no copy."""
    if not dtype.isnative:
        return _array(trace, slots, function, shape, dtype)
    check_real(function, "an argument", np.empty(0), dtype)
    slot, first_row = next(slots), (0,) * (len(shape) - 1)
    span = byte_span(shape, strides, dtype)

    def fetch(inputs: Inputs) -> Array:
        return as_strided(inputs[slot][first_row].view(np.uint8), (span,), (1,), writeable=False)

    return trace.buffers.fetched(fetch, shape, dtype, strides=strides, is_aligned=is_aligned)


def _transposed(trace: Trace, slots: _Slots, original: Signature) -> Any:
    return rebuild(original, trace, slots).T


def _broadcast(trace: Trace, slots: _Slots, stored: Signature, shape: Shape) -> Any:
    return rebuild(stored, trace, slots).broadcast_to(shape)


def _tensor(
    trace: Trace,
    slots: _Slots,
    layout: tuple[Any, ...],
    stored_rows: int,
    scales_layout: tuple[Shape, np.dtype[Any]] | None,
    shape: Shape,
    is_packed: bool,
) -> QTensor:
    slot = next(slots)
    matrix = Matrix._make((*layout, None, None, None))
    data_shape = (stored_rows, matrix.row_bytes)
    data = trace.buffers.fetched(lambda inputs: inputs[slot].data, data_shape, np.dtype(np.uint8))
    scales = biases = None
    if scales_layout is not None:
        scales = trace.buffers.fetched(lambda inputs: inputs[slot].scales, *scales_layout)
        if BY_CODE[matrix.format].has_biases:
            biases = trace.buffers.fetched(lambda inputs: inputs[slot].biases, *scales_layout)
    return wrap(matrix._replace(data=data, scales=scales, biases=biases), shape, is_packed)


def _with_columns(
    trace: Trace, slots: _Slots, shape: Shape, stored: Signature, *arrays: Signature
) -> QTensor:
    w = rebuild(stored, trace, slots)
    columns = Columns._make(rebuild(array, trace, slots) for array in arrays)
    return wrap(w._matrix, shape, w._is_packed, columns)


def _cache(trace: Trace, slots: _Slots, shape: Shape, dtype: np.dtype[Any]) -> KVCache:
    return trace.add_cache(next(slots), shape, dtype)


def _repeated_cache(trace: Trace, slots: _Slots, slot: int) -> KVCache:
    return trace.stand_ins[slot]


def sequence_maker(kind: Any) -> Callable[[list[Any]], Any]:
    """The function that makes a list, a tuple or a named tuple from a list of items."""
    maker: Callable[[list[Any]], Any] = getattr(kind, "_make", kind)
    return maker


def _sequence(trace: Trace, slots: _Slots, kind: type, *items: Signature) -> Any:
    return sequence_maker(kind)([rebuild(item, trace, slots) for item in items])


def _mapping(trace: Trace, slots: _Slots, keys: tuple[Any, ...], *items: Signature) -> Any:
    return {key: rebuild(item, trace, slots) for key, item in zip(keys, items, strict=True)}


def _record(
    trace: Trace, slots: _Slots, kind: type, keys: tuple[str, ...], *items: Signature
) -> Any:
    return make_record(kind, _mapping(trace, slots, keys, *items))
