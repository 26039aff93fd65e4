"""Builds the blocks of mxfp4, nvfp4 and mxfp8 from separate arrays of codes and scales.

The codes are uint8 `(..., rows, bytes)` in column order, with the first of two 4-bit codes in the
low nibble. The scales are uint8 `(..., rows, groups)`.
"""

import numpy as np

from ..._core import _fastq4, settings
from ..._core.arrays import Array, Floats, aligned_empty
from ..._core.formats import find_format
from ..._tensor.columns import PADDING, make_columns
from ..._tensor.qtensor import QTensor, wrap
from .layer import Plan

BITS_AND_GROUP = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
_E4M3_NAN = 0x7F  # larger bytes are negative


def plan(
    format: str,
    codes: Array,
    scales: Array,
    *,
    input_scales: Floats | None = None,
    scale: Floats | None = None,
    divisor: Floats | None = None,
) -> Plan:
    """`scale` and `divisor` are nvfp4's, as `QTensor.from_buffer` takes them."""
    bits, group = BITS_AND_GROUP[format]
    if codes.ndim < 2:
        raise ValueError(f"its codes have shape {codes.shape}, but must be a matrix")
    *lead, cols = *codes.shape[:-1], codes.shape[-1] * 8 // bits
    if cols % group or scales.shape != (*lead, cols // group):
        raise ValueError(
            f"its scales have shape {scales.shape}, but {format} of shape {(*lead, cols)} "
            f"has one for each {group} columns"
        )
    kind = find_format("load", format)
    padding = -cols % kind.block_weights
    order = np.concatenate([np.arange(cols), np.full(padding, PADDING)]) if padding else None

    def padded(array: Array, count: int) -> Array:
        return np.pad(array, [(0, 0)] * len(lead) + [(0, count)]) if count else array

    def convert() -> QTensor:
        if format == "nvfp4" and scales.max(initial=0) >= _E4M3_NAN:
            raise ValueError("it has a scale that is negative or NaN")
        planes = padded(codes, padding * bits // 8), padded(scales, padding // group)
        blocks = aligned_empty(
            (planes[1].size * group // kind.block_weights, kind.block_bytes), np.uint8
        )
        if bits == 4:
            _fastq4.join_blocks(*planes, blocks, format == "nvfp4", settings.current())
        else:
            blocks[:, 0], blocks[:, 1:] = scales.reshape(-1), codes.reshape(-1, group)
        shape = (*lead, cols + padding)
        stored = QTensor.from_buffer(blocks, format, shape, scale=scale, divisor=divisor)
        return wrap(stored._matrix, (*lead, cols), columns=make_columns(cols, order, input_scales))

    return Plan(format, (*lead, cols), convert)
