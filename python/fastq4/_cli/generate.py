"""`fastq4 generate`: streams a model's reply to a prompt."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _models
from ._terminal import note

if TYPE_CHECKING:
    from .. import llm

HELP = "stream a language model's reply to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _models.add_options(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--raw", action="store_true", help="continue the text: no chat template")
    style.add_argument("--system", metavar="TEXT", help="a system message for the chat template")


def run(arguments: argparse.Namespace) -> None:
    sampling = _models.read_sampling(arguments)
    with contextlib.closing(_models.load_tokenizer(arguments)) as tokenizer:
        is_raw = arguments.raw or not tokenizer.has_template
        if is_raw and arguments.chat_template_kwargs is not None:
            raise ValueError("--chat-template-kwargs needs a chat template, and none is used")
        if is_raw and not arguments.raw:
            if arguments.system is not None:
                raise ValueError("--system needs a chat template, and this model has none")
            note("This model has no chat template, so it continues the text.")
        text = _read_prompt(arguments.prompt, tokenizer)
        messages = [*_models.first_messages(arguments), {"role": "user", "content": text}]
        variables = arguments.chat_template_kwargs
        encode = functools.partial(_encode, tokenizer, messages, variables, is_raw)
        # Preparing the weights can take minutes, so a bad template or prompt is refused first.
        prompt = encode(arguments.context or _models.DEFAULT_CONTEXT)
        model = _models.load_model(arguments, tokenizer)
        if len(prompt) >= model.context:  # the model was trained on less than the default
            encode(model.context)
        if max(prompt) >= model.vocab_size:
            raise ValueError(
                f"the tokenizer is not this model's: it gives the token {max(prompt)}, "
                f"but the model has only {model.vocab_size}"
            )

        # The prompt runs separately from the reply, so that each has its own timing.
        start = time.perf_counter()
        if len(prompt) > 1:
            model.forward(prompt[:-1])
        prompt_seconds = time.perf_counter() - start
        room, times = model.context - len(prompt), list[float]()
        count = min(arguments.max_tokens or room, room)
        reply = _timed(model.generate(prompt[-1:], count, **sampling), times)
        after = prompt if is_raw else ()
        _models.print_reply(tokenizer.stream(reply, after=after, stop=arguments.stop))

    _models.note_full_context(model)
    prompt_rate = _rate(len(prompt) - 1, prompt_seconds)
    reply_rate = _rate(len(times) - 1, times[-1] - times[0]) if times else ""
    note(f"prompt: {len(prompt)} tokens{prompt_rate}; reply: {len(times)} tokens{reply_rate}")


def _read_prompt(prompt: str, tokenizer: llm.Tokenizer) -> str:
    if prompt == "-":
        if sys.stdin is None:
            raise ValueError("the prompt is to come from standard input, which is closed")
        prompt = sys.stdin.read(tokenizer.max_characters + 1)
        _models.check_length(len(prompt), tokenizer)
    return _models.clean_text(prompt)


def _encode(
    tokenizer: llm.Tokenizer,
    messages: list[dict[str, str]],
    variables: dict[str, Any] | None,
    is_raw: bool,
    context: int,
) -> list[int]:
    from .. import llm

    try:
        if is_raw:
            prompt = tokenizer.encode(messages[-1]["content"], context=context)
        else:
            prompt = tokenizer.encode_chat(
                messages, chat_template_kwargs=variables, context=context
            )
    except llm.TemplateError as error:
        raise ValueError(f"{error}; --raw goes without it") from None
    except llm.ContextError as error:
        raise ValueError(f"{error}; raise it with --context") from None
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    """Yields `tokens`, and appends the time at which each arrives to `times`."""
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""
