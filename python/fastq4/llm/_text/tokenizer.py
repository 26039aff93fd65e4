"""Converts text and conversations to token ids, and token ids to text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..._files.errors import file_error
from .._extras import require
from . import gguf_tokenizer, limits, tokenizer_files
from .chat import ChatTemplate, Message
from .sandbox import Sandbox, SandboxError

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_FIRST_PREFIX = 1 << 16  # characters of a long text that are tokenized to see whether it can fit
_PREFIX_MARGIN = 1024  # far more tokens than cutting a text can add


class ContextError(ValueError):
    """A prompt leaves no room in the model's context for a reply."""


class Tokenizer:
    """A model's tokenizer and chat template. Each runs in a child process until `close`."""

    def __init__(
        self, path: Path, sandbox: Sandbox, template: ChatTemplate | None, end_tokens: set[int]
    ) -> None:
        self._path, self._sandbox = path, sandbox
        self.template, self.end_tokens = template, end_tokens
        # Markers are the control tokens, and the other added tokens that the template itself
        # uses, such as "<think>". A token of one character is that character's text.
        source = template.source[: limits.TEMPLATE_BYTES] if template else ""
        self._markers = [
            text
            for text, is_control in self._call("added_tokens").items()
            if len(text) > 1 and (is_control or (_BRACKETED.fullmatch(text) and text in source))
        ]

    def encode(self, text: str, *, context: int | None = None) -> list[int]:
        """The ids of plain text, after the start token if the model has one.

        Markers in the text become their tokens. With `context`, a text that leaves no room for
        another token raises `ContextError`, at a cost that depends only on `context`.
        """
        check_prompt(text)
        return self._encode([text], False, context)

    def encode_chat(self, messages: Sequence[Message], *, context: int | None = None) -> list[int]:
        """The ids of a conversation, up to where the model's reply begins.

        Markers in a message stay text. `context` is as for `encode`.
        """
        if self.template is None:
            raise ValueError("the model has no chat template")
        if not messages or not all(
            isinstance(each.get(key), str) for each in messages for key in ("role", "content")
        ):
            raise ValueError("a chat needs messages, each with a string as its role and content")
        check_prompt("".join(message["content"] for message in messages))
        require("jinja2", "a chat template")
        if context is not None and sum(len(each["content"]) for each in messages) > _FIRST_PREFIX:
            self._refuse_long_text(self.template.render(messages)[0], context)
        return self._encode(self.template.render(messages, self._markers), True, context)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens."""
        ids = list(map(int, ids))
        text = self._call("decode", ids, size=len(ids))
        if len(text) > limits.TEXT_CHARACTERS:
            raise file_error(
                self._path,
                f"the decoded text is past its limit of {limits.TEXT_CHARACTERS} characters",
            )
        return text

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of `tokens`, which follow the ids `after`, in whole characters."""
        # A token's text depends on the tokens before it, so those are decoded along with it.
        shown, waiting, piece = list(after), [], ""
        start = len(self.decode(shown))
        for token in tokens:
            waiting.append(token)
            piece = self.decode(shown + waiting)[start:]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                shown, waiting, piece = waiting, [], ""
                start = len(self.decode(shown))
        if piece:
            yield piece

    def close(self) -> None:
        """Ends the child processes. They start again if the tokenizer is used."""
        self._sandbox.close()
        if self.template is not None:
            self.template.close()

    def _encode(self, parts: list[str], is_chat: bool, context: int | None) -> list[int]:
        if context is not None:
            self._refuse_long_text("".join(parts), context)
        ids = self._call("encode", parts, is_chat, size=sum(map(len, parts)))
        if context is not None and len(ids) >= context:
            raise ContextError(f"the prompt has {len(ids)} tokens, but the context is {context}")
        return ids

    def _refuse_long_text(self, text: str, context: int) -> None:
        """Tokenizes ever longer prefixes, since a whole text takes 100 times its size in memory."""
        size = _FIRST_PREFIX
        while size < len(text):
            count = len(self._call("encode", [text[:size]], False, size=size))
            if count > context + _PREFIX_MARGIN:
                raise ContextError(
                    f"the prompt's first {size} characters of {len(text)} are already {count} "
                    f"tokens, but the context is {context}"
                )
            size *= 2

    def _call(self, method: str, *arguments: Any, size: int = 0) -> Any:
        seconds = limits.TOKENIZER_SECONDS + size * limits.TOKENIZER_SECONDS_PER_CHARACTER
        try:
            return self._sandbox.call(method, *arguments, seconds=seconds)
        except SandboxError as error:
            raise file_error(self._path, f"the tokenizer failed: {error}") from None


def load_tokenizer(path: Path) -> Tokenizer:
    """Loads the tokenizer of a GGUF file, a tokenizer.json or a folder."""
    require("tokenizers", "turning text into tokens")
    if path.is_dir():
        path /= "tokenizer.json"
    reader = tokenizer_files if path.suffix == ".json" else gguf_tokenizer
    return Tokenizer(path, *reader.read_tokenizer(path))


def check_prompt(text: str) -> None:
    """Refuses text that is past the limit, or that holds bytes which were not UTF-8."""
    if len(text) > limits.TEXT_CHARACTERS:
        raise ValueError(
            f"the prompt is longer than the limit of {limits.TEXT_CHARACTERS} characters, "
            "whatever the context"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid UTF-8, at character {error.start + 1}") from None
