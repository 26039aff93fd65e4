"""Cuts a text into passages of tokens, for calibrating and for comparing models."""

import codecs
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .tokenizer import Tokenizer

_MOST_BYTES_PER_TOKEN = 32  # so much of a long file is read for each token that is needed
_BY_MARK = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}  # from Windows


def read_passages(
    text: Path | str, tokenizer: Tokenizer, count: int, length: int, vocab: int
) -> NDArray[np.int64]:
    """Up to `count` passages of `length` tokens, spread evenly over a text file or a string.

    Each begins with the start token, if the model has one. A shorter text gives one short passage.
    """
    most = min(count * length * _MOST_BYTES_PER_TOKEN, tokenizer.max_characters)
    content = _read_parts(text, count, most) if isinstance(text, Path) else text
    start, tokens = tokenizer.encode("")[:1], tokenizer.encode(content, add_special_tokens=False)
    if (last := max([*start, *tokens], default=0)) >= vocab:
        raise ValueError(
            f"the tokenizer is not this model's: it gives the token {last}, "
            f"but the model has only {vocab}"
        )
    count = min(count, max(len(tokens) // length, 1))
    firsts = (index * (len(tokens) // count) for index in range(count))
    return np.array([(start + tokens[i : i + length])[:length] for i in firsts], np.int64)


def _read_parts(path: Path, parts: int, most: int) -> str:
    """The whole file, or `most` bytes of it from `parts` places."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        pieces = [stream.read(most if size <= most else most // parts)]
        encoding = _BY_MARK.get(pieces[0][:2], "utf-8")
        unit = 1 if encoding == "utf-8" else 2
        for index in range(1, parts if size > most else 1):
            stream.seek(index * size // parts // unit * unit)
            pieces.append(stream.read(most // parts))
    whole_units = (piece[: len(piece) // unit * unit] for piece in pieces)
    text = b"".join(whole_units).decode(encoding, errors="replace").removeprefix("\ufeff")
    # A few are expected, from characters that were cut in two.
    if "\0" in text or text.count("\N{REPLACEMENT CHARACTER}") > 6 * parts + len(text) // 100:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text")
    return text.replace("\N{REPLACEMENT CHARACTER}", "").replace("\r\n", "\n")
