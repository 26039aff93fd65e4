"""Describes a weight matrix to the shaders, split into chunks of rows that each fit one binding."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.formats import BY_CODE, Scaling
from ..._core.primitives import F32, Matrix
from .plan import UNUSED, Binding, Plan, split_range
from .shaders import Variant
from .split_rows import HEADER_IS_LAST, SplitRows

MATRIX_FIELDS = "qq10I"  # the `struct` format of MatrixFields


class MatrixFields(NamedTuple):
    """`struct Matrix` in Metal's rows.metal, and MATRIX in Vulkan's arguments.glsl."""

    data_start: int
    row_bytes: int
    rows: int
    cols: int
    scales_start: int
    biases_start: int
    scale_row_bytes: int
    scale_type: int
    group_log2: int
    total_rows: int
    first_id: int  # the row or expert ids that this chunk serves
    id_count: int


class Chunk(NamedTuple):
    """The rows of a matrix that one launch reads."""

    first_row: int
    format: str
    variant: Variant
    fields: MatrixFields
    bindings: tuple[Binding, Binding, Binding]  # data, scales, biases; `moved_bytes` is one row's

    def operands(self, rows: int) -> tuple[Binding, ...]:
        """The three bindings, for a launch that reads `rows` rows."""
        return tuple(b._replace(moved_bytes=b.moved_bytes * rows) for b in self.bindings)

    def from_row(self, row: int) -> MatrixFields:
        """The fields for a launch that starts at the chunk's row `row`."""
        f = self.fields
        return f._replace(
            data_start=f.data_start + row * f.row_bytes,
            scales_start=f.scales_start + row * f.scale_row_bytes,
            biases_start=f.biases_start + row * f.scale_row_bytes,
        )


def matrix_chunks(plan: Plan, w: Matrix) -> list[Chunk]:
    return [_chunk(plan, w, first, rows, 0, (first, rows)) for first, rows in _row_ranges(plan, w)]


def expert_chunks(plan: Plan, w: Matrix, experts: int, step: int) -> list[Chunk]:
    """A chunk holds as many whole experts as fit, or else some of the rows of one expert."""
    row_ranges, experts_per_chunk = _row_ranges(plan, w), 1
    if len(row_ranges) == 1:
        spare_bytes = _max_row_offset(plan, w) - (w.rows - 1) * abs(_stride(plan, w))
        experts_per_chunk += spare_bytes // max(abs(step * _stride(plan, w)), 1)
    return [
        _chunk(
            plan,
            w._replace(first_row=w.first_row + expert * step),
            first,
            rows,
            (count - 1) * step,
            (expert, count),
        )
        for expert, count in split_range(experts, experts_per_chunk)
        for first, rows in row_ranges
    ]


def _split_rows(plan: Plan, w: Matrix, first: int = 0, rows: int = 0) -> SplitRows | None:
    """These rows in the split layout, or None if the device reads `w` as it is stored."""
    format = BY_CODE[w.format]
    if plan.splits_rows and format.name in HEADER_IS_LAST and w.cols and w.row_bytes > 0:
        return SplitRows(format, w.cols, rows, first * w.row_bytes, w.row_bytes)
    return None


def _stride(plan: Plan, w: Matrix) -> int:
    """The bytes from one row to the next, as the shaders see them."""
    split = _split_rows(plan, w)
    return split.row_bytes if split else w.row_bytes


def _max_row_offset(plan: Plan, w: Matrix) -> int:
    """The most bytes from the start of a chunk's first row to the start of its last."""
    split = _split_rows(plan, w)
    last_row = split.row_bytes if split else BY_CODE[w.format].row_bytes(w.cols)
    return plan.max_binding_bytes - last_row


def _row_ranges(plan: Plan, w: Matrix) -> list[tuple[int, int]]:
    return split_range(w.rows, 1 + _max_row_offset(plan, w) // max(abs(_stride(plan, w)), 1))


def _chunk(
    plan: Plan, w: Matrix, first: int, rows: int, last_expert_row: int, ids: tuple[int, int]
) -> Chunk:
    """Rows `first` to `first + rows` of each expert up to the one at `last_expert_row`."""
    format, top_row = BY_CODE[w.format], w.first_row + first
    if w.packed:
        plan.request_unpacking(w)
    is_tensor = w.data.dtype == np.uint8  # a plain array may change between calls

    def bind_rows(array: Any, stride: int, size: int) -> Binding:
        starts = [(top_row + e + r) * stride for e in (0, last_expert_row) for r in (0, rows - 1)]
        extent = (min(starts), max(starts) + size) if rows and size else (0, 0)
        binding = plan.bind(array, extent, in_place=True, constant=is_tensor)
        if not binding.size:
            return binding
        return binding._replace(start=binding.start + top_row * stride, moved_bytes=size)

    below, stride = min(last_expert_row, 0), _stride(plan, w)  # the experts may run backwards
    split = _split_rows(plan, w, top_row + below, rows + abs(last_expert_row)) if rows else None
    if split:
        data = plan.bind_split_rows(w.data, split)
        data = data._replace(start=-below * stride, moved_bytes=format.row_bytes(w.cols))
    else:
        data = bind_rows(w.data, stride, format.row_bytes(w.cols))
    scales = biases = UNUSED
    scale_size, scale_row_bytes = 4 if w.scale_type == F32 else 2, 0
    if format.scaling is Scaling.TENSOR:
        scales = plan.bind(w.scales)._replace(moved_bytes=0)
    elif w.scales is not None:
        scale_row_bytes = w.scales.shape[-1] * scale_size
        scales = bind_rows(w.scales, scale_row_bytes, scale_row_bytes)
    if format.has_biases:
        biases = bind_rows(w.biases, scale_row_bytes, scale_row_bytes)
    elif grid := plan.grids.get(format.name):
        biases = plan.bind_table(format.name, lambda: np.array(grid, np.uint32))
        biases = biases._replace(moved_bytes=0)

    block_bytes = 0 if format.scaling is Scaling.NONE else format.block_bytes
    alignment = math.gcd(plan.alignment(data), stride, block_bytes)
    # Separate scales limit the alignment only if they are not aligned to their own size.
    scale_start = math.gcd(scales.start, biases.start)
    if scale_start % scale_size:
        alignment = math.gcd(alignment, scale_start)
    group_log2 = max(w.group_size, 1).bit_length() - 1
    scaling = scales.start, biases.start, scale_row_bytes, w.scale_type, group_log2
    fields = MatrixFields(data.start, stride, rows, w.cols, *scaling, w.rows, *ids)
    variant = Variant(w.format, alignment, is_split=split is not None)
    return Chunk(first, format.name, variant, fields, (data, scales, biases))
