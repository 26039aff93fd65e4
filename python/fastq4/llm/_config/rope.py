"""RoPE scaling. Each method reduces to a divisor for each frequency and a factor for the scores."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.arrays import Array


class RopeConfig(NamedTuple):
    base: float
    factors: Array | None = None  # (dim / 2,); each divides the frequency of one pair
    amplitude: float = 1.0  # multiplies the rotated elements of Q and K
    dim: int | None = None  # how many elements of a head are rotated; all by default
    original_context: int = 1  # the length before scaling, for the next two
    long_factors: Array | None = None  # LongRoPE's, for a longer context
    temperature_scale: float = 0.0  # see `Layer`

    def is_long(self, length: int) -> bool:
        return self.long_factors is not None and length > self.original_context

    def factors_for(self, length: int) -> Array | None:
        factors = self.long_factors if self.is_long(length) else self.factors
        return None if factors is None else factors.astype(np.float32)


NO_ROPE = RopeConfig(10000.0, dim=0)


def linear_factors(head_dim: int, factor: float) -> Array:
    return np.full(head_dim // 2, factor)


def llama3_factors(
    head_dim: int, base: float, factor: float, context: int, low: float, high: float
) -> Array:
    """Pairs that turn more than `high` times in the original context keep their frequency.

    Those that turn fewer than `low` times are slowed by `factor`, and the rest are interpolated.
    """
    turns = base ** (-2 * np.arange(head_dim // 2) / head_dim) * context / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    return _interpolate(kept, factor)


def yarn_factors(
    head_dim: int,
    base: float,
    factor: float,
    context: int,
    low: float = 1.0,
    high: float = 32.0,
    whole_pairs: bool = True,
) -> Array:
    """Like `llama3_factors`, but the interpolation is linear in the index of the pair.

    `low` and `high` are YaRN's beta_slow and beta_fast. With `whole_pairs` the ends of the
    interpolated range are rounded outward.
    """
    log_base = max(math.log(base), 1e-30)
    first, last = (head_dim / 2 * math.log(context / math.tau / n) / log_base for n in (high, low))
    if whole_pairs:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    slowed = np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)
    return _interpolate(1 - slowed, factor)


def yarn_amplitude(factor: float, multiplier: float = 1.0) -> float:
    """YaRN's mscale."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def longrope_amplitude(factor: float, context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))


def _interpolate(kept: Array, factor: float) -> Array:
    """The divisors that mix `kept` of each original frequency with `1 - kept` of the slowed one."""
    return 1 / (kept + (1 - kept) / factor)
