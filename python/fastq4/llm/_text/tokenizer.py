"""Converts text and conversations to token ids, and token ids to text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from ..._core.checks import integer
from ..._files.errors import file_error
from .._extras import require, require_tokenizers
from . import gguf_tokenizer, limits, tokenizer_files
from .chat import TemplateError
from .conversation import Message, Tool, check_prompt, read_conversation
from .sandbox import SandboxError
from .stopping import read_stop_strings, until_stop

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_WAITING = 32  # tokens that a stream holds back, since each new one decodes them all again
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_FIRST_PREFIX = 1 << 16  # characters of a long text that are tokenized to see whether it can fit
_PREFIX_MARGIN = 1024  # far more tokens than cutting a text can add


class ContextError(ValueError):
    """A prompt leaves no room in the model's context for a reply."""

    __module__ = "fastq4.llm"


class Tokenizer:
    """A model's tokenizer and chat template. Each runs in a child process until `close`.

    `model.tokenizer` and `load_tokenizer` make one. `end_tokens` are the ids that end a reply.
    """

    __module__ = "fastq4.llm"

    def __init__(self, path: Path) -> None:
        """Reads a GGUF file, a tokenizer.json or a folder. No process starts before it is used."""
        self._path = tokenizer_files.find_vocabulary(Path(path))
        reader = tokenizer_files if self._path.suffix in (".json", ".model") else gguf_tokenizer
        self._sandbox, self._template, self.end_tokens = reader.read_tokenizer(self._path)

    @property
    def has_template(self) -> bool:
        """Whether there is a chat template. A base model has none."""
        return self._template is not None

    @property
    def max_characters(self) -> int:
        """The length of the longest text that it accepts."""
        return limits.TEXT_CHARACTERS

    def encode(
        self, text: str, *, add_special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """The ids of plain text. Markers in it, such as "<|im_end|>", become their tokens.

        `add_special_tokens` puts the start token first, if the model has one. With `context`, a
        text that leaves no room for another token raises `ContextError`, however long it is.
        """
        if not isinstance(text, str):
            raise TypeError(f"encode: text must be a string, not {type(text).__name__}")
        check_prompt(text)
        return self._encode([text], context, is_bare=not add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        context: int | None = None,
    ) -> list[int]:
        """The ids of a conversation, up to where the model's reply begins.

        Each message is a dict with a "role" and a "content". `tools` are the JSON schemas of
        functions that the model may call. `chat_template_kwargs` are more variables for the
        template, such as `{"enable_thinking": False}`. Markers in any of these stay text.
        `context` is as for `encode`.
        """
        messages, variables, characters = read_conversation(messages, tools, chat_template_kwargs)
        if self._template is None:
            raise TemplateError("the model has no chat template")
        require("jinja2", "a chat template")
        template = self._template.for_tools() if tools else self._template
        if context is not None and characters > _FIRST_PREFIX:
            self._refuse_long_text(template.render(messages, (), variables)[0], context)
        parts = template.render(messages, self._markers, variables)
        return self._encode(parts, context, is_chat=True)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens."""
        ids = [integer("decode", "each token id", token, 0, 2**32 - 1) for token in ids]
        text = self._call("decode", ids, size=len(ids))
        if len(text) > limits.TEXT_CHARACTERS:
            raise file_error(
                self._path,
                f"the decoded text is past its limit of {limits.TEXT_CHARACTERS} characters",
            )
        return text

    def stream(
        self, ids: Iterable[int], *, after: Sequence[int] = (), stop: Iterable[str] | None = None
    ) -> Iterator[str]:
        """Yields the text of `ids` as they arrive, in whole characters.

        `after` are the ids that they continue. The text ends before the first string in `stop`.
        """
        return until_stop(self._whole_characters(ids, list(after)), read_stop_strings(stop))

    def close(self) -> None:
        """Ends the child processes. They start again if the tokenizer is used."""
        self._sandbox.close()
        if self._template is not None:
            self._template.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tokenizer cannot be pickled; load it in each process")

    def __repr__(self) -> str:
        return f"Tokenizer({str(self._path)!r})"

    @cached_property
    def _markers(self) -> list[str]:
        """The control tokens, and the other added tokens that the template uses, such as "<think>".

        A token of one character is that character's text.
        """
        templates = {self._template, self._template.for_tools()} if self._template else set()
        source = "\n".join(each.source[: limits.TEMPLATE_BYTES] for each in templates)
        return [
            text
            for text, is_control in self._call("added_tokens").items()
            if len(text) > 1 and (is_control or (_BRACKETED.fullmatch(text) and text in source))
        ]

    def _whole_characters(self, ids: Iterable[int], shown: list[int]) -> Iterator[str]:
        # A token's text depends on the tokens before it, so those are decoded along with it.
        waiting, ready, start = [], "", len(self.decode(shown))
        for token in ids:
            waiting.append(token)
            piece = self.decode(shown + waiting)[start:]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                shown, waiting, ready = waiting, [], ""
                start = len(self.decode(shown))
            elif len(waiting) < _MOST_WAITING:
                # Some decoders garble a whole run of byte tokens while its end is unfinished.
                ready = piece.rstrip(_INCOMPLETE) or ready
            elif len(piece) > 1:  # every token ends inside a character, or the bytes are not UTF-8
                yield piece[:-1]
                shown, waiting, ready = waiting, [], ""
                start = len(self.decode(shown)) - 1
            else:  # control tokens have no text
                del waiting[0]
        if ready:  # the last character was cut short, and is left out
            yield ready

    def _encode(
        self, parts: list[str], context: int | None, is_chat: bool = False, is_bare: bool = False
    ) -> list[int]:
        if context is not None:
            self._refuse_long_text("".join(parts), integer("encode", "context", context, 1))
        ids = self._call("encode", parts, is_chat, is_bare, size=sum(map(len, parts)))
        if context is not None and len(ids) >= context:
            raise ContextError(
                f"the prompt has {len(ids)} tokens, too many for a context of {context}"
            )
        return ids

    def _refuse_long_text(self, text: str, context: int) -> None:
        """Tokenizes ever longer prefixes, since a whole text takes 100 times its size in memory."""
        size = _FIRST_PREFIX
        while size < len(text):
            count = len(self._call("encode", [text[:size]], False, False, size=size))
            if count > context + _PREFIX_MARGIN:
                raise ContextError(
                    f"the prompt's first {size} characters of {len(text)} are already {count} "
                    f"tokens, too many for a context of {context}"
                )
            size *= 2

    def _call(self, method: str, *arguments: Any, size: int = 0) -> Any:
        require_tokenizers()
        seconds = limits.TOKENIZER_SECONDS + size * limits.TOKENIZER_SECONDS_PER_CHARACTER
        try:
            return self._sandbox.call(method, *arguments, seconds=seconds)
        except SandboxError as error:
            raise file_error(self._path, f"the tokenizer failed: {error}") from None
