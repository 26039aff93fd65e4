"""Converts the BitNet weights in transformers' checkpoints to `i2_s`.

`Config.ternary` says how they are stored:

- "multiplied" or "divided": 2-bit codes, with four rows sharing each byte. The levels -1, 0 and
  +1 are multiplied or divided by the module's `weight_scale`.
- "latent": the float weights from training. transformers rounds them on every call, to -1, 0 or
  +1 times their mean absolute value.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ... import QTensor, dequantize, quantize
from ..._core.arrays import Floats, Shape
from ..._core.formats import find_format
from .convert import slices_of_rows

ROWS_PER_BYTE = 4
_MIN_SCALE = 1e-5  # as in transformers


def unpack(packed: Any, rows: int, scale: float, divides: bool) -> QTensor:
    """Bits 2i and 2i + 1 of row r hold the code (level + 1) for row `i * len(packed) + r`."""
    if getattr(packed, "dtype", None) != np.uint8:
        raise ValueError("packed ternary weights must be uint8")
    if not math.isfinite(scale) or (divides and scale == 0):
        raise ValueError(f"its weight_scale is {scale}")
    levels = (
        ((chunk >> 2 * quarter) & 3).astype(np.float32) - 1
        for quarter in range(ROWS_PER_BYTE)
        for _, chunk in slices_of_rows(packed)
    )
    return _assemble(levels, (rows, packed.shape[1]), 1 / scale if divides else scale)


def round_latent(latent: QTensor) -> QTensor:
    """Rounds the float weights from training to three levels, as transformers does."""
    total = sum(
        np.abs(dequantize(chunk)).sum(dtype=np.float64) for _, chunk in slices_of_rows(latent)
    )
    if not math.isfinite(total):
        raise ValueError("it holds NaN or infinity")
    scale = max(float(total) / math.prod(latent.shape), _MIN_SCALE)
    levels = (
        dequantize(chunk, scale=1 / scale).round().clip(-1, 1)
        for _, chunk in slices_of_rows(latent)
    )
    return _assemble(levels, latent.shape, scale)


def _assemble(levels: Iterable[Floats], shape: Shape, scale: float) -> QTensor:
    """Stores `scale * levels` exactly: as `i2_s`, or as float32 if its blocks do not fit a row."""
    fits = shape[1] % find_format("load", "i2_s").block_weights == 0
    parts = []
    for chunk in levels:
        if chunk.max() > 1:
            raise ValueError("it holds the code 3, which is not a ternary weight")
        parts.append(quantize(chunk, "i2_s").data if fits else chunk * np.float32(scale))
    data = np.concatenate(parts)[: shape[0]]
    if fits:
        return QTensor.from_buffer(data, "i2_s", shape, scale=scale)
    return QTensor.from_buffer(data, "f32", shape)
