"""The calibration tokens: text that the model writes itself, or passages of a file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._batch import MAX_RUNNING
from .._decoder import Ids
from .._model import Model
from .._text.chat import TemplateError
from .._text.passages import read_passages
from .._text.tokenizer import Tokenizer

LENGTH = 256  # tokens in a sample
LEAST_TOKENS = 512  # fewer say little about the inputs of even a small model

_CHAT_EVERY = 4  # one sample in this many begins as a chat
_MESSAGE_TOKENS = 16


def read_samples(path: Path, tokenizer: Tokenizer, count: int, length: int, vocab: int) -> Ids:
    """Up to `count` passages of `length` tokens, spread over a text file."""
    samples = read_passages(path, tokenizer, count, length, vocab)
    if samples.size < (least := min(LEAST_TOKENS, count * length)):
        raise ValueError(
            f"{path} is too short to calibrate with: it needs at least {least} tokens, "
            f"and {count * length} are used if it has them"
        )
    return samples


def write_samples(
    model: Model,
    tokenizer: Tokenizer | None,
    count: int,
    seed: int,
    advance: Callable[[int], None],
) -> Ids:
    """Samples `(count, model.context)` tokens at temperature 1. `advance` counts them.

    Most samples start from a random token. If there is a chat template, the others answer a
    message that is the start of an earlier sample.
    """
    rng, length = np.random.default_rng(seed), model.context
    model.end_tokens = set()  # the model goes on to another document, or another turn
    start = tokenizer.encode("")[:1] if tokenizer else []
    samples: list[list[int]] = []
    while len(samples) < count:
        size = min(MAX_RUNNING, count - len(samples))
        prompts = [[*start, token] for token in rng.integers(model.vocab_size, size=size).tolist()]
        if samples and tokenizer:  # the first batch has no chats, so the others make up its share
            chats = min(size, -(-count * size // (_CHAT_EVERY * (count - MAX_RUNNING))))
            for index, earlier in enumerate(rng.choice(MAX_RUNNING, chats, replace=False)):
                prompts[index] = _chat(model, tokenizer, samples[earlier]) or prompts[index]
        seeds = rng.integers(1 << 62, size=size).tolist()
        replies = model.generate_batch(
            prompts, length, progress=advance, temperature=1.0, seed=seeds
        )
        samples += [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    return np.array(samples, np.int64)[rng.permutation(count)]


def _chat(model: Model, tokenizer: Tokenizer, sample: list[int]) -> list[int] | None:
    """Returns None if the model cannot chat, or its template would fill half of the sample."""
    message = {"role": "user", "content": tokenizer.decode(sample[:_MESSAGE_TOKENS])}
    try:
        prompt = tokenizer.encode_chat([message])
    except TemplateError:
        return None
    return prompt if 0 < len(prompt) <= model.context // 2 else None
