"""The forward pass of a language model, from token ids to logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .. import KVCache, Layer, QTensor, dequantize, full_layer, q4_matvec, rms_norm
from .._core.arrays import Floats

CHUNK = 256  # prompt tokens go through the layers this many at a time, to bound scratch memory

Ids = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True, eq=False)
class Decoder:
    """A model's weights and KV caches, and its forward pass."""

    embedding: QTensor  # (vocab, hidden)
    embedding_scale: float
    layers: Sequence[Layer]
    caches: Sequence[KVCache]
    norm: Floats  # (hidden,)
    eps: float
    head: QTensor  # (vocab, hidden)
    logit_cap: float | None
    precision: str
    backend: str | None

    def states(self, tokens: Ids) -> Floats:
        """Maps `(seq,)` token ids to `(seq, hidden)` hidden states, and appends to the caches."""
        x = dequantize(self.embedding, tokens, scale=self.embedding_scale, backend=self.backend)
        for layer, cache in zip(self.layers, self.caches, strict=True):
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
        return self.logits(self.states(tokens)[-1])

    def prompt_logits(self, tokens: Ids, all_logits: bool) -> Floats:
        """Returns `(seq, vocab)` with `all_logits`, and otherwise the last token's `(vocab,)`."""
        logits = np.empty((len(tokens) if all_logits else 0, self.head.shape[0]), np.float32)
        for first in range(0, len(tokens), CHUNK):
            x = self.states(tokens[first : first + CHUNK])
            if all_logits:
                self.logits(x, out=logits[first : first + CHUNK])
        return logits if all_logits else self.logits(x[-1])

    def with_empty_caches(self, dtype: str) -> Decoder:
        """Returns a decoder that shares these weights."""
        caches = [KVCache(c.capacity, c.kv_heads, c.head_dim, dtype) for c in self.caches]
        return replace(self, caches=caches)
