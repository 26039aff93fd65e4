"""Tokenizes with a tokenizer.json, set up as transformers' AutoTokenizer sets it up."""

import itertools
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_SPACE = "\u2581"  # SentencePiece's symbol for a space
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")


class JsonTokenizer:
    def __init__(
        self,
        data: str,
        tokenizer_class: str,
        options: dict[str, Any],
        added: list[dict[str, Any]],
        special: list[str],
        qwen2_pattern: str,
    ) -> None:
        """`data` is tokenizer.json, with one character for each byte. `added` and `special` are
        the tokens that the files beside it name."""
        self._tokenizer = tokenizer = Tokenizer.from_str(data.encode("latin-1").decode("utf-8-sig"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if tokenizer.pre_tokenizer is None:
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
            self._rebuild(tokenizer_class, options, qwen2_pattern)

        for token in added:
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            if token["content"] in special:
                flags["special"] = True
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
        known = self.added_tokens()
        tokenizer.add_special_tokens([text for text in special if text not in known])
        self._added = tokenizer.get_added_tokens_decoder()

    def _rebuild(self, tokenizer_class: str, options: dict[str, Any], qwen2_pattern: str) -> None:
        """These classes take the file's vocabulary and merges, but not its rules for words."""
        tokenizer, prefix = self._tokenizer, options.get("add_prefix_space")
        is_byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        if tokenizer_class == "LlamaTokenizer" and not is_byte_level:
            scheme = "never" if prefix is False else "always" if options.get("legacy") else "first"
            tokenizer.normalizer = normalizers.Sequence([])
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
            strip = [] if prefix is False else [decoders.Strip(" ", left=1)]
            tokenizer.decoder = decoders.Sequence(steps + strip)
        elif tokenizer_class == "Qwen2Tokenizer":
            words = pre_tokenizers.Split(Regex(qwen2_pattern), "isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix), use_regex=False)
            tokenizer.normalizer = normalizers.NFC()
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        elif tokenizer_class == "GPT2Tokenizer":
            tokenizer.normalizer = normalizers.Sequence([])
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
        else:
            return
        tokenizer.model.ignore_merges = False

    def added_tokens(self) -> dict[str, bool]:
        """The text of each added token, and whether it is a control token."""
        tokens = self._tokenizer.get_added_tokens_decoder().values()
        return {token.content: token.special for token in tokens}

    def encode(self, parts: list[str], is_chat: bool, is_bare: bool) -> list[int]:
        """The ids of the joined parts. No added token spans two parts."""
        tokenizer = self._tokenizer
        adds_special = not (is_chat or is_bare)  # in a chat, only the template writes a start token
        if len(parts) == 1:
            return tokenizer.encode(parts[0], add_special_tokens=adds_special).ids

        # A character between the parts hides the markers while the library looks for added
        # tokens. It is removed before the next step, which splits the remaining text into words.
        used = set("".join(parts))
        cut = next(each for each in map(chr, itertools.count(0xF0000)) if each not in used)
        text, plain = cut.join(parts), tokenizer.pre_tokenizer
        remove = pre_tokenizers.PreTokenizer.custom(_Remove(cut))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([remove, plain])
        try:
            encoding = tokenizer.encode(text, add_special_tokens=adds_special)
        finally:
            tokenizer.pre_tokenizer = plain

        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._added and cut in text[start:end]:  # merges rebuilt the marker
                letters = self._added[token].content
                ids += [piece.id for each in letters for piece in tokenizer.model.tokenize(each)]
            else:
                ids.append(token)
        return ids

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`. Control tokens, and ids beyond the vocabulary, have none."""
        return self._tokenizer.decode(ids)


class _Remove:
    """A pre-tokenizer that only removes a character."""

    def __init__(self, character: str) -> None:
        self._character = character

    def pre_tokenize(self, text: Any) -> None:
        text.normalize(lambda fragment: fragment.replace(self._character, ""))
