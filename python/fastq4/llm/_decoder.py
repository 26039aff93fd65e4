"""The forward pass of a language model, from token ids to logits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import KVCache, Layer, QTensor, dequantize, full_layer, q4_matvec, rms_norm
from .._core.arrays import Floats
from ._caches import CHUNK, make_room, new_cache, rewind

Ids = NDArray[np.int64]


class LongRope(NamedTuple):
    """The same layers with each of LongRoPE's two sets of factors."""

    length: int  # of the longest sequence that uses the short ones
    short: Sequence[Layer]
    long: Sequence[Layer]


@dataclass(frozen=True, kw_only=True, eq=False)
class Decoder:
    """A model's weights and KV caches, and its forward pass."""

    embedding: QTensor  # (vocab, hidden)
    embedding_scale: float
    layers: Sequence[Layer]
    long_rope: LongRope | None = None
    caches: Sequence[KVCache]
    context: int  # the most tokens in a sequence
    norm: Floats  # (hidden,)
    eps: float
    head: QTensor  # (vocab, hidden)
    logit_cap: float | None
    precision: str
    backend: str | None

    def layers_for(self, length: int) -> Sequence[Layer]:
        """The layers with which every token of a sequence of this length must be computed."""
        if self.long_rope is None:
            return self.layers
        return self.long_rope.long if length > self.long_rope.length else self.long_rope.short

    def states(self, tokens: Ids, caches: Iterable[KVCache | Sequence[KVCache]]) -> Floats:
        """Maps `(n,)` token ids to `(n, hidden)` hidden states, and appends to the caches.

        Each layer has one cache for all the tokens, or a cache for each.
        """
        x = dequantize(self.embedding, tokens, scale=self.embedding_scale, backend=self.backend)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = full_layer(layer, x, cache, precision=self.precision, backend=self.backend)
        return x

    def logits(self, x: Floats, out: Floats | None = None) -> Floats:
        """Maps `(..., hidden)` hidden states to `(..., vocab)` logits."""
        x = rms_norm(x, self.norm, eps=self.eps, backend=self.backend)
        return q4_matvec(self.head, x, precision=self.precision, out=out, backend=self.backend)

    def cap(self, logits: Floats) -> Floats:
        """Applies the soft cap in place. It runs in NumPy, since no operation computes tanh."""
        if self.logit_cap is not None:
            logits /= self.logit_cap
            np.tanh(logits, out=logits)
            logits *= self.logit_cap
        return logits

    def next_logits(self, tokens: Ids) -> Floats:
        return self.logits(self.states(tokens, self.caches)[-1])

    def batch_logits(self, tokens: Ids, sequences: Sequence[Sequence[KVCache]]) -> Floats:
        """The `(n, vocab)` logits after one token for each of `n` sequences' caches."""
        return self.logits(self.states(tokens, zip(*sequences, strict=True)))

    def prompt_logits(self, tokens: Ids, all_logits: bool) -> Floats:
        """Returns `(seq, vocab)` with `all_logits`, and otherwise the last token's `(vocab,)`."""
        logits = np.empty((len(tokens) if all_logits else 0, self.head.shape[0]), np.float32)
        for first in range(0, len(tokens), CHUNK):
            chunk = tokens[first : first + CHUNK]
            self.make_room(len(chunk))
            x = self.states(chunk, self.caches)
            if all_logits:
                self.logits(x, out=logits[first : first + CHUNK])
        return logits if all_logits else self.logits(x[-1])

    def make_room(self, rows: int) -> None:
        """Lets the sliding-window caches take `rows` more tokens, at most CHUNK."""
        for layer, cache in zip(self.layers, self.caches, strict=True):
            make_room(layer, cache, rows)

    def rewind(self, position: int) -> bool:
        """Makes every cache end at `position`. If it returns False, rewind to 0 instead."""
        pairs = zip(self.layers, self.caches, strict=True)
        return all(rewind(layer, cache, position) for layer, cache in pairs)

    def with_empty_caches(self, dtype: str) -> Decoder:
        """Returns a decoder that shares these weights."""
        caches = [new_cache(layer, self.context, dtype) for layer in self.layers]
        return replace(self, caches=caches)
