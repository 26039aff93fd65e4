"""Reads a JSON object from a file, within limits on its size and nesting."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from . import limits
from .errors import quoted
from .file import File, opening_files

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


def read_json(
    file: File, what: str, start: int = 0, end: int | None = None, *, unique_keys: bool = True
) -> dict[str, Any]:
    """Parses bytes `start` to `end` of the file. `what` names them in error messages."""
    end = file.size if end is None else end
    if end > file.size:
        raise file.truncated_error(what, end)
    if end - start > limits.JSON_BYTES:
        raise file.error(f"{what} has {end - start} bytes; the limit is {limits.JSON_BYTES}")
    raw = file.read(start, end).tobytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
        _check_structure(text)
        value = json.loads(text, object_pairs_hook=_unique_keys_dict if unique_keys else None)
    except (ValueError, RecursionError) as cause:
        raise file.error(f"{what} cannot be read as JSON: {cause}") from None
    if not isinstance(value, dict):
        raise file.error(f"{what} must be a JSON object, not {quoted(value)}")
    return value


def read_json_file(path: Path, what: str = "the file") -> dict[str, Any]:
    """Parses a whole file. As in transformers and mlx-lm, a repeated key has its last value."""
    with opening_files(mmap=False) as open_file:
        return read_json(open_file(path), what, unique_keys=False)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 64


def _check_structure(text: str) -> None:
    """Limits the number of values and their nesting, without parsing.

    The parser creates an object for every value, and recurses on the C stack.
    """
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), "S1")
    if marks.size > limits.JSON_PUNCTUATION:
        raise ValueError(
            f"it has {marks.size} quotes, brackets and commas; "
            f"the limit is {limits.JSON_PUNCTUATION}"
        )
    marks = marks[~np.logical_xor.accumulate(marks == b'"')]  # drop those inside strings
    opens, closes = (marks == b"[") | (marks == b"{"), (marks == b"]") | (marks == b"}")
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0)
    if depth > limits.JSON_NESTING:
        raise ValueError(f"it has {depth} levels of nesting; the limit is {limits.JSON_NESTING}")


def _unique_keys_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{quoted(key)} appears twice")
    return value
