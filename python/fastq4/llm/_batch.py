"""Generates several sequences at once, so that each step reads the weights only once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._core.arrays import Floats
from ._decoder import Ids
from ._sampling import Sampler
from ._sequence import CachedSequence, forward_batch

MAX_RUNNING = 32  # sequences that hold a cache at one time; a larger batch is hardly faster
_LEAST_SHARED = 16  # fewer tokens are computed faster than a sequence is copied
_COPIED_PER_COMPUTED = 32  # copying this many tokens' rows costs less than computing one token


@dataclass
class Request:
    """One prompt, and its reply so far."""

    prompt: Ids
    max_tokens: int
    sampler: Sampler
    reply: list[int] = field(default_factory=list)

    def extend(self, logits: Floats, end_tokens: Collection[int]) -> bool:
        """Chooses the next token, and returns whether the reply goes on after it."""
        token = self.sampler.choose(logits)
        if token in end_tokens:
            return False
        self.reply.append(token)
        return len(self.reply) < self.max_tokens


def run_batch(
    requests: Sequence[Request],
    model: CachedSequence,
    end_tokens: Collection[int],
    progress: Callable[[int], None] | None,
) -> None:
    """Completes each request's reply, on the weights of `model` but with caches of their own."""
    waiting = deque(request for request in requests if request.max_tokens)
    longest = max((len(request.prompt) + request.max_tokens for request in waiting), default=1)
    # Each capacity needs its own traces, so it is rounded up to let later batches reuse them.
    capacity = min(max(1 << (longest - 1).bit_length(), 256), model.decoder.context)
    running: list[tuple[Request, CachedSequence]] = []
    free: list[CachedSequence] = []

    def advance(request: Request, sequence: CachedSequence, logits: Floats) -> None:
        if request.extend(logits, end_tokens):
            running.append((request, sequence))
        else:
            free.append(sequence)

    while waiting or running:
        if waiting and len(running) < MAX_RUNNING:
            request, unused = waiting.popleft(), free.pop() if free else None
            source = _worth_copying([each for _, each in running], unused, request.prompt)
            sequence = source.copy() if source else unused or model.empty(capacity)
            advance(request, sequence, start_over(sequence, request.prompt))
        else:
            batch, running = running, []
            ids = np.array([request.reply[-1] for request, _ in batch], np.int64)
            rows = forward_batch([sequence for _, sequence in batch], ids)
            for (request, sequence), logits in zip(batch, rows, strict=True):
                advance(request, sequence, logits)
            if progress:
                progress(len(batch))


def start_over(sequence: CachedSequence, prompt: Ids) -> Floats:
    """Makes `sequence` hold `prompt`, and returns its logits. A common start is not recomputed."""
    shared = _shared_length(sequence, prompt)
    sequence.truncate(shared)
    return sequence.forward(prompt[shared:])


def _worth_copying(
    running: list[CachedSequence], unused: CachedSequence | None, prompt: Ids
) -> CachedSequence | None:
    """A running sequence that already holds much more of `prompt` than `unused` does."""
    if not running:
        return None
    best = max(running, key=lambda each: _shared_length(each, prompt))
    saved = _shared_length(best, prompt) - (_shared_length(unused, prompt) if unused else 0)
    return best if saved >= max(_LEAST_SHARED, len(best.tokens) / _COPIED_PER_COMPUTED) else None


def _shared_length(sequence: CachedSequence, prompt: Ids) -> int:
    length = min(len(sequence.tokens), len(prompt) - 1)  # the last token must run, for its logits
    differences = np.flatnonzero(prompt[:length] != sequence.tokens[:length])
    return int(differences.min(initial=length))
