"""`Model`: turns token ids into logits, and generates tokens from them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from .. import compile
from .._core.arrays import Floats
from .._core.checks import integer
from .._ops.kv_cache import CacheOverflow
from ._decoder import Decoder, Ids
from ._sampling import Sampler


class _Runner(NamedTuple):
    """A decoder with its compiled step. They are one value, so that they are replaced together."""

    decoder: Decoder
    step: Callable[[Ids], Floats]

    @classmethod
    def of(cls, decoder: Decoder) -> _Runner:
        return cls(decoder, compile(decoder.next_logits, backend=decoder.backend))

    def run(self, ids: Ids, all_logits: bool) -> Floats:
        # Only single tokens use the whole-model program, since each new length needs a new trace.
        # Prompts run layer by layer instead, so that one short trace serves every layer.
        if len(ids) > 1:
            return self.decoder.cap(self.decoder.prompt_logits(ids, all_logits))
        logits = self.decoder.cap(self.step(ids))
        return logits[None] if all_logits else logits


class Model:
    """A language model with the KV cache of one sequence. Use it from one thread at a time.

    `fastq4.llm.load` makes one. `end_tokens` is the set of token ids at which `generate` stops.
    """

    __module__ = "fastq4.llm"

    def __init__(self, decoder: Decoder, architecture: str, end_tokens: Iterable[int]) -> None:
        self._runner, self._architecture = _Runner.of(decoder), architecture
        self._cache_dtype = decoder.caches[0].dtype.name
        # This list alone says what the model holds. A call that stops halfway leaves extra rows in
        # some layers' caches. The next call removes them, so no cleanup can itself be interrupted.
        self._tokens: list[int] = []
        self._has_extra_rows = False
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
        return len(self._tokens)

    def forward(self, tokens: Iterable[int], *, all_logits: bool = False) -> Floats:
        """Appends `n` token ids to the cache, and returns the logits for the next token.

        The result is float32 of shape `(vocab,)`. With `all_logits` it is `(n, vocab)`, where row
        `i` predicts the token after `tokens[i]`. A call that fails leaves the cache unchanged.
        """
        ids, start = self._read_tokens("forward", tokens), self.position
        if self._has_extra_rows:
            for cache in self._decoder.caches:
                cache.truncate(start)
        try:
            self._has_extra_rows = True
            logits = self._run(ids, all_logits)
            self._tokens += ids.tolist()
            self._has_extra_rows = False
            return logits
        except BaseException:  # including KeyboardInterrupt
            self._has_extra_rows = True
            del self._tokens[start:]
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
        self._has_extra_rows = True
        self._tokens = []
        if self._decoder.caches[0].dtype != self._cache_dtype:  # an overflow made it float32
            self._runner = _Runner.of(self._decoder.with_empty_caches(self._cache_dtype))

    def __copy__(self) -> Model:
        """Returns a model that shares these weights and has its own copy of the cache."""
        decoder = replace(self._decoder, caches=copy.deepcopy(self._decoder.caches))
        twin = Model(decoder, self._architecture, self.end_tokens)
        twin._tokens, twin._has_extra_rows = self._tokens.copy(), self._has_extra_rows
        twin._cache_dtype = self._cache_dtype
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
        return self._runner.decoder

    def _run(self, ids: Ids, all_logits: bool) -> Floats:
        try:
            return self._runner.run(ids, all_logits)
        except CacheOverflow:
            pass
        # A key or value is too large for float16, so the sequence starts again in float32. Copying
        # the old rows would be faster, but the logits would depend on how the prompt was split.
        wide = _Runner.of(self._decoder.with_empty_caches("float32"))
        if self._tokens:
            wide.run(np.array(self._tokens, np.int64), False)
        logits = wide.run(ids, all_logits)
        self._runner = wide
        return logits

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
