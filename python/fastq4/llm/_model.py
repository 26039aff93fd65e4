"""`Model`: turns token ids into logits, and generates tokens from them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from .. import KVCache, Layer, QTensor, compile, dequantize, full_layer, q4_matvec, rms_norm
from .._core.arrays import Floats
from .._core.checks import integer
from ._sampling import Sampler

CHUNK = 256  # prompt tokens go through the layers this many at a time, to bound scratch memory

_Ids = NDArray[np.int64]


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

    def states(self, tokens: _Ids) -> Floats:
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

    def next_logits(self, tokens: _Ids) -> Floats:
        return self.logits(self.states(tokens)[-1])


class Model:
    """A language model with the KV cache of one sequence. Use it from one thread at a time.

    `fastq4.llm.load` makes one. `end_tokens` is the set of token ids at which `generate` stops.
    """

    __module__ = "fastq4.llm"

    def __init__(self, decoder: Decoder, architecture: str, end_tokens: Iterable[int]) -> None:
        self._decoder, self._architecture = decoder, architecture
        # Only single tokens use this whole-model program, since each new length needs a new trace.
        # Prompts run layer by layer instead, so that one short trace serves every layer.
        self._step = compile(decoder.next_logits, backend=decoder.backend)
        self.end_tokens = set(end_tokens)

    @property
    def vocab_size(self) -> int:
        """How many token ids there are, which is also the length of the logits."""
        return self._decoder.head.shape[0]

    @property
    def context(self) -> int:
        """How many tokens the cache can hold."""
        return self._decoder.caches[0].capacity

    @property
    def position(self) -> int:
        """How many tokens the cache holds."""
        return self._decoder.caches[0].position

    def forward(self, tokens: Iterable[int], *, all_logits: bool = False) -> Floats:
        """Appends `n` token ids to the cache, and returns the logits for the next token.

        The result is float32 of shape `(vocab,)`. With `all_logits` it is `(n, vocab)`, where row
        `i` predicts the token after `tokens[i]`. A call that fails leaves the cache unchanged.
        """
        ids, start = self._read_tokens("forward", tokens), self.position
        try:
            if len(ids) == 1:
                logits = self._step(ids)[None] if all_logits else self._step(ids)
            else:
                logits = self._run_prompt(ids, all_logits)
            return self._decoder.cap(logits)
        except BaseException:  # including KeyboardInterrupt
            self._truncate(start)
            raise

    def generate(
        self,
        tokens: Iterable[int],
        max_tokens: int,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Appends the `n` ids in `tokens` to the cache, then yields up to `max_tokens` new ids.

        At `temperature` 0 it always picks the likeliest token. Otherwise it samples from the
        likeliest tokens whose probabilities add up to `top_p`; `seed` makes that repeatable.
        It stops at an end token without yielding it. Each yielded id is already in the cache.
        """
        prompt = self._read_tokens("generate", tokens)
        count = integer("generate", "max_tokens", max_tokens, 0)
        choose = Sampler(temperature, top_p, seed)

        def run() -> Iterator[int]:  # an inner generator, so that the checks above run at once
            logits = self.forward(prompt)
            for _ in range(count):
                token = choose(logits)
                if token in self.end_tokens:
                    return
                logits = self.forward([token])
                yield token

        return run()

    def reset(self) -> None:
        """Empties the cache."""
        self._truncate(0)

    def __copy__(self) -> Model:
        """Returns a model that shares these weights and has its own copy of the cache."""
        decoder = replace(self._decoder, caches=copy.deepcopy(self._decoder.caches))
        return Model(decoder, self._architecture, self.end_tokens)

    def __deepcopy__(self, memo: object) -> Model:
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled; call fastq4.llm.load in each process")

    def __repr__(self) -> str:
        return (
            f"Model({self._architecture}, layers={len(self._decoder.layers)}, "
            f"vocab_size={self.vocab_size}, context={self.context}, position={self.position})"
        )

    def _run_prompt(self, ids: _Ids, all_logits: bool) -> Floats:
        decoder = self._decoder
        logits = np.empty((len(ids) if all_logits else 0, self.vocab_size), np.float32)
        for first in range(0, len(ids), CHUNK):
            x = decoder.states(ids[first : first + CHUNK])
            if all_logits:
                decoder.logits(x, out=logits[first : first + CHUNK])
        return logits if all_logits else decoder.logits(x[-1])

    def _read_tokens(self, function: str, tokens: Iterable[int]) -> _Ids:
        if isinstance(tokens, str | bytes) or not np.iterable(tokens):
            kind = type(tokens).__name__
            raise TypeError(f"{function}: tokens must be a sequence of token ids, not {kind}")
        last = self.vocab_size - 1
        ids = [integer(function, "each token id", token, 0, last) for token in tokens]
        if not ids:
            raise ValueError(f"{function}: tokens is empty")
        if self.position + len(ids) > self.context:
            raise ValueError(
                f"{function}: the cache is full: it holds {self.position} tokens of a context of "
                f"{self.context}, and {len(ids)} more do not fit"
            )
        return np.array(ids, np.int64)

    def _truncate(self, position: int) -> None:
        for cache in self._decoder.caches:
            cache.truncate(position)
