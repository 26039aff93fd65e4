"""FileFormatError, and safe ways to show text that came from a file."""

import reprlib
from pathlib import Path


class FileFormatError(ValueError):
    """A file is damaged, is not a model file, or holds something that fastq4 cannot use."""

    __module__ = "fastq4"


_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel, _SHORT.maxlist = 200, 2, 8


def quoted(value: object) -> str:
    """`repr`, which escapes control characters, with the middle of a long value left out."""
    return _SHORT.repr(value)


def printable(text: str) -> str:
    """Escapes whatever could move a terminal's cursor, or hide or reorder its text."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def file_error(path: Path, cause: str) -> FileFormatError:
    return FileFormatError(printable(f"{path}: {cause}"))
