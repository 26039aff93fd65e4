"""`fastq4 chat`: a conversation with a model in the terminal."""

from __future__ import annotations

import argparse
import bisect
import contextlib
import functools
import importlib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from . import _models
from ._terminal import note

if TYPE_CHECKING:
    from .. import llm

HELP = "talk with a language model"

Messages = list[dict[str, str]]

_QUOTES = '"""'
_END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_INSTRUCTIONS = (
    f"Ctrl-C stops a reply. Put {_QUOTES} around a message of several lines.\n"
    f"/clear starts a new conversation. /exit or {_END_OF_INPUT} quits."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _models.add_options(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")


def run(arguments: argparse.Namespace) -> int:
    sampling = _models.read_sampling(arguments)
    if sys.stdin is None:
        raise ValueError("the messages are to come from standard input, which is closed")
    with contextlib.closing(_models.load_tokenizer(arguments)) as tokenizer:
        if not tokenizer.has_template:
            raise ValueError(
                "this model has no chat template; `fastq4 generate` can continue a text with it"
            )
        system = _models.first_messages(arguments)
        variables = arguments.chat_template_kwargs
        encode = functools.partial(tokenizer.encode_chat, chat_template_kwargs=variables)
        # Preparing the weights can take minutes, so a bad template is refused first.
        encode([*system, {"role": "user", "content": "Hello"}])
        model = _models.load_model(arguments, tokenizer)
        chat = functools.partial(
            model.chat,
            max_tokens=arguments.max_tokens,
            stop=arguments.stop,
            chat_template_kwargs=variables,
            **sampling,
        )
        return _converse(_Conversation(model, encode, chat, system))


class _Conversation:
    """`encode` and `chat` are `encode_chat` and `model.chat`, with the command's options."""

    def __init__(
        self,
        model: llm.Model,
        encode: Callable[..., list[int]],
        chat: Callable[[Messages], Iterable[str]],
        system: Messages,
    ) -> None:
        self.model, self._encode, self._chat, self._system = model, encode, chat, system
        self.history: Messages = []  # the user's messages and the replies, in turn

    def answer(self, text: str) -> None:
        """Prints the reply. If it is cut short, the history keeps the part that was shown."""
        messages = self._recent([*self.history, {"role": "user", "content": text}])
        pieces: list[str] = []
        try:
            _models.print_reply(_recorded(self._chat(self._system + messages), pieces))
        except BaseException:
            print(flush=True)
            if pieces:
                self._remember(messages, pieces)
            raise
        self._remember(messages, pieces)
        _models.note_full_context(self.model)

    def _remember(self, messages: Messages, pieces: list[str]) -> None:
        self.history = [*messages, {"role": "assistant", "content": "".join(pieces)}]

    def _recent(self, messages: Messages) -> Messages:
        """Drops the oldest turns if the messages leave too little room for a reply."""
        context = self.model.context
        if len(messages) == 1 or self._fits(messages, context - context // 4):
            return messages
        self._encode(self._system + messages[-1:], context=context)
        # What is kept must be computed again, so this frees enough room for several turns.
        turns = range(2, len(messages) - 1, 2)
        turn = bisect.bisect_left(turns, True, key=lambda i: self._fits(messages[i:], context // 2))
        first = 2 + 2 * turn
        note(f"The context is nearly full, so the model forgets the {first} oldest messages.")
        return messages[first:]

    def _fits(self, messages: Messages, context: int) -> bool:
        from .. import llm

        try:
            self._encode(self._system + messages, context=context)
        except llm.ContextError:
            return False
        return True


def _converse(conversation: _Conversation) -> int:
    """Answers each message. Returns the exit status, which tells a script if any message failed."""
    from .. import llm

    if _is_terminal():
        with contextlib.suppress(ImportError):  # gives `input` line editing and the arrow keys
            importlib.import_module("readline")
        note(_INSTRUCTIONS)
    has_failed = is_leaving = False
    while True:
        try:
            text = _read_message(conversation.model.tokenizer)
        except KeyboardInterrupt:  # it may have been meant for a reply that had just ended
            if is_leaving:
                raise
            is_leaving = True
            note("\nPress Ctrl-C again to quit.")
            continue
        is_leaving = False
        if text is None or text.strip() == "/exit":
            return int(has_failed and not _is_terminal())
        try:
            if text.strip() == "/clear":
                conversation.history = []
            elif text.strip() == "/help":
                note(_INSTRUCTIONS)
            elif text.strip():
                conversation.answer(text)
        except KeyboardInterrupt:
            if _reads_a_file():  # then there is no prompt at which to quit
                raise
        except ValueError as error:
            has_failed = True
            hint = "; raise it with --context" if isinstance(error, llm.ContextError) else ""
            note(f"{error}{hint}")


def _read_message(tokenizer: llm.Tokenizer) -> str | None:
    """One line, or several between triple quotes. None at the end of the input."""
    line = _read_line("\n> ", tokenizer)
    if line is None or not line.startswith(_QUOTES):
        return line
    lines, length = [line.removeprefix(_QUOTES)], len(line)
    while not lines[-1].rstrip().endswith(_QUOTES):
        if (line := _read_line(". ", tokenizer)) is None:
            break
        lines.append(line)
        length += len(line) + 1
        _models.check_length(length, tokenizer)
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")


def _read_line(prompt: str, tokenizer: llm.Tokenizer) -> str | None:
    if _is_terminal():
        try:
            return input(prompt)
        except EOFError:
            print()
            return None
    line = sys.stdin.readline(tokenizer.max_characters + 1)
    _models.check_length(len(line), tokenizer)
    return _models.clean_text(line).removesuffix("\n") if line else None


def _is_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _reads_a_file() -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    return False


def _recorded(pieces: Iterable[str], record: list[str]) -> Iterator[str]:
    for piece in pieces:
        record.append(piece)
        yield piece
