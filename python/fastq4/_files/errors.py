"""`FileFormatError`, and helpers that make text from a file safe to print."""

import reprlib
from pathlib import Path


class FileFormatError(ValueError):
    """A file is damaged, is not a model file, or holds something that fastq4 cannot use."""

    __module__ = "fastq4"


_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel, _SHORT.maxlist = 200, 2, 8


def quoted(value: object) -> str:
    """Returns a shortened `repr`, in which control characters are escaped."""
    return _SHORT.repr(value)


def printable(text: str) -> str:
    """Escapes characters that could move a terminal's cursor, or hide or reorder its text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def file_error(path: Path, cause: str) -> FileFormatError:
    return FileFormatError(printable(f"{path}: {cause}"))
