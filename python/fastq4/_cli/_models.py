"""What `generate` and `chat` share: their options, loading the model, and printing a reply."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import formats
from ._terminal import escape_stream, note

if TYPE_CHECKING:
    from .. import llm

DEFAULT_CONTEXT = 4096  # the most that `llm.load` chooses by itself

_SAMPLING = {  # each option's type, placeholder and help
    "temperature": (float, "T", "default: 0, which always takes the likeliest token"),
    "top_k": (int, "K", "keep the K likeliest tokens; default: 0, which keeps all"),
    "top_p": (float, "P", "keep the likeliest tokens that add up to P; default: 1"),
    "min_p": (float, "P", "keep the tokens at least P times as likely as the best; default: 0"),
    "repetition_penalty": (float, "R", "above 1, makes earlier tokens less likely; default: 1"),
    "seed": (int, "N", "makes sampling repeatable"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, a model folder or a Hugging Face name")
    add("--max-tokens", "-n", type=_count, metavar="N", help="default: until the context is full")
    add(
        "--stop",
        type=_stop_string,
        action="append",
        metavar="TEXT",
        help="end the reply before this text; may be repeated",
    )
    add(
        "--format",
        type=str.lower,
        choices=formats(),
        default="q4_0",
        metavar="FORMAT",
        help="quantize float weights to this format (default: q4_0); `fastq4 info` lists them",
    )
    context_help = f"default: the trained length, up to {DEFAULT_CONTEXT}"
    add("--context", type=_count, metavar="N", help=context_help)
    add_precision_options(parser, "fastest")
    add("--tokenizer", metavar="SOURCE", help="a tokenizer.json, its folder or a Hugging Face name")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )
    group = parser.add_argument_group("sampling")
    for name, (kind, metavar, help) in _SAMPLING.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=help)


def add_precision_options(parser: argparse.ArgumentParser, precision: str) -> None:
    add = parser.add_argument
    add(
        "--cache-dtype",
        type=str.lower,
        choices=["float16", "float32", "q8_0"],
        help="the type of the KV cache (default: float16); q8_0 nearly halves its memory",
    )
    add(
        "--precision",
        choices=["fastest", "fast", "float32"],
        default=precision,
        help=f"how finely activations are rounded (default: {precision})",
    )


def read_sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """The sampling options, checked at once so that a bad one fails before any download."""
    from .. import llm

    given = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    llm.Sampler(**given)
    if given.keys() & {"top_k", "top_p", "min_p", "seed"} and "temperature" not in given:
        note("Without --temperature, each token is the likeliest one.")
    return given


def load_tokenizer(arguments: argparse.Namespace) -> llm.Tokenizer:
    from .. import llm

    try:
        return llm.load_tokenizer(arguments.tokenizer or arguments.model)
    except (ValueError, FileNotFoundError) as error:
        if not arguments.tokenizer:
            llm.load(arguments.model, pack=False)  # if the model is at fault, this says how
        hint = "give --tokenizer a tokenizer.json, its folder or the model's Hugging Face name"
        raise ValueError(f"{error}; {hint}") from None


def load_model(arguments: argparse.Namespace, tokenizer: llm.Tokenizer) -> llm.Model:
    from .. import llm

    return llm.load(
        arguments.model,
        format=arguments.format,
        context=arguments.context,
        cache_dtype=arguments.cache_dtype,
        precision=arguments.precision,
        tokenizer=tokenizer,
        progress=_show_progress,
    )


def clean_text(text: str) -> str:
    """Removes the byte order mark and the CRLF line ends with which Windows editors save text."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def check_length(characters: int, tokenizer: llm.Tokenizer) -> None:
    """Refuses input that was read only in part, because it is too long."""
    if characters > tokenizer.max_characters:
        raise ValueError(
            f"the input is longer than the limit of {tokenizer.max_characters} characters, "
            "whatever the context"
        )


def first_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    if arguments.system is None:
        return []
    return [{"role": "system", "content": clean_text(arguments.system)}]


def print_reply(pieces: Iterable[str]) -> None:
    """A file or a pipe gets the exact text. A terminal gets control characters escaped."""
    for piece in escape_stream(pieces) if sys.stdout.isatty() else pieces:
        print(piece, end="", flush=True)
    print(flush=True)


def note_full_context(model: llm.Model) -> None:
    if model.position == model.context:
        note(f"Stopped at the end of the context, {model.context} tokens; --context raises it.")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _show_progress(done: int, layers: int) -> None:
    if sys.stderr.isatty():  # the carriage return lets the next line overwrite this one
        line = f"Preparing weights: layer {done + 1} of {layers}"
        print(line if done < layers else " " * len(line), end="\r", file=sys.stderr, flush=True)
    elif done == 0:
        note(f"Preparing weights: {layers} layers")
