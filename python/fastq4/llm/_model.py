"""`Model`: turns token ids into logits, and generates tokens from them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import NoReturn

import numpy as np

from .._core.arrays import Floats
from .._core.checks import integer
from ._decoder import Decoder, Ids
from ._sampling import Sampler
from ._sequence import CachedSequence


class Model:
    """A language model with the KV cache of one sequence. Use it from one thread at a time.

    `fastq4.llm.load` makes one. `end_tokens` is the set of token ids at which `generate` stops.
    """

    __module__ = "fastq4.llm"

    def __init__(self, decoder: Decoder, architecture: str, end_tokens: Iterable[int]) -> None:
        self._sequence, self._architecture = CachedSequence(decoder), architecture
        self.end_tokens = set(end_tokens)

    @property
    def vocab_size(self) -> int:
        """How many token ids there are, which is also the length of the logits."""
        return self._decoder.head.shape[0]

    @property
    def context(self) -> int:
        """How many tokens the cache can hold."""
        return self._decoder.context

    @property
    def position(self) -> int:
        """How many tokens the cache holds."""
        return len(self._sequence.tokens)

    def forward(self, tokens: Iterable[int], *, all_logits: bool = False) -> Floats:
        """Appends `n` token ids to the cache, and returns the logits for the next token.

        The result is float32 of shape `(vocab,)`. With `all_logits` it is `(n, vocab)`, where row
        `i` predicts the token after `tokens[i]`. A call that fails leaves the cache unchanged.
        """
        return self._sequence.forward(self._read_tokens("forward", tokens), all_logits)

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
        self._sequence.truncate(0)

    def __copy__(self) -> Model:
        """Returns a model that shares these weights and has its own copy of the cache."""
        twin = Model(self._decoder, self._architecture, self.end_tokens)
        twin._sequence = self._sequence.copy()
        return twin

    def __deepcopy__(self, memo: object) -> Model:
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled; call fastq4.llm.load in each process")

    def __repr__(self) -> str:
        return (
            f"Model({self._architecture}, layers={len(self._decoder.layers)}, "
            f"vocab_size={self.vocab_size}, context={self.context}, position={self.position})"
        )

    @property
    def _decoder(self) -> Decoder:
        return self._sequence.decoder

    def _read_tokens(self, function: str, tokens: Iterable[int]) -> Ids:
        if isinstance(tokens, str | bytes) or not np.iterable(tokens):
            kind = type(tokens).__name__
            raise TypeError(f"{function}: tokens must be a sequence of token ids, not {kind}")
        last, context = self.vocab_size - 1, self.context
        first_tokens = itertools.islice(tokens, context + 1)  # an iterator may have no end
        ids = [integer(function, "each token id", token, 0, last) for token in first_tokens]
        if not ids:
            raise ValueError(f"{function}: tokens is empty")
        if self.position + len(ids) > context:
            count = f"over {context}" if len(ids) > context else len(ids)
            raise ValueError(
                f"{function}: the cache is full: it holds {self.position} tokens of a context of "
                f"{context}, and {count} more do not fit"
            )
        return np.array(ids, np.int64)
