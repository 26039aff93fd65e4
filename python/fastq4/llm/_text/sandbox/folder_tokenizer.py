"""Tokenizes with a folder's files, set up as transformers' AutoTokenizer sets them up."""

import itertools
import json
import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_SPACE = "\u2581"  # SentencePiece's symbol for a space
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_BYTE_LEVEL_CLASSES = ("Qwen2Tokenizer", "GPT2Tokenizer")
_SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "GemmaTokenizer")


class FolderTokenizer:
    def __init__(
        self,
        layout: str,
        files: list[str],
        tokenizer_class: str,
        options: dict[str, Any],
        added: dict[str, dict[str, Any]],
        special: list[str],
        shown: list[str],
        around: list[list[str]],
        qwen2_pattern: str,
    ) -> None:
        """`layout` is the name of the first of the `files`, which have a character for each byte.

        `added`, by id, and `special` are the tokens that the other files of the folder name.
        `shown` are special tokens that `decode` keeps. `around` are those before and after a text.
        """
        data = [file.encode("latin-1") for file in files]
        if layout == "tokenizer.model":
            tokenizer = _from_sentencepiece(data[0], tokenizer_class, options, added)
        elif layout == "vocab.json":
            tokenizer = _from_vocab_and_merges(data[0], data[1], tokenizer_class)
        else:
            tokenizer = Tokenizer.from_str(data[0].decode("utf-8-sig"))
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if tokenizer.pre_tokenizer is None:
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
            self._rebuild(tokenizer_class, options, qwen2_pattern)

        for token in added.values():
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            if token["content"] in special:
                flags["special"] = True
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
        known = self.added_tokens()
        tokenizer.add_special_tokens([text for text in special if text not in known])
        self._added = tokenizer.get_added_tokens_decoder()
        self._hidden = {i for i, t in self._added.items() if t.special and t.content not in shown}
        ids = {token.content: i for i, token in self._added.items()}
        self._start, self._end = ([ids[text] for text in texts] for texts in around)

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
        """The ids of the joined parts. No added token spans two parts. Only a chat has several."""
        tokenizer = self._tokenizer
        adds_special = not (is_chat or is_bare)  # in a chat, only the template writes a start token
        if len(parts) == 1:
            ids = tokenizer.encode(parts[0], add_special_tokens=adds_special).ids
            return self._start + ids + self._end if adds_special else ids

        # A character between the parts hides the markers while the library looks for added
        # tokens. It is removed before the next step, which splits the remaining text into words.
        used = set("".join(parts))
        cut = next(each for each in map(chr, itertools.count(0xF0000)) if each not in used)
        text, plain = cut.join(parts), tokenizer.pre_tokenizer
        remove = pre_tokenizers.PreTokenizer.custom(_Remove(cut))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([remove, plain])
        try:
            encoding = tokenizer.encode(text, add_special_tokens=False)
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
        visible = [token for token in ids if token not in self._hidden]
        return self._tokenizer.decode(visible, skip_special_tokens=False)


def _from_vocab_and_merges(vocab: bytes, merges: bytes, tokenizer_class: str) -> Tokenizer:
    if tokenizer_class not in _BYTE_LEVEL_CLASSES:  # the class has the rules for splitting words
        classes = " or ".join(_BYTE_LEVEL_CLASSES)
        raise ValueError(f"without a tokenizer.json, the tokenizer_class must be {classes}")
    lines = re.findall(r"[^\r\n]+", merges.decode("utf-8-sig"))
    pairs = [line.partition(" ")[::2] for line in lines if not line.startswith("#version")]
    tokenizer = Tokenizer(models.BPE(json.loads(vocab), pairs))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_sentencepiece(
    data: bytes, tokenizer_class: str, options: dict[str, Any], added: dict[str, dict[str, Any]]
) -> Tokenizer:
    """The Llama and Gemma classes read only the pieces. The generic class follows the file."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model, is_generic = ModelProto.FromString(data), tokenizer_class not in _SENTENCEPIECE_CLASSES
    spec, trainer, kinds = model.normalizer_spec, model.trainer_spec, ModelProto.SentencePiece
    if trainer.model_type != trainer.BPE or (is_generic and spec.precompiled_charsmap):
        raise ValueError("fastq4 reads only SentencePiece's BPE models, with no character map")
    names = {int(key): token["content"] for key, token in added.items() if is_generic}
    pieces = {names.get(i, piece.piece): (i, piece) for i, piece in enumerate(model.pieces)}
    ranks = {
        text: (-piece.score if is_generic else 0, token)
        for text, (token, piece) in pieces.items()
        if piece.type == kinds.NORMAL or not is_generic
    }
    splits = (
        (t[:n], t[n:]) for t in sorted(ranks, key=ranks.__getitem__) for n in range(1, len(t))
    )
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    vocab = {text: token for text, (token, _) in pieces.items()}
    control, defined = (
        [text for text, (_, piece) in pieces.items() if piece.type == kind]
        for kind in (kinds.CONTROL, kinds.USER_DEFINED)
    )
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=trainer.unk_piece, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(control)

    rules: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    words: list[pre_tokenizers.PreTokenizer] = []
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_generic and spec.remove_extra_whitespaces:
        rules.insert(0, normalizers.Replace(Regex(r"\A +| +(?= |\z)"), ""))
    if is_generic and spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
        if options.get("legacy") is False:
            words.append(pre_tokenizers.Metaspace(_SPACE, "first", split=False))
        else:
            rules.append(normalizers.Prepend(_SPACE))
    if is_generic and defined:
        pattern = "|".join(map(re.escape, sorted(defined, key=len, reverse=True)))
        words.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
        tokenizer.model.ignore_merges = True
    else:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in defined])
    tokenizer.normalizer = normalizers.Sequence(rules)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    tokenizer.decoder = decoders.Sequence(steps)
    for token in added.values():  # otherwise it would be found only after a space prefix
        if is_generic and spec.add_dummy_prefix:
            token["normalized"] = False
    return tokenizer


class _Remove:
    """A pre-tokenizer that only removes a character."""

    def __init__(self, character: str) -> None:
        self._character = character

    def pre_tokenize(self, text: Any) -> None:
        text.normalize(lambda fragment: fragment.replace(self._character, ""))
