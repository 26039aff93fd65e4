"""`fastq4 generate`: streams a model's reply to a prompt."""

import argparse
import io
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import formats

if TYPE_CHECKING:
    from ..llm._tokenizer import Tokenizer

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
    from ..llm._load import load_with_progress
    from ..llm._sampling import Sampler
    from ..llm._sources import locate, require
    from ..llm._tokenizer import load_tokenizer

    sampling = {name: getattr(arguments, name) for name in ("temperature", "top_p", "seed")}
    Sampler(**sampling)  # a bad option or a missing package must fail before any download
    require("tokenizers", "turning text into tokens")
    path = locate(arguments.model)
    model = load_with_progress(
        path, arguments.format, True, arguments.context, "fast", None, _show_progress
    )
    tokenizer = load_tokenizer(arguments.tokenizer or path)
    model.end_tokens |= tokenizer.end_tokens
    is_raw = arguments.raw or tokenizer.template is None
    prompt = _encode(tokenizer, arguments, is_raw)
    if max(prompt) >= model.vocab_size:
        raise ValueError(
            f"the tokenizer is not this model's: it gives the token {max(prompt)}, "
            f"but the model has only {model.vocab_size}"
        )
    room = model.context - len(prompt)
    if room < 1:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens, but the context is {model.context}; "
            "raise it with --context"
        )

    start = time.perf_counter()
    if len(prompt) > 1:  # the prompt runs separately, so that it has its own timing
        model.forward(prompt[:-1])
    prompt_seconds, times = time.perf_counter() - start, []

    def reply() -> Iterator[int]:
        for token in model.generate(
            prompt[-1:], min(arguments.max_tokens or room, room), **sampling
        ):
            times.append(time.perf_counter())
            yield token

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for piece in tokenizer.stream(reply(), after=prompt if is_raw else ()):
        print(piece, end="", flush=True)
    print(flush=True)

    if len(times) == room:
        _note(f"Stopped at the end of the context, {model.context} tokens; --context raises it.")
    prompt_rate = _rate(len(prompt) - 1, prompt_seconds)
    reply_rate = _rate(len(times) - 1, times[-1] - times[0]) if times else ""
    _note(f"prompt: {len(prompt)} tokens{prompt_rate}; reply: {len(times)} tokens{reply_rate}")


def _encode(tokenizer: "Tokenizer", arguments: argparse.Namespace, is_raw: bool) -> list[int]:
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    try:
        f"{text}{arguments.system}".encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if is_raw and not arguments.raw:
        if arguments.system is not None:
            raise ValueError("--system needs a chat template, and this model has none")
        _note("This model has no chat template, so it continues the text.")

    messages = [{"role": "user", "content": text}]
    if arguments.system is not None:
        messages.insert(0, {"role": "system", "content": arguments.system})
    prompt = tokenizer.encode(text) if is_raw else tokenizer.encode_chat(messages)
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt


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
