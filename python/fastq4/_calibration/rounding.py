"""Chooses the scales and codes of a matrix again, to lower a weighted error.

for each chunk of rows
  in a K-quant, search once with free scales, to fix each block's super scale
  for each panel of columns, in the weighting's order
    subtract the errors of the earlier panels, by one matrix product
    round the panel (csrc/runtime/ops/calibration.c)
  put the blocks together
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._core import _fastq4, settings
from .._core.arrays import Array, Floats
from .._core.formats import BY_CODE, Scaling
from .._core.primitives import BF16, F16, Matrix
from .._ops.quantize import dequantize, round_to_nearest
from .._tensor.matrix import row_planes, take_rows
from .._tensor.qtensor import QTensor
from .layouts import BFLOAT16, FLOAT16, FLOAT32, LAYOUTS, Fields, Layout, Storage
from .linalg import times
from .statistics import Statistics, Weighting

_PANEL = 256  # a multiple of every group
_CHUNK_WEIGHTS = 1 << 22
_LARGEST = 1e12  # a row with a larger weight stays as it is, since its loss could overflow


class Codebook(NamedTuple):
    """See `fq_codebook` in calibration.h."""

    levels: Floats
    group: int
    least_reach: float
    most_reach: float
    scale: Storage
    bias: Storage


def scale_group(format: str, group_size: int | None) -> int:
    """How many weights share a scale."""
    return LAYOUTS[format].group or group_size or 0


def recalibrate(
    w: QTensor, read_rows: Callable[[int, int], Floats], statistics: Statistics
) -> None:
    """Overwrites `w`, which `round_to_nearest` has just made from the floats of `read_rows`."""
    matrix, layout = w._matrix, LAYOUTS[w.format]
    codebook = _codebook(w.format, matrix)
    weighting = statistics.weighting(codebook.group)
    step = max(_CHUNK_WEIGHTS // matrix.cols, 256)
    for first in range(0, matrix.rows, step):
        rows = take_rows(matrix, first, min(step, matrix.rows - first))
        floats = read_rows(first, rows.rows).take(weighting.order, axis=1)
        is_huge = np.maximum(floats.max(axis=1), -floats.min(axis=1)) > _LARGEST
        floats[is_huge] = 0
        kept = [(plane, plane[is_huge]) for plane in row_planes(rows).values()]
        fields = _fit(rows, floats, layout, codebook, weighting)
        _store(rows, layout, fields._replace(codes=_levels(w.format)[1].take(fields.codes)))
        for plane, values in kept:
            plane[is_huge] = values


@functools.cache
def _levels(format: str) -> tuple[Floats, Array]:
    """The levels in ascending order, and their codes. They are read from the format's decoder."""
    layout, ones = LAYOUTS[format], np.ones((1, _PANEL), np.float32)
    probe = round_to_nearest(ones, format)
    scales = ones[:, :: scale_group(format, probe._matrix.group_size)].copy()
    codes = (np.arange(_PANEL) % layout.codes).astype(np.uint8)[None]
    supers = ones[:, :: BY_CODE[probe._matrix.format].block_weights]
    _store(probe._matrix, layout, Fields(codes, scales, 0 * scales, supers, supers))
    values = dequantize(probe, backend="cpu")[0, : layout.codes]
    levels, firsts = np.unique(values, return_index=True)
    is_usable = np.isfinite(levels)
    if format == "q8_0":  # ggml never writes -128, and some of its kernels would negate it
        is_usable[0] = False
    return levels[is_usable], firsts[is_usable].astype(np.uint8)


def _codebook(format: str, matrix: Matrix) -> Codebook:
    layout, levels = LAYOUTS[format], _levels(format)[0]
    scale = layout.scale or {F16: FLOAT16, BF16: BFLOAT16}.get(matrix.scale_type, FLOAT32)
    # The fewer levels there are, the more it pays to clip. Powers of two are far apart.
    reach = (0.88, 1 + 4 / len(levels)) if scale.mantissa_bits else (0.5, 1.5)
    group = scale_group(format, matrix.group_size)
    return Codebook(levels, group, *reach, scale, layout.bias or scale)


def _fit(
    matrix: Matrix, floats: Floats, layout: Layout, codebook: Codebook, weighting: Weighting
) -> Fields:
    """`floats` are in the weighting's order, and are overwritten. The result is in the matrix's."""
    kind, group = BY_CODE[matrix.format], codebook.group
    groups = weighting.order[::group] // group
    shape, per_block = (matrix.rows, len(groups)), kind.block_weights // group
    scales, biases = np.ones(shape, np.float32), np.ones(shape, np.float32)
    has_bias, restore = bool(layout.bias or kind.has_biases), np.argsort(groups)
    super_scale = super_bias = np.ones((matrix.rows, matrix.cols // kind.block_weights), np.float32)

    if layout.has_super_scales:
        free = codebook._replace(scale=FLOAT32, bias=FLOAT32._replace(highest=0))
        unfed = weighting._replace(feedback=None)
        _round(free, floats.copy(), unfed, scales, biases if has_bias else None)
        blocks = (matrix.rows, -1, per_block)
        super_scale = _super_scale(scales[:, restore].reshape(blocks), codebook.scale)
        super_bias = np.abs(_super_scale(biases[:, restore].reshape(blocks), codebook.bias))
        scales, biases = (each[:, groups // per_block] for each in (super_scale, super_bias))
    elif matrix.scales is not None and kind.scaling is not Scaling.GROUP:
        scales *= matrix.scales[:, :1] if kind.has_factors else matrix.scales

    codes = _round(codebook, floats, weighting, scales, biases if has_bias else None)
    codes = codes.take(np.argsort(weighting.order), axis=1)
    scales, biases = scales.take(restore, axis=1), biases.take(restore, axis=1)
    return Fields(codes, scales, biases, super_scale, super_bias)


def _super_scale(scales: Floats, storage: Storage) -> Floats:
    """The float16 that puts the largest of each block's scales at the end of the integers."""
    high, low = scales.max(axis=-1), scales.min(axis=-1)
    end = max(storage.highest, storage.lowest, key=abs)
    exact = np.clip(np.where(high > -low, high, low) / end, FLOAT16.lowest, FLOAT16.highest)
    return exact.astype(np.float16).astype(np.float32)


def _round(
    codebook: Codebook, w: Floats, weighting: Weighting, scales: Floats, biases: Floats | None
) -> Array:
    """Returns the index of each weight's level. The arrays change as in `fq_calibration`."""
    codes, (_, importance, feedback) = np.empty(w.shape, np.uint8), weighting
    for first in range(0, w.shape[1], _PANEL):
        cols = slice(first, first + _PANEL)
        groups = slice(first // codebook.group, cols.stop // codebook.group)
        if first and feedback is not None:
            w[:, cols] -= times(w[:, :first], feedback[:first, cols])
        views = (
            w[:, cols],
            importance[cols],
            None if feedback is None else feedback[cols, cols],
            scales[:, groups],
            None if biases is None else biases[:, groups],
            codes[:, cols],
        )
        arrays = tuple(None if view is None else view.copy() for view in views)
        _fastq4.calibrate(codebook, arrays, settings.current())
        for view, array in zip(views, arrays, strict=True):
            if view is not None and array is not None:
                view[...] = array
    return codes


def _store(matrix: Matrix, layout: Layout, fields: Fields) -> None:
    """Writes fields that have a row for each row of the matrix."""
    kind = BY_CODE[matrix.format]
    if kind.scaling is Scaling.GROUP:
        for plane, values in ((matrix.scales, fields.scales), (matrix.biases, fields.biases)):
            if plane is not None:
                is_bfloat16 = matrix.scale_type == BF16
                target = plane.view(np.uint16) if is_bfloat16 else plane
                target[...] = values.view(np.uint32) >> 16 if is_bfloat16 else values
        fields = Fields(*[fields.codes] * len(fields))
    blocks = matrix.rows * matrix.cols // kind.block_weights
    parts = layout.join(Fields(*(each.reshape(blocks, -1) for each in fields)))
    matrix.data[...] = np.hstack(parts).reshape(matrix.rows, -1)
