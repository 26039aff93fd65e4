"""Tokenizes with the vocabulary of a GGUF file, as llama.cpp does."""

import heapq
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # tokenizer.ggml.token_type
_SPACE = "\u2581"  # SentencePiece's symbol for a space
_SURROGATE = re.compile("[\ud800-\udfff]")  # stands for a byte of a token that is not UTF-8
_CUT = "\ud800"  # no prompt and no token can hold this

# Byte-level BPE writes a visible byte as itself, and the others as U+0100 and onward.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class _GgufTokenizer(ABC):
    """Splits text at the special tokens, and leaves the text between them to a subclass."""

    def __init__(
        self,
        texts: list[str],
        types: list[int],
        strip_after: list[int],
        start: list[int],
        end: list[int],
    ) -> None:
        """`start` and `end` go around every text. White space after a `strip_after` is dropped."""
        self._texts, self._types, self._strip_after = texts, types, set(strip_after)
        self._start, self._end = start, end
        special = [
            token
            for token, kind in enumerate(types)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and texts[token]
        ]
        self._special = sorted(special, key=lambda token: -len(_to_bytes(texts[token])))
        # Merging must not rebuild a special token from a marker that is meant as text.
        self._ids = {text: token for token, text in enumerate(texts) if not _SURROGATE.search(text)}
        for text in (texts[token] for token in special):
            if len(text) > 1 and text.isascii():
                self._ids.pop(text, None)

    def added_tokens(self) -> dict[str, bool]:
        """The text of each special token, and whether it is a control token."""
        return {self._texts[token]: self._types[token] != USER_DEFINED for token in self._special}

    def encode(self, parts: list[str], is_chat: bool, is_bare: bool) -> list[int]:
        """The ids of the joined parts. No special token spans two parts."""
        text = _CUT.join(parts)
        if is_chat:  # a template may have written the start or end token already
            text = text.removeprefix("".join(self._texts[token] for token in self._start))
            text = text.removesuffix("".join(self._texts[token] for token in self._end))
        items: list[str | int] = [text]
        for token in self._special:  # the longest is matched first, wherever it stands
            if self._texts[token] in text:
                items = [piece for item in items for piece in self._split(item, token)]
        ids = []
        for item in items:
            if isinstance(item, int):
                ids.append(item)
            elif fragment := item.replace(_CUT, ""):
                ids += self._encode_fragment(fragment)
        return ids if is_bare else self._start + ids + self._end

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`. Control tokens, and ids beyond the vocabulary, have none."""
        data = bytearray()
        for token in ids:
            kind = self._types[token] if token < len(self._types) else UNUSED
            if kind == NORMAL:
                data += self._piece(self._texts[token])
            elif kind == USER_DEFINED:
                data += _to_bytes(self._texts[token])
            elif kind == BYTE:
                data += bytes.fromhex(self._texts[token][3:5])  # "<0x0A>"
        return data.decode(errors="replace")

    @abstractmethod
    def _encode_fragment(self, text: str) -> Iterator[int]:
        """The ids of text that holds no special token."""

    @abstractmethod
    def _piece(self, text: str) -> bytes:
        """The bytes that a normal token stands for."""

    def _split(self, item: str | int, token: int) -> Iterator[str | int]:
        if isinstance(item, int):
            yield item
            return
        first, *rest = item.split(self._texts[token])
        yield first
        for fragment in rest:
            yield token
            yield fragment.lstrip(" \t\n\v\f\r") if token in self._strip_after else fragment


class SentencePiece(_GgufTokenizer):
    def __init__(self, scores: list[float], add_space_prefix: bool, **vocabulary: Any) -> None:
        super().__init__(**vocabulary)
        self._scores, self._prefix = scores, " " if add_space_prefix else ""
        # No merge can cross a space that follows a character which precedes a space in no token.
        # Merging the words between those spaces separately keeps the heap small.
        joining = set(re.findall(f"(?s).(?={_SPACE})", "\0".join(self._ids)))
        self._word_start = re.compile(f"(?<![{re.escape(''.join(joining))}\0])(?={_SPACE})")

    def decode(self, ids: list[int]) -> str:
        return super().decode(ids).removeprefix(self._prefix)

    def _piece(self, text: str) -> bytes:
        return _to_bytes(text.replace(_SPACE, " "))

    def _encode_fragment(self, text: str) -> Iterator[int]:
        words = self._word_start.split((self._prefix + text).replace(" ", _SPACE))
        for symbol in (symbol for word in words for symbol in self._merge(list(word))):
            if symbol in self._ids:
                yield self._ids[symbol]
                continue
            for byte in symbol.encode():
                token = self._ids.get(f"<0x{byte:02X}>", self._ids.get(chr(byte)))
                if token is None:
                    raise ValueError(f"it has no token for {symbol!r}")
                yield token

    def _merge(self, symbols: list[str]) -> Iterator[str]:
        """Repeatedly joins the two neighbours that make the best-scoring token, leftmost first.

        The tokenizers library cannot do this: it breaks ties by a fixed order of merges.
        """
        # A symbol stays at the index of its first character, so its right neighbour is at
        # index + length. A symbol that has been joined to its left neighbour becomes "".
        previous = list(range(-1, len(symbols)))
        queue: list[tuple[float, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (right := left + len(symbols[left])) < len(symbols):
                joined = symbols[left] + symbols[right]
                if (token := self._ids.get(joined)) is not None:
                    heapq.heappush(queue, (-self._scores[token], left, len(joined)))

        for left in range(len(symbols)):
            offer(left)
        while queue:
            _, left, length = heapq.heappop(queue)
            right = left + len(symbols[left])
            if left < right < len(symbols) and right + len(symbols[right]) == left + length:
                symbols[left] += symbols[right]
                symbols[right] = ""
                previous[left + length] = left
                offer(previous[left])
                offer(left)
        return filter(None, symbols)


class ByteLevelBpe(_GgufTokenizer):
    def __init__(
        self, merges: list[str], patterns: list[str], ignore_merges: bool, **vocabulary: Any
    ) -> None:
        super().__init__(**vocabulary)
        valid = (merge for merge in dict.fromkeys(merges) if not _SURROGATE.search(merge))
        pairs = [merge.partition(" ")[::2] for merge in valid]
        # llama.cpp merges symbols that are not tokens, and then spells them in ASCII tokens.
        # The library needs an id for every symbol, so those get ids beyond the vocabulary.
        symbols = {symbol for pair in pairs for symbol in (*pair, "".join(pair))}
        missing = sorted((symbols | _BYTE_OF_SYMBOL.keys()) - self._ids.keys())
        extra = {symbol: len(self._texts) + index for index, symbol in enumerate(missing)}
        self._spellings = {
            token: [self._ids[each] for each in symbol if each.isascii() and each in self._ids]
            for symbol, token in extra.items()
        }
        model = tokenizers.models.BPE(self._ids | extra, pairs, ignore_merges=ignore_merges)
        steps = tokenizers.pre_tokenizers
        splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        self._tokenizer = tokenizers.Tokenizer(model)
        self._tokenizer.pre_tokenizer = steps.Sequence(
            [*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
        )

    def _piece(self, text: str) -> bytes:
        if all(symbol in _BYTE_OF_SYMBOL for symbol in text):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in text)
        return _to_bytes(text)

    def _encode_fragment(self, text: str) -> Iterator[int]:
        for token in self._tokenizer.encode(text).ids:
            yield from self._spellings.get(token, [token])


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
