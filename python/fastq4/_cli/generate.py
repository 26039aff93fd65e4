"""`fastq4 generate`: streams a model's reply to a prompt."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from .. import formats
from ._terminal import escape_stream

if TYPE_CHECKING:
    from ..llm._sources import Source
    from ..llm._text.tokenizer import Tokenizer

HELP = "stream a language model's reply to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, a model folder or a Hugging Face name")
    add("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--raw", action="store_true", help="continue the text: no chat template")
    style.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    add("--max-tokens", "-n", type=_count, metavar="N", help="default: until the context is full")
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="default: 0, the likeliest token",
    )
    add("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling; default: 1")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add(
        "--format",
        type=str.lower,
        choices=formats(),
        default="q4_0",
        metavar="FORMAT",
        help="quantize float weights to this format (default: q4_0); `fastq4 info` lists them",
    )
    add("--context", type=_count, metavar="N", help="default: the trained length, up to 4096")
    add("--tokenizer", metavar="SOURCE", help="a tokenizer.json, its folder or a Hugging Face name")


def run(arguments: argparse.Namespace) -> None:
    from ..llm._extras import require
    from ..llm._load import default_context, load_with_progress, open_checkpoint
    from ..llm._sampling import Sampler
    from ..llm._sources import locate

    # A bad option, a bad prompt or a missing package must fail before any download.
    sampling = {name: getattr(arguments, name) for name in ("temperature", "top_p", "seed")}
    Sampler(**sampling)
    require("tokenizers", "turning text into tokens")
    messages = _read_messages(arguments)

    path = locate(arguments.model)
    config = open_checkpoint(path)[1]
    context = arguments.context or default_context(config)
    with contextlib.closing(_load_tokenizer(arguments.tokenizer or path)) as tokenizer:
        is_raw = arguments.raw or tokenizer.template is None
        if is_raw and not arguments.raw:
            if arguments.system is not None:
                raise ValueError("--system needs a chat template, and this model has none")
            _note("This model has no chat template, so it continues the text.")
        # Preparing the weights can take minutes, so a bad template or prompt is refused first.
        prompt = _encode(tokenizer, messages, is_raw, context)
        model = load_with_progress(
            path, arguments.format, True, context, "fast", None, _show_progress
        )
        if max(prompt) >= model.vocab_size:
            raise ValueError(
                f"the tokenizer is not this model's: it gives the token {max(prompt)}, "
                f"but the model has only {model.vocab_size}"
            )
        model.end_tokens |= tokenizer.end_tokens  # these differ only with --tokenizer

        # The prompt runs separately from the reply, so that each has its own timing.
        start = time.perf_counter()
        if len(prompt) > 1:
            model.forward(prompt[:-1])
        prompt_seconds = time.perf_counter() - start
        room, times = model.context - len(prompt), list[float]()
        reply = model.generate(prompt[-1:], min(arguments.max_tokens or room, room), **sampling)
        _print_reply(tokenizer.stream(_timed(reply, times), after=prompt if is_raw else ()))

    if len(times) == room:
        _note(f"Stopped at the end of the context, {model.context} tokens; --context raises it.")
    prompt_rate = _rate(len(prompt) - 1, prompt_seconds)
    reply_rate = _rate(len(times) - 1, times[-1] - times[0]) if times else ""
    _note(f"prompt: {len(prompt)} tokens{prompt_rate}; reply: {len(times)} tokens{reply_rate}")


def _read_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    from ..llm._text.limits import TEXT_CHARACTERS
    from ..llm._text.tokenizer import check_prompt

    prompt = arguments.prompt
    if prompt == "-":
        if sys.stdin is None:
            raise ValueError("the prompt is to come from standard input, which is closed")
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
        prompt = sys.stdin.read(TEXT_CHARACTERS + 1)
    messages = []
    for role, text in (("system", arguments.system), ("user", prompt)):
        if text is not None:
            check_prompt(text)
            # Windows editors save text with a byte order mark and CRLF line ends.
            content = text.removeprefix("\ufeff").replace("\r\n", "\n")
            messages.append({"role": role, "content": content})
    return messages


def _load_tokenizer(source: Source) -> Tokenizer:
    from ..llm._sources import locate
    from ..llm._text.tokenizer import load_tokenizer

    try:
        return load_tokenizer(locate(source, weights=False))
    except (ValueError, FileNotFoundError) as error:
        hint = "give --tokenizer a tokenizer.json, its folder or the model's Hugging Face name"
        raise ValueError(f"{error}; {hint}") from None


def _encode(
    tokenizer: Tokenizer, messages: list[dict[str, str]], is_raw: bool, context: int
) -> list[int]:
    from ..llm._text.chat import TemplateError
    from ..llm._text.tokenizer import ContextError

    try:
        if is_raw:
            prompt = tokenizer.encode(messages[-1]["content"], context=context)
        else:
            prompt = tokenizer.encode_chat(messages, context=context)
    except TemplateError as error:
        raise ValueError(f"{error}; --raw goes without it") from None
    except ContextError as error:
        raise ValueError(f"{error}; raise it with --context") from None
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    """Yields `tokens`, and appends the time at which each arrives to `times`."""
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _print_reply(pieces: Iterable[str]) -> None:
    """A file or a pipe gets the exact text. A terminal gets control characters escaped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for piece in escape_stream(pieces) if sys.stdout.isatty() else pieces:
        print(piece, end="", flush=True)
    print(flush=True)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _show_progress(done: int, layers: int) -> None:
    if sys.stderr.isatty():  # the carriage return lets the next line overwrite this one
        line = f"Preparing weights: layer {done + 1} of {layers}"
        _note(line if done < layers else " " * len(line), end="\r")
    elif done == 0:
        _note(f"Preparing weights: {layers} layers")
