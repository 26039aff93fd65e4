"""Keeps text from a model or a file from acting as commands to a terminal."""

import sys
from collections.abc import Iterable, Iterator

# The C0 and C1 control characters and DEL, except tab and line feed.
_ESCAPES = {
    code: repr(chr(code))[1:-1]
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\t\n"
}


def escape(text: str) -> str:
    r"""Writes control characters as Python does, such as `\x1b`. CRLF becomes a line feed."""
    return text.replace("\r\n", "\n").translate(_ESCAPES)


def note(text: str) -> None:
    """Prints a line to standard error. It is escaped, since it may quote a downloaded file."""
    print(escape(text), file=sys.stderr, flush=True)


def escape_stream(pieces: Iterable[str]) -> Iterator[str]:
    """`escape` for text that arrives in pieces, which may split a CRLF."""
    held = ""
    for piece in pieces:
        text = held + piece
        held = "\r" if text.endswith("\r") else ""
        yield escape(text.removesuffix(held))
    yield escape(held)
