"""`Sampler`: chooses the next token from the logits, as transformers' logits processors do.

Vocabularies have some 150,000 tokens, so a sort or a running sum over all of them would take
longer than a small model's layers. Each filter first finds a cheap lower bound for its threshold,
and then works on the few tokens above that bound.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from .. import softmax
from .._core.arrays import Floats
from .._core.checks import FLOAT32_MAX, integer, number
from ._decoder import Ids

_COLUMNS = 2048  # enough for NumPy to take their maxima at full speed
_BLOCK = 256  # weights that are summed together before a draw
_BELOW_ONE = math.nextafter(1, 0)
_LEAST_DIVISOR = 1e-37  # a smaller one is zero or subnormal in float32


class Sampler:
    """Chooses the tokens of one sequence. The options have transformers' meanings and order.

    1. `repetition_penalty` divides the positive logits, and multiplies the negative ones, of the
       ids in `prompt` and those chosen so far.
    2. `temperature` divides the logits. At 0 the likeliest token is chosen, and the rest is unused.
    3. `top_k` keeps that many of the likeliest tokens. 0 keeps all.
    4. `top_p` keeps the fewest of the likeliest tokens whose probabilities add up to it.
    5. `min_p` keeps the tokens that are at least that fraction as likely as the likeliest.

    Tokens that tie with one that is kept are kept too. `seed` makes the choices repeatable.
    """

    __module__ = "fastq4.llm"

    def __init__(
        self,
        prompt: Iterable[int] = (),
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        self._temperature = number("generate", "temperature", temperature, least=0)
        self._top_k = integer("generate", "top_k", top_k, 0)
        self._top_p = number("generate", "top_p", top_p)
        self._min_p = number("generate", "min_p", min_p)
        penalty = number("generate", "repetition_penalty", repetition_penalty)
        for is_valid, name, value, wanted in (
            (0 < self._top_p <= 1, "top_p", top_p, "above 0 and at most 1"),
            (0 <= self._min_p <= 1, "min_p", min_p, "from 0 to 1"),
            (penalty > 0, "repetition_penalty", repetition_penalty, "above 0"),
        ):
            if not is_valid:
                raise ValueError(f"generate: {name} must be {wanted}, not {value}")
        if seed is not None:
            seed = integer("generate", "seed", seed, 0, 2**128)
        self._random = np.random.default_rng(seed)
        self._penalty = np.float32(max(penalty, _LEAST_DIVISOR))
        seen = set(prompt) if self._penalty != 1 else ()
        ids = [integer("generate", "each token id", token, 0, 2**31) for token in seen]
        self._seen: Ids = np.array(sorted(ids), np.int64)
        self._is_seen = np.zeros(0, bool)  # for each id, once the first logits give their number

    def choose(self, logits: ArrayLike) -> int:
        """Returns the next id for `(vocab,)` logits. A logit of `-inf` rules its token out."""
        with np.errstate(over="ignore", under="ignore"):
            ids, weights = self._candidates(self._read_logits(logits))
        index = _draw(weights, self._random.random())
        token = index if ids is None else int(ids[index])
        if self._penalty != 1 and not self._is_seen[token]:
            self._is_seen[token], self._seen = True, np.append(self._seen, token)
        return token

    def _read_logits(self, given: ArrayLike) -> Floats:
        logits = np.asarray(given, np.float32)
        if not len(self._is_seen) and logits.ndim == 1 and len(logits) > self._seen.max(initial=0):
            self._is_seen = np.zeros(len(logits), bool)
            self._is_seen[self._seen] = True
        if logits.shape != self._is_seen.shape or not logits.size:
            raise ValueError(
                f"generate: logits has shape {logits.shape}, but must have one value for each id"
            )
        return logits

    def _candidates(self, logits: Floats) -> tuple[Ids | None, Floats]:
        """The ids that may be drawn, or None for all, and their unnormalized probabilities."""
        best = logits.argmax()  # argmax returns a NaN's index if there is one
        if not math.isfinite(logits[best]):
            raise ValueError("generate: the logits are not finite; the weights may be damaged")
        if self._temperature == 0:
            first = np.array([best]) if self._penalty == 1 else self._top(logits, 1)[0][:1]
            return first, np.ones(1, np.float32)

        ids: Ids | None
        if 0 < self._top_k < len(logits):
            ids, logits = self._top(logits, self._top_k)
        else:
            ids, logits = None, self._penalize(logits, self._seen)
        temperature = min(max(self._temperature, _LEAST_DIVISOR), 1 / _LEAST_DIVISOR)
        weights = softmax(logits, scale=1 / temperature, backend="cpu")
        if self._top_p == 1 and self._min_p == 0:
            return ids, weights
        kept = _top_p_and_min_p(weights, self._top_p, self._min_p)
        return kept if ids is None else ids[kept], weights[kept]

    def _top(self, logits: Floats, k: int) -> tuple[Ids, Floats]:
        """The `k` largest logits after the penalty, with their ids, in the order of the ids."""
        # Seen as a table, the logits have k values that reach the kth largest maximum of a column.
        width = min(max(4 * k, _COLUMNS), len(logits))
        table = logits[: len(logits) // width * width].reshape(-1, width)
        maxima = table.max(axis=0)
        bound = np.partition(maxima, -k)[-k]
        # The penalty can lower those values only this far, and raise others only from this far.
        bound = min(bound * self._penalty, bound / self._penalty)
        bound -= 1e-6 * abs(bound)  # a margin for rounding
        columns = np.flatnonzero(maxima >= bound)
        rows, which = np.divmod(np.flatnonzero(table.take(columns, 1) >= bound), len(columns))
        rest = np.flatnonzero(logits[table.size :] >= bound)
        ids = np.concatenate([rows * width + columns[which], table.size + rest])
        values = self._penalize(logits[ids], np.flatnonzero(self._is_seen[ids]))
        is_kept = values >= np.partition(values, -k)[-k]
        return ids[is_kept], values[is_kept]

    def _penalize(self, logits: Floats, seen: Ids) -> Floats:
        if self._penalty == 1:
            return logits
        old, logits = logits[seen], logits.copy()
        new = np.where(old < 0, old * self._penalty, old / self._penalty)
        logits[seen] = np.where(np.isinf(old), old, new.clip(-FLOAT32_MAX, FLOAT32_MAX))
        return logits


def check_option_names(function: str, names: Iterable[str], hint: str = "") -> None:
    """Python's own error would name `Sampler.__init__`, which the caller did not call."""
    options = Sampler.__init__.__kwdefaults__ or {}
    for name in names:
        if name not in options:
            raise TypeError(
                f"{function}: {name!r} is not a sampling option ({', '.join(options)}){hint}"
            )


def _top_p_and_min_p(weights: Floats, top_p: float, min_p: float) -> Ids:
    """The indices of the weights that pass both filters. The weights must add up to 1."""
    least = min_p * float(weights.max()) if min_p else 0.0
    if top_p == 1:
        return np.flatnonzero(weights >= least)
    # All the weights below this bound together make less than the share that top_p drops.
    kept = np.flatnonzero(weights >= max(least, (1 - top_p) / len(weights) * 0.99))
    values = weights[kept]
    descending = np.sort(values)[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(top_p))
    return kept[values >= descending[min(last, len(values) - 1)]]


def _draw(weights: Floats, share: float) -> int:
    """The index at which the running sum of the weights passes `share` of their total."""
    if len(weights) <= _BLOCK:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(min(share, _BELOW_ONE) * sums[-1], side="right"))
    end = len(weights) // _BLOCK * _BLOCK
    sums = np.einsum("ij->i", weights[:end].reshape(-1, _BLOCK))  # twice as fast as `sum`
    ends = np.append(sums, weights[end:].sum()).cumsum(dtype=np.float64)
    block = int(ends.searchsorted(share * ends[-1], side="right"))
    start = ends[block - 1] if block else 0.0
    # The block's two sums round differently, so the place within it is carried over as a share.
    share = (share * ends[-1] - start) / (ends[block] - start)
    return block * _BLOCK + _draw(weights[block * _BLOCK :][:_BLOCK], share)
