"""`Model`: turns token ids into logits, and generates tokens from them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from .._core.arrays import Floats
from .._core.checks import integer
from ._batch import Request, run_batch, start_over
from ._decoder import Decoder, Ids
from ._sampling import Sampler, check_option_names
from ._sequence import CachedSequence
from ._text.conversation import Message, Tool
from ._text.tokenizer import Tokenizer
from ._tokenizer_source import LazyTokenizer


class Model:
    """A language model with the KV cache of one sequence. Use it from one thread at a time.

    `fastq4.llm.load` makes one. `end_tokens` is the set of token ids at which `generate` stops.
    """

    __module__ = "fastq4.llm"

    def __init__(
        self,
        decoder: Decoder,
        architecture: str,
        end_tokens: Iterable[int],
        tokenizer: Tokenizer | LazyTokenizer,
    ) -> None:
        self._sequence, self._architecture = CachedSequence(decoder), architecture
        self._tokenizer = tokenizer
        self.end_tokens = set(end_tokens)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. It is made on first use, and needs the `llm` extra."""
        return self._tokenizer if isinstance(self._tokenizer, Tokenizer) else self._tokenizer.get()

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
        return self._sequence.forward(
            self._read_tokens("forward", tokens, self.position), all_logits
        )

    def generate(
        self,
        tokens: Iterable[int],
        max_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Appends the `n` ids in `tokens` to the cache, then yields up to `max_tokens` new ids.

        At `temperature` 0 it always picks the likeliest token. `Sampler` describes the options.
        The penalty applies to every token in the cache.
        It stops at an end token without yielding it. Each yielded id is already in the cache.
        """
        prompt = self._read_tokens("generate", tokens, self.position)
        count = integer("generate", "max_tokens", max_tokens, 0)
        sampler = Sampler(
            [*self._sequence.tokens, *prompt.tolist()],
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        return self._continue("generate", lambda: self.forward(prompt), count, sampler)

    def generate_batch(
        self,
        prompts: Iterable[Iterable[int]],
        max_tokens: int,
        *,
        progress: Callable[[int], None] | None = None,
        **sampling: Any,
    ) -> list[list[int]]:
        """Returns a list of up to `max_tokens` new ids for each prompt, generated all at once.

        Each list is what `generate` gives for that prompt from an empty cache, and ends early if
        the context is full. `sampling` are `generate`'s options, and `seed` may be a list with one
        for each prompt. The model's own cache is not used. `progress(n)` is called after each step,
        in which `n` sequences ran.
        """
        check_option_names("generate_batch", sampling)
        count = integer("generate_batch", "max_tokens", max_tokens, 0)
        if isinstance(prompts, str) or not np.iterable(prompts):
            kind = type(prompts).__name__
            raise TypeError(f"generate_batch: prompts must be a list of lists of ids, not {kind}")
        checked = [
            self._read_tokens(f"generate_batch: prompt {index}", prompt, 0)
            for index, prompt in enumerate(prompts)
        ]
        seed = sampling.pop("seed", None)
        seeds = list(seed) if np.iterable(seed) else [seed] * len(checked)
        if len(seeds) != len(checked):
            raise ValueError(f"generate_batch: {len(seeds)} seeds for {len(checked)} prompts")
        requests = [
            Request(ids, min(count, self.context - len(ids)), Sampler(ids, seed=own, **sampling))
            for ids, own in zip(checked, seeds, strict=True)
        ]
        run_batch(requests, self._sequence, self.end_tokens, progress)
        return [request.reply for request in requests]

    def chat(
        self,
        messages: Sequence[Message],
        max_tokens: int | None = None,
        *,
        stop: Iterable[str] | None = None,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """Yields the reply to a whole conversation, in pieces of text.

        Each message is a dict with a "role" and a "content". They replace what the cache holds,
        but the tokens that both start with are not computed again. The reply ends at an end token,
        before a string in `stop`, after `max_tokens`, or when the context is full. `sampling` are
        `generate`'s options. `tools` and `chat_template_kwargs` are as in `Tokenizer.encode_chat`.
        Messages that leave no room for a reply raise `ContextError`.
        """
        check_option_names("chat", sampling, "; a template's variables go in chat_template_kwargs")
        count = self.context if max_tokens is None else integer("chat", "max_tokens", max_tokens, 0)
        tokens = self.tokenizer.encode_chat(
            messages, tools=tools, chat_template_kwargs=chat_template_kwargs, context=self.context
        )
        prompt = self._read_tokens("chat: the tokenizer's output", tokens, 0)
        reply = self._continue(
            "chat",
            lambda: start_over(self._sequence, prompt),
            min(count, self.context - len(prompt)),
            Sampler(tokens, **sampling),
        )
        return self.tokenizer.stream(reply, stop=stop)

    def truncate(self, n: int) -> None:
        """Keeps only the first `n` tokens of the cache."""
        self._sequence.truncate(integer("truncate", "n", n, 0, self.position))

    def reset(self) -> None:
        """Empties the cache."""
        self._sequence.truncate(0)

    def __copy__(self) -> Model:
        """Returns a model that shares these weights and has its own copy of the cache."""
        twin = Model(self._decoder, self._architecture, self.end_tokens, self._tokenizer)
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

    def _continue(
        self, function: str, run_prompt: Callable[[], Floats], count: int, sampler: Sampler
    ) -> Iterator[int]:
        """The loop of `generate` and `chat`. It is separate so that their checks run at once."""
        logits = run_prompt()
        own = self._sequence.tokens.copy()
        for _ in range(count):
            if self._sequence.tokens != own:
                raise RuntimeError(
                    f"{function}: another call changed the model's cache during this reply; "
                    "give each sequence its own copy.copy(model), or use generate_batch"
                )
            token = sampler.choose(logits)
            if token in self.end_tokens:
                return
            logits = self.forward([token])
            own.append(token)
            yield token

    def _read_tokens(self, function: str, tokens: Iterable[int], position: int) -> Ids:
        """Checks ids that are to follow `position` others."""
        if isinstance(tokens, str | bytes) or not np.iterable(tokens):
            kind = type(tokens).__name__
            raise TypeError(f"{function}: tokens must be a sequence of token ids, not {kind}")
        last, context = self.vocab_size - 1, self.context
        first_tokens = itertools.islice(tokens, context + 1)  # an iterator may have no end
        ids = [integer(function, "each token id", token, 0, last) for token in first_tokens]
        if not ids:
            raise ValueError(f"{function}: tokens is empty")
        if position + len(ids) > context:
            count = f"over {context}" if len(ids) > context else len(ids)
            raise ValueError(
                f"{function}: the cache is full: it holds {position} tokens of a context of "
                f"{context}, and {count} more do not fit"
            )
        return np.array(ids, np.int64)
