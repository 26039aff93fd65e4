"""Chooses the scale of a whole tensor, from its rows in chunks. csrc/api/tensor.c does the same."""

import math
from collections.abc import Iterable

import numpy as np

from .._core.arrays import Array, Floats

_LARGEST_NVFP4 = 6 * 448  # the largest level times the largest block scale


def _measure(chunks: Iterable[Floats]) -> tuple[float, float, bool]:
    """The mean and the largest magnitude, and whether every magnitude is 0 or the largest."""
    total, count, peak, least = 0.0, 0, 0.0, math.inf
    for chunk in chunks:
        magnitudes: Array = np.abs(chunk)
        total, count = total + float(magnitudes.sum(dtype=np.float64)), count + chunk.size
        peak = max(peak, float(magnitudes.max(initial=0)))
        if least >= peak:  # the rows so far are ternary
            least = min(least, float(magnitudes.min(initial=math.inf, where=magnitudes > 0)))
    return total / max(count, 1), peak, least >= peak


def ternary_scale(chunks: Iterable[Floats]) -> float:
    """Ternary weights keep their magnitude. Others get the mean magnitude, as in BitNet b1.58."""
    mean, peak, is_ternary = _measure(chunks)
    return peak if is_ternary else mean


def nvfp4_factor(chunks: Iterable[Floats]) -> float:
    """A power of two that brings the block scales into the range where E4M3 is accurate.

    It is 1 if they are there already. With a mean magnitude below 1/16, many would be subnormal.
    """
    mean, peak, _ = _measure(chunks)
    if not math.isfinite(mean) or peak == 0 or (mean >= 1 / 16 and peak <= _LARGEST_NVFP4):
        return 1
    # The limit keeps every product of a block scale and the factor a normal float32.
    return 2.0 ** max(math.ceil(math.log2(peak / _LARGEST_NVFP4)), -116)
