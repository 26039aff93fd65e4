"""Chooses the next token from its logits."""

import math

import numpy as np

from .._core.arrays import Floats
from .._core.checks import integer, number


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature = number("generate", "temperature", temperature, least=0)
        self._top_p = number("generate", "top_p", top_p)
        if not 0 < self._top_p <= 1:
            raise ValueError(f"generate: top_p must be above 0 and at most 1, not {self._top_p:g}")
        if seed is not None:
            seed = integer("generate", "seed", seed, 0, 2**128)
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Floats) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ValueError(
                "generate: the logits are not finite; the weights are damaged, or a value "
                'overflowed the float16 cache, which precision="float32" widens'
            )
        if self._temperature == 0:
            return best

        with np.errstate(over="ignore", under="ignore"):
            odds = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            falling = np.sort(odds)[::-1]
            totals = falling.cumsum()
            odds[odds < falling[totals.searchsorted(self._top_p * totals[-1])]] = 0
        totals = odds.cumsum()
        return int(totals.searchsorted(self._random.random() * totals[-1], side="right"))
