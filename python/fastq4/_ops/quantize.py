"""Quantizes and dequantizes weights, and quantizes activations to int8."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core import _fastq4, settings
from .._core.arrays import FLOAT32, INT8, Floats, Shape, aligned_empty, as_array, clean
from .._core.checks import number
from .._core.formats import (
    SCALE_TYPES,
    Format,
    Scaling,
    check_columns,
    find_writable_format,
    is_float,
    type_letter,
)
from .._core.primitives import GROUP, Dequantize, Operand, QuantizeQ8
from .._core.tracing import tracing
from .._tensor.buffers import optional_group_size
from .._tensor.matrix import row_chunks, standard_matrix, take_rows
from .._tensor.q8 import Q8
from .._tensor.qtensor import QTensor, wrap
from .call import Call, begin
from .columns import from_stored_columns
from .elementwise import copy_into, is_run_time_value, multiply
from .tensor_scales import nvfp4_factor, ternary_scale
from .weights import Weight, Weights, read_weights

_RowReader = Callable[[int, int], Floats]


def round_to_nearest(
    w: QTensor | ArrayLike, format: str = "q4_0", *, group_size: int | None = None
) -> QTensor:
    """`quantize` without statistics of the inputs."""
    kind = find_writable_format("quantize", format)
    group_size = optional_group_size("quantize", kind, group_size)
    shape, dtype, read_rows = open_source(w)
    rows, cols = math.prod(shape[:-1]), shape[-1]
    check_columns("quantize", kind, cols, group_size or kind.block_weights)

    scales = biases = None
    chunks = (read_rows(*chunk) for chunk in row_chunks(rows, 4 * cols))
    if kind.has_biases:
        scale_dtype = dtype if type_letter(dtype) in SCALE_TYPES and dtype.isnative else FLOAT32
        scales, biases = (np.empty((rows, cols // group_size), scale_dtype) for _ in range(2))
    elif group_size:
        scales = np.empty((rows, cols // group_size), np.float32)
    elif kind.scaling is Scaling.TENSOR:
        scales = np.array(ternary_scale(chunks), np.float32)
    elif kind.has_factors and (factor := nvfp4_factor(chunks)) != 1:
        scales = np.full((rows, 2), (factor, 1), np.float32)
    data = aligned_empty((rows, kind.row_bytes(cols)), np.uint8)
    matrix = standard_matrix(kind, cols, data, scales, biases, group_size)

    for first, count in row_chunks(rows, 4 * cols):
        floats = read_rows(first, count)
        try:
            _fastq4.encode(take_rows(matrix, first, count), floats, settings.current())
        except OverflowError as fault:
            row = fault.args[0]
            raise _unquantizable(kind, shape, first + row, floats[row]) from None
    return wrap(matrix, shape)


def open_source(w: Any) -> tuple[Shape, np.dtype[Any], _RowReader]:
    """Returns the shape, the type, and a function that converts some rows to float32."""
    if isinstance(w, QTensor):

        def decode_rows(first: int, count: int) -> Floats:
            floats = np.empty((count, w.shape[-1]), np.float32)
            rows = Weights(take_rows(w._matrix, first, count), floats.shape, columns=w._columns)
            return _decode(Call("quantize", "cpu"), rows, None, 1.0, floats)

        return w.shape, FLOAT32, decode_rows

    array = as_array("quantize", "w", w)
    if not is_float(array.dtype):
        hint = "; QTensor.from_buffer views quantized bytes" if array.dtype == np.uint8 else ""
        raise TypeError(f"quantize: w must hold floats, not {array.dtype}{hint}")
    if array.ndim < 2:
        raise ValueError(f"quantize: w must be (..., rows, cols), but has shape {array.shape}")
    matrix = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])

    def convert_rows(first: int, count: int) -> Floats:
        with np.errstate(over="ignore"):  # the encoder will report the row
            return clean(matrix[first : first + count], FLOAT32)

    return array.shape, array.dtype, convert_rows


def _unquantizable(format: Format, shape: Shape, row: int, values: Floats) -> ValueError:
    *expert, within = (int(index) for index in np.unravel_index(row, shape[:-1]))
    place = f"row {within} of w" + (str(expert) if expert else "")
    if np.isnan(values).any():
        return ValueError(f"quantize: {place} holds NaN")
    if np.isinf(values).any():
        return ValueError(f"quantize: {place} holds infinity, or a value too large for float32")
    peak = np.abs(values).max()
    return ValueError(f"quantize: {place} reaches {peak:g}, which overflows {format.name}")


def dequantize(
    w: Weight,
    rows: ArrayLike | None = None,
    *,
    scale: float = 1.0,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Decodes weights to float32, and multiplies them by `scale`.

    Without `rows`, the result has the shape of `w`. With `rows`, an index or an array of indices
    into a `(rows, cols)` matrix, it is `(*rows.shape, cols)`. This is an embedding look-up, so a
    negative index is an error.
    """
    if is_run_time_value(scale):
        return multiply(dequantize(w, rows, backend=backend), scale, out=out, backend=backend)
    call = begin("dequantize", backend)
    weights = read_weights(call, "w", w)
    factor = number(call.function, "scale", scale)
    if weights.transposed and tracing.tracer is None:
        return _dequantize_transposed(call, weights.T, rows, factor, out)
    if weights.transposed:
        stored = _decode(call, weights, None, factor, call.new(weights.shape[::-1]))
        if rows is not None:
            return dequantize(call.convert(stored.T, FLOAT32), rows, out=out, backend=backend)
        return copy_into(call, stored.T, call.result(weights.shape, out))

    ids, shape = None, weights.shape
    if rows is not None:
        if len(shape) != 2:
            raise call.error(f"rows needs a matrix, but w has shape {shape}; take w[e] first")
        ids = call.integers("rows", rows)
        shape = (*ids.shape, shape[-1])
    return _decode(call, weights, ids, factor, call.result(shape, out))


def _decode(call: Call, weights: Weights, ids: Operand, scale: float, y: Floats) -> Floats:
    """Decodes the stored rows `ids`, or all of them, into `y`."""
    matrix, columns = weights.matrix, weights.columns
    stored = call.new((*y.shape[:-1], matrix.cols)) if columns else y
    call.run(Dequantize(matrix, ids, matrix.rows if ids is None else ids.size, scale, stored))
    if columns:
        from_stored_columns(call, columns, stored, y)
    return y


def _dequantize_transposed(
    call: Call, stored: Weights, rows: Any, scale: float, out: Floats | None
) -> Floats:
    """The wanted rows are columns of `stored`, which is decoded a megabyte at a time."""
    height, width = stored.shape
    ids = np.arange(width) if rows is None else call.integers("rows", rows)
    if (outside := ids[(ids < 0) | (ids >= width)]).size:
        raise call.error(f"rows holds {outside[0]}, but must be in range({width})")
    y: Floats = call.result((*ids.shape, height), out)
    step = max(2**18 // max(width, 1), 1)
    for first in range(0, height, step):
        chunk = call.new((min(step, height - first), width))
        _decode(call, stored, np.arange(first, first + len(chunk)), scale, chunk)
        y[..., first : first + step] = chunk.T[ids]
    return y


def quantize_q8(x: ArrayLike, *, backend: str | None = None) -> Q8:
    """Quantizes activations of shape `(..., cols)` to int8, in groups of 32.

    A group's scale is `max(abs(x)) / 127`, and each value is `round(x / scale)`. A NaN or an
    infinity makes its group's scale non-finite, and so every product with it.
    """
    call = begin("quantize_q8", backend)
    floats = call.floats("x", x)
    if floats.ndim == 0 or floats.shape[-1] % GROUP:
        raise call.error(
            f"x has shape {floats.shape}, but its last axis must be a multiple of {GROUP}"
        )
    values = call.new(floats.shape, INT8)
    scales = call.new((*floats.shape[:-1], floats.shape[-1] // GROUP))
    call.run(QuantizeQ8(floats, values, scales, scales.size))
    return Q8(values, scales)
