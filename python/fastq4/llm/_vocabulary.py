"""Builds a tokenizer from the vocabulary in a GGUF file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._config import Settings
from ._gguf import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, read_tokens

_SPACE = "\u2581"  # SentencePiece's symbol for a space


class _PreTokenizer(NamedTuple):
    """Splits text into words for byte-level BPE, which never merges across two words."""

    patterns: tuple[str, ...]
    adds_bos: bool = False  # the default of tokenizer.ggml.add_bos_token
    ignore_merges: bool = False  # a word that is in the vocabulary becomes that one token
    nfc: bool = False  # the text is first normalized to Unicode NFC


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN2 = rf"{_WORD}|\p{{N}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"

# The keys are the values of tokenizer.ggml.pre.
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe": _PreTokenizer((_LLAMA3,), adds_bos=True, ignore_merges=True),
    "llama3": _PreTokenizer((_LLAMA3,), adds_bos=True, ignore_merges=True),
    "tekken": _PreTokenizer((_TEKKEN,), adds_bos=True, ignore_merges=True),
    "qwen2": _PreTokenizer((_QWEN2,), nfc=True),
    "deepseek-r1-qwen": _PreTokenizer((_QWEN2,), nfc=True),
}


def build(library: Any, vocabulary: Settings, default_pre: str | None) -> tuple[Any, bool]:
    """Returns a `tokenizers.Tokenizer`, and whether plain text gets a start token."""
    is_bytes = vocabulary.choice("model", {"gpt2": True, "llama": False})
    texts, kinds = read_tokens(vocabulary)
    texts = list(texts)
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise vocabulary.error("tokens", "holds text that is not UTF-8") from None
    if is_bytes:
        pre = vocabulary.choice("pre", _PRE_TOKENIZERS, default_pre)
        tokenizer, adds_bos = _byte_level(library, vocabulary, texts, pre), pre.adds_bos
    else:
        tokenizer, adds_bos = _sentencepiece(library, vocabulary, texts, kinds), True

    tokenizer.add_tokens(
        [
            library.AddedToken(text, normalized=False, special=kind != USER_DEFINED)
            for text, kind in zip(texts, kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    return tokenizer, vocabulary.flag("add_bos_token", adds_bos)


def _byte_level(library: Any, vocabulary: Settings, texts: list[str], pre: _PreTokenizer) -> Any:
    ids = {text: index for index, text in enumerate(texts)}
    merges = [merge.partition(" ")[::2] for merge in vocabulary.array("merges", str)]
    for left, right in merges:
        if not (left in ids and right in ids and left + right in ids):  # the library would panic
            raise vocabulary.error("merges", f"joins {left!r} and {right!r}, which is no token")
    tokenizer = library.Tokenizer(library.models.BPE(ids, merges, ignore_merges=pre.ignore_merges))
    steps = library.pre_tokenizers
    words = [steps.Split(library.Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = steps.Sequence([*words, to_bytes])
    if pre.nfc:
        tokenizer.normalizer = library.normalizers.NFC()
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    library: Any, vocabulary: Settings, texts: list[str], kinds: Sequence[int]
) -> Any:
    """SentencePiece merges the pair that makes the highest-scoring token, so scores rank merges."""
    ids = {text: index for index, text in enumerate(texts)}
    scores = vocabulary.array("scores", float, len(texts))
    ranked = sorted(
        (-score, -cut, text)
        for text, kind, score in zip(texts, kinds, scores, strict=True)
        if kind == NORMAL
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    merges = [(text[:-cut], text[-cut:]) for _, cut, text in ranked]
    tokenizer = library.Tokenizer(library.models.BPE(ids, merges, byte_fallback=True))

    before, after = library.normalizers, library.decoders
    encoding = [before.Replace(" ", _SPACE)]
    decoding = [after.Replace(_SPACE, " "), after.ByteFallback(), after.Fuse()]
    if vocabulary.flag("add_space_prefix", True):
        encoding.append(before.Prepend(_SPACE))
        decoding.append(after.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = before.Sequence(encoding), after.Sequence(decoding)
    return tokenizer
