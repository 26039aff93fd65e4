"""Chooses the next token from the logits: greedily, or by temperature and top-p sampling."""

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
        best = int(logits.argmax())  # argmax returns a NaN's index if there is one
        if not math.isfinite(logits[best]):
            raise ValueError("generate: the logits are not finite; the weights may be damaged")
        if self._temperature == 0:
            return best

        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            descending = np.sort(weights)[::-1]
            cumulative = descending.cumsum()
            weights[weights < descending[cumulative.searchsorted(self._top_p * cumulative[-1])]] = 0
        cumulative = weights.cumsum()
        return int(cumulative.searchsorted(self._random.random() * cumulative[-1], side="right"))
