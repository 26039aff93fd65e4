"""The pre-tokenizers that a GGUF file can name in `tokenizer.ggml.pre`.

A pre-tokenizer splits text into words for byte-level BPE, which never merges across two words.
These split as llama.cpp's do, also where that differs from the model's original tokenizer.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the words that the one before it left
    adds_bos: bool = False  # the default of tokenizer.ggml.add_bos_token
    ignore_merges: bool = False  # a word that is in the vocabulary becomes that one token


_CONTRACTION = r"'(?:[sdmt]|ll|re|ve)"
_ANY_CASE_CONTRACTION = r"'(?:[sdmtSDMT]|[lL]{2}|[rvRV][eE])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_WORD = rf"{_ANY_CASE_CONTRACTION}|{_LEAD}\p{{L}}+"
# llama.cpp tells the cases apart only in ASCII. Any other letter counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _words(word: str, number: str, symbols: str = rf"{_SYMBOLS}[\r\n]*") -> str:
    """The form of pattern that GPT-4 introduced."""
    return rf"{word}|{number}|{symbols}|\s*[\r\n]+|{_SPACES}"


_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = _words(_WORD, _THREE_DIGITS)
_TEKKEN = _words(_CASED_WORD, _DIGIT, rf"{_SYMBOLS}[\r\n/]*")
_GPT4O = _words(
    f"(?:{_CASED_WORD})(?:{_ANY_CASE_CONTRACTION})?", _THREE_DIGITS, rf"{_SYMBOLS}[\r\n/]*"
)
_SEED = _words(_WORD, _DIGIT, _SYMBOLS)
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 olmo mpt gigachat mellum a.x-4.0 trillion": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": PreTokenizer((_LLAMA3,), True, True),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(_WORD, r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2": PreTokenizer((_words(_WORD, _DIGIT),)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), True, True),
    "gpt-4o llama4 kanana2": PreTokenizer((_GPT4O,)),
    "seed-coder": PreTokenizer((_SEED,)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
