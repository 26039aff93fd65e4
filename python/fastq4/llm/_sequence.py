"""`CachedSequence`: the tokens of one sequence, and the KV caches that hold them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import KVCache, compile
from .._core.arrays import Floats
from .._ops.kv_cache import CacheOverflow
from ._decoder import Decoder, Ids


class _BatchStep:
    """A decoder's step for several sequences, which it compiles once a batch has proved lasting.

    One program for the whole model is faster than one for each layer, but each batch size needs
    its own trace. That costs about as much as `STEPS_BEFORE_COMPILING` steps save.
    """

    STEPS_BEFORE_COMPILING = 32

    def __init__(self, decoder: Decoder) -> None:
        self._by_layer = decoder.batch_logits
        self._compiled = compile(decoder.batch_logits, backend=decoder.backend)
        self._steps: Counter[int] = Counter()  # for each batch size

    def __call__(self, ids: Ids, caches: Sequence[Sequence[KVCache]]) -> Floats:
        self._steps[len(ids)] += 1
        is_lasting = self._steps[len(ids)] > self.STEPS_BEFORE_COMPILING
        return (self._compiled if is_lasting else self._by_layer)(ids, caches)


class _Runner(NamedTuple):
    """A decoder with its compiled steps. They are one value, so that they are replaced together."""

    decoder: Decoder
    step: Callable[[Ids], Floats]
    batch_step: _BatchStep

    @classmethod
    def of(cls, decoder: Decoder) -> _Runner:
        step = compile(decoder.next_logits, backend=decoder.backend)
        return cls(decoder, step, _BatchStep(decoder))

    def run(self, ids: Ids, all_logits: bool) -> Floats:
        # Only single tokens use the whole-model program, since each new length needs a new trace.
        # Prompts run layer by layer instead, so that one short trace serves every layer.
        if len(ids) > 1:
            return self.decoder.cap(self.decoder.prompt_logits(ids, all_logits))
        self.decoder.make_room(1)
        logits = self.decoder.cap(self.step(ids))
        return logits[None] if all_logits else logits


class CachedSequence:
    """One sequence. Its methods do not check their arguments.

    `tokens` alone says what it holds. A call that stops halfway, or `truncate`, leaves the caches
    stale. The next call repairs them, so no cleanup can itself be interrupted.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.tokens: list[int] = []
        self._runner, self._is_stale = _Runner.of(decoder), False
        self._cache_dtype = str(decoder.caches[0].dtype)
        self._overflow_end = 0  # if not 0, a token before this one overflowed that type

    @property
    def decoder(self) -> Decoder:
        return self._runner.decoder

    def forward(self, ids: Ids, all_logits: bool = False) -> Floats:
        """Appends `ids`, and returns the logits after the last of them, or after each."""
        start = len(self.tokens)
        try:
            self._begin_call(len(ids))
            logits = self._run(self.tokens, ids, all_logits)
            self._end_call(ids.tolist())
            return logits
        except BaseException:  # including KeyboardInterrupt
            self._is_stale = True
            del self.tokens[start:]
            raise

    def truncate(self, n: int) -> None:
        """Keeps only the first `n` tokens."""
        self._is_stale = True
        del self.tokens[n:]

    def copy(self) -> CachedSequence:
        """The same sequence with caches of its own. The weights are shared."""
        caches = [copy.copy(cache) for cache in self.decoder.caches]  # only the rows in use
        twin = CachedSequence(replace(self.decoder, caches=caches))
        twin.tokens, twin._is_stale = self.tokens.copy(), self._is_stale
        twin._cache_dtype, twin._overflow_end = self._cache_dtype, self._overflow_end
        return twin

    def empty(self, context: int) -> CachedSequence:
        """A new sequence on the same weights, with room for `context` tokens."""
        decoder = replace(self.decoder, context=context)
        return CachedSequence(decoder.with_empty_caches(self._cache_dtype))

    def _begin_call(self, added: int) -> None:
        if len(self.tokens) < self._overflow_end:
            self._runner = _Runner.of(self.decoder.with_empty_caches(self._cache_dtype))
            self._overflow_end = 0
        if (layers := self.decoder.layers_for(len(self.tokens) + added)) is not self.decoder.layers:
            self._is_stale = True
            self.decoder.rewind(0)  # its keys were rotated by other angles
            self._runner = _Runner.of(replace(self.decoder, layers=layers))
        if self._is_stale and not self.decoder.rewind(len(self.tokens)):
            self.decoder.rewind(0)  # the caches no longer have the keys that are needed now
            self._run([], np.array(self.tokens, np.int64), False)
        self._is_stale = True

    def _end_call(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._is_stale = False

    def _run(self, cached: list[int], ids: Ids, all_logits: bool) -> Floats:
        try:
            return self._runner.run(ids, all_logits)
        except CacheOverflow:
            pass
        # A key or value is too large for float16, so the sequence starts again in float32. Copying
        # the old rows would be faster, but the logits would depend on how the prompt was split.
        wide = _Runner.of(self.decoder.with_empty_caches("float32"))
        if cached:
            wide.run(np.array(cached, np.int64), False)
        logits = wide.run(ids, all_logits)
        self._overflow_end = len(cached) + len(ids)
        self._runner = wide
        return logits


def forward_batch(sequences: Sequence[CachedSequence], ids: Ids) -> Floats:
    """Appends one token to each of `n` sequences of one model. Returns their `(n, vocab)` logits.

    The weights are read once, and each sequence gets the bits that it would get alone.
    """
    kinds = {id(each.decoder.layers_for(len(each.tokens) + 1)) for each in sequences}
    if len(sequences) > 1 and len(kinds) == 1:
        for sequence in sequences:
            sequence._begin_call(1)
            sequence.decoder.make_room(1)
        decoder, _, batch_step = sequences[0]._runner
        try:
            logits = batch_step(ids, [sequence.decoder.caches for sequence in sequences])
        except CacheOverflow:
            pass  # below, only the sequence that overflowed changes to float32
        else:
            for sequence, token in zip(sequences, ids.tolist(), strict=True):
                sequence._end_call([token])
            return decoder.cap(logits)
    return np.stack([sequence.forward(ids[i : i + 1]) for i, sequence in enumerate(sequences)])
