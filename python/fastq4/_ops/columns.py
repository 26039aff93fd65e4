"""The steps that apply a QTensor's column order and input scales (see _tensor/columns.py)."""

import math

from .._core.arrays import Floats
from .._core.primitives import Combine, GatherColumns, Operand
from .._tensor.columns import Columns
from .call import Call


def to_stored_columns(call: Call, columns: Columns, x: Operand) -> Operand:
    """Maps float32 activations `(..., cols)` to those that the stored matrix multiplies."""
    if columns.scales is not None:
        x = _scale(call, x, columns.scales, call.new(x.shape))
    if columns.order is not None:
        x = _gather(call, x, columns.order, call.new((*x.shape[:-1], columns.order.size)))
    return x


def from_stored_columns(call: Call, columns: Columns, stored: Operand, y: Floats) -> None:
    """Maps float32 rows in the stored columns to `y`, which is `(..., cols)`."""
    if columns.places is not None:
        is_last = columns.scales is None
        stored = _gather(call, stored, columns.places, y if is_last else call.new(y.shape))
    if columns.scales is not None:
        _scale(call, stored, columns.scales, y)


def _gather(call: Call, x: Operand, indices: Operand, y: Operand) -> Operand:
    call.run(GatherColumns(x, indices, y, math.prod(y.shape[:-1]), x.shape[-1], indices.size))
    return y


def _scale(call: Call, x: Operand, scales: Operand, y: Operand) -> Operand:
    if y.size:
        shape = math.prod(y.shape[:-1]), scales.size
        call.run(Combine(x, scales, y, True, shape, (False, False), (True, False)))
    return y
