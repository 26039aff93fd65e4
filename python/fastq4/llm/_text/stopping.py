"""Ends a stream of text at the first stop string."""

from collections.abc import Iterable, Iterator


def read_stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    if stop is None:
        return []
    strings = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) for each in strings):
        raise TypeError("stop must be a string or a list of strings")
    if "" in strings:
        raise ValueError("a stop string must not be empty")
    return strings


def until_stop(pieces: Iterable[str], stop: list[str]) -> Iterator[str]:
    """Yields the text before the first stop string, which may span several pieces."""
    held = ""  # the end of the text so far, if a stop string starts that way
    for piece in pieces:
        text = held + piece
        found = [start for each in stop if (start := text.find(each)) >= 0]
        if found:
            held = text[: min(found)]
            break
        end = min((_unfinished_match(text, each) for each in stop), default=len(text))
        held = text[end:]
        if end:
            yield text[:end]
    if held:
        yield held


def _unfinished_match(text: str, string: str) -> int:
    """The first index from which `text` is the start of `string`, or else the text's length."""
    starts = range(max(len(text) - len(string) + 1, 0), len(text) + 1)
    return next(start for start in starts if string.startswith(text[start:]))
