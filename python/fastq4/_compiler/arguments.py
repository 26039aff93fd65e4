"""A compiled function's arguments: split into a hashable signature and run-time inputs.

A signature is `(rebuild, *facts)`. `rebuild(trace, slots, *facts)` makes the stand-in that the
function sees while it is traced, taking the positions of its inputs from `slots`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core.arrays import INT64, Array, Shape, as_array, check_real, clean
from .._core.primitives import Matrix
from .._ops.attention import KVCache
from .._tensor.qtensor import QTensor, Transposed, wrap
from .trace import Trace, TracedCache
from .traced import Buffer, Inputs, Traced

Signature = tuple[Any, ...]
_Slots = Iterator[int]


def describe(function: str, value: Any, inputs: Inputs) -> Signature:
    """Appends the value's run-time parts to `inputs`, and returns the rest."""
    kind = type(value)
    if kind is np.ndarray:
        flags = value.flags
        if not (flags.c_contiguous and flags.aligned) and value.ndim >= 2 and value.size:
            if value.strides[-1] == value.itemsize and min(value.strides) >= 0:
                inputs.append(value)
                return (_rows, function, value.shape, value.dtype, value.strides, flags.aligned)
            if value.ndim == 2 and value.strides[0] == value.itemsize and value.strides[1] >= 0:
                return (_transposed, describe(function, value.T, inputs))
        inputs.append(value)
        return (_array, function, value.shape, value.dtype)
    if kind is QTensor:
        return _describe_tensor(value, inputs)
    if value is None or isinstance(value, str | bool):
        return (_constant, value)
    if kind is float:
        return (_float, value.hex())  # NaN would equal nothing, and -0.0 would equal 0.0
    if kind is int:
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{function}: the integer {value} does not fit 64 bits")
        return describe(function, np.array(value, INT64), inputs)
    if kind is list:  # its floats are data, as in any other list given for an array
        value = [np.array(item) if type(item) is float else item for item in value]
    if isinstance(value, tuple | list):
        return (_sequence, kind, *[describe(function, item, inputs) for item in value])
    if isinstance(value, KVCache):
        for slot, earlier in enumerate(inputs):
            if earlier is value:
                return (_same_cache, slot)
        inputs.append(value)
        return (_cache, value._keys.shape, value._keys.dtype)
    if kind is Transposed:
        return (_transposed, _describe_tensor(value.T, inputs))
    if isinstance(value, dict):
        return (_mapping, tuple(value), *[describe(function, v, inputs) for v in value.values()])
    if dataclasses.is_dataclass(kind):
        return _describe_record(function, value, inputs)
    array = as_array(function, "an argument", value)
    if array.dtype == object:
        raise TypeError(
            f"{function}: an argument of type {kind.__name__} cannot be traced; pass arrays, "
            "numbers, weights and caches, and let the function capture anything else"
        )
    return describe(function, array, inputs)


def rebuild(signature: Signature, trace: Trace, slots: _Slots) -> Any:
    return signature[0](trace, slots, *signature[1:])


def _describe_tensor(tensor: QTensor, inputs: Inputs) -> Signature:
    """Bound at each call by its layout, so a program holds no weights and serves any like them."""
    matrix = tensor._matrix
    inputs.append(matrix)
    scales = matrix.scales
    scales_are = None if scales is None else (scales.shape, scales.dtype)
    return (_tensor, matrix[:-3], len(matrix.data), scales_are, tensor._shape, tensor._is_packed)


def fields_of(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def make_record(kind: type, fields: dict[str, Any]) -> Any:
    """Without the dataclass's own checks, which ran on the original."""
    record: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _describe_record(function: str, record: Any, inputs: Inputs) -> Signature:
    """The integers of a dataclass such as `Layer` are settings, so they are constants."""
    fields = fields_of(record)
    values = [
        (_constant, value)
        if value is None or type(value) is int
        else describe(function, value, inputs)
        for value in fields.values()
    ]
    return (_record, type(record), tuple(fields), *values)


def _constant(trace: Trace, slots: _Slots, value: object) -> object:
    return value


def _float(trace: Trace, slots: _Slots, digits: str) -> float:
    return float.fromhex(digits)


def _array(
    trace: Trace, slots: _Slots, function: str, shape: Shape, dtype: np.dtype[Any]
) -> Traced:
    check_real(function, "an argument", np.empty(0), dtype)
    slot, native = next(slots), dtype if dtype.isnative else dtype.newbyteorder()
    return trace.fetched(lambda inputs: clean(inputs[slot], native), shape, native)


def _rows(
    trace: Trace,
    slots: _Slots,
    function: str,
    shape: Shape,
    dtype: np.dtype[Any],
    strides: Shape,
    is_aligned: bool,
) -> Traced:
    """Rows that are padded or unaligned. The buffer is their span, so weights need no copy."""
    if not dtype.isnative:
        return _array(trace, slots, function, shape, dtype)
    check_real(function, "an argument", np.empty(0), dtype)
    slot, first_row = next(slots), (0,) * (len(shape) - 1)
    span = dtype.itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))

    def fetch(inputs: Inputs) -> Array:
        return as_strided(inputs[slot][first_row].view(np.uint8), (span,), (1,), writeable=False)

    return Traced(trace, Buffer(span, fetch, is_aligned), shape, dtype, strides=strides)


def _transposed(trace: Trace, slots: _Slots, original: Signature) -> Any:
    return rebuild(original, trace, slots).T


def _tensor(
    trace: Trace,
    slots: _Slots,
    layout: tuple[Any, ...],
    stored_rows: int,
    scales_are: tuple[Shape, np.dtype[Any]] | None,
    shape: Shape,
    is_packed: bool,
) -> QTensor:
    slot = next(slots)
    matrix = Matrix._make((*layout, None, None, None))
    data_shape = (stored_rows, matrix.row_bytes)
    data = trace.fetched(lambda inputs: inputs[slot].data, data_shape, np.dtype(np.uint8))
    scales = biases = None
    if scales_are is not None:
        scales = trace.fetched(lambda inputs: inputs[slot].scales, *scales_are)
        if scales.ndim:
            biases = trace.fetched(lambda inputs: inputs[slot].biases, *scales_are)
    return wrap(matrix._replace(data=data, scales=scales, biases=biases), shape, is_packed)


def _cache(trace: Trace, slots: _Slots, shape: Shape, dtype: np.dtype[Any]) -> KVCache:
    return TracedCache(trace, next(slots), shape, dtype)


def _same_cache(trace: Trace, slots: _Slots, slot: int) -> KVCache:
    return next(cache for cache in trace.caches if cache.slot == slot)


def sequence_maker(kind: Any) -> Callable[[list[Any]], Any]:
    """Makes a list, a tuple or a named tuple from its items."""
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
