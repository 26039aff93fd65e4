"""A matrix as the shaders see it, in chunks of rows that each fit a storage buffer."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.formats import BY_CODE, Scaling
from ..._core.primitives import F32, Matrix
from .plan import UNUSED, Plan, Ref, runs
from .shaders import Variant

MATRIX_FIELDS = "qq10I"


class Fields(NamedTuple):
    """The shaders' Matrix."""

    data_start: int
    row_bytes: int
    rows: int
    cols: int
    scales_start: int
    biases_start: int
    scale_row_bytes: int
    scale_type: int
    group_log2: int
    all_rows: int
    first_id: int  # the row or expert ids that this chunk serves
    id_count: int


class Chunk(NamedTuple):
    first_row: int
    format: str
    variant: Variant
    fields: Fields
    planes: tuple[Ref, Ref, Ref]  # `nbytes` is that of one row

    def reading(self, rows: int) -> tuple[Ref, ...]:
        """The operands, with the size of so many rows."""
        return tuple(ref._replace(nbytes=ref.nbytes * rows) for ref in self.planes)

    def from_row(self, row: int) -> Fields:
        f = self.fields
        return f._replace(
            data_start=f.data_start + row * f.row_bytes,
            scales_start=f.scales_start + row * f.scale_row_bytes,
            biases_start=f.biases_start + row * f.scale_row_bytes,
        )


def row_chunks(plan: Plan, w: Matrix) -> list[Chunk]:
    return [_chunk(plan, w, first, rows, 0, (first, rows)) for first, rows in _row_runs(plan, w)]


def expert_chunks(plan: Plan, w: Matrix, experts: int, step: int) -> list[Chunk]:
    """Whole experts if one fits, and otherwise each one's rows in turn."""
    row_runs, room = _row_runs(plan, w), _room(plan, w) - (w.rows - 1) * abs(w.row_bytes)
    together = 1 if len(row_runs) > 1 else 1 + room // max(abs(step * w.row_bytes), 1)
    return [
        _chunk(
            plan,
            w._replace(first_row=w.first_row + expert * step),
            first,
            rows,
            (count - 1) * step,
            (expert, count),
        )
        for expert, count in runs(experts, together)
        for first, rows in row_runs
    ]


def _room(plan: Plan, w: Matrix) -> int:
    """How far the last row of a chunk may be from its first."""
    return plan.operand_bytes - BY_CODE[w.format].row_bytes(w.cols)


def _row_runs(plan: Plan, w: Matrix) -> list[tuple[int, int]]:
    return runs(w.rows, 1 + _room(plan, w) // max(abs(w.row_bytes), 1))


def _chunk(
    plan: Plan, w: Matrix, first: int, rows: int, last_expert_row: int, ids: tuple[int, int]
) -> Chunk:
    format, top = BY_CODE[w.format], w.first_row + first
    if w.packed:
        plan.note_packed(w)
    is_tensor = w.data.dtype == np.uint8  # a plain array may change between calls

    def plane(array: Any, stride: int, size: int) -> Ref:
        starts = [(top + e + r) * stride for e in (0, last_expert_row) for r in (0, rows - 1)]
        extent = (min(starts), max(starts) + size) if rows and size else (0, 0)
        ref = plan.refer(array, extent, in_place=True, constant=is_tensor)
        return ref._replace(start=ref.start + top * stride, nbytes=size) if ref.span else ref

    data = plane(w.data, w.row_bytes, format.row_bytes(w.cols))
    scales = biases = UNUSED
    scale_size, scale_row_bytes = 4 if w.scale_type == F32 else 2, 0
    if format.scaling is Scaling.GROUP:
        scale_row_bytes = w.cols // w.group_size * scale_size
        scales, biases = (plane(a, scale_row_bytes, scale_row_bytes) for a in (w.scales, w.biases))
    elif format.scaling is Scaling.TENSOR:
        scales = plan.refer(w.scales)._replace(nbytes=0)

    block_bytes = 0 if format.scaling is Scaling.NONE else format.block_bytes
    alignment = math.gcd(plan.alignment(data), w.row_bytes, block_bytes)
    # Arrays of 2-byte scales need no more than that, whatever the codes have.
    scale_start = math.gcd(scales.start, biases.start)
    if scale_start % scale_size:
        alignment = math.gcd(alignment, scale_start)
    group_log2 = max(w.group_size, 1).bit_length() - 1
    scaling = scales.start, biases.start, scale_row_bytes, w.scale_type, group_log2
    fields = Fields(data.start, w.row_bytes, rows, w.cols, *scaling, w.rows, *ids)
    return Chunk(first, format.name, Variant(w.format, alignment), fields, (data, scales, biases))
