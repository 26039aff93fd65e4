"""Reads the vocabulary of a GGUF file by llama.cpp's rules (src/llama-vocab.cpp).

Files often record their special tokens incompletely, so llama.cpp also recognizes them by text.
"""

from collections.abc import Sequence
from typing import Any

from ..._core.checks import is_integer
from .._metadata import MetadataReader

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # tokenizer.ggml.token_type

# The ids of the start and end tokens in a file that gives none, by tokenizer.ggml.model.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}

# Tokens with these texts end a reply, whatever their type.
_END_TEXTS = """
    </s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <end_of_turn> <end_of_utterance> <turn|>
    <|call|> <|calls|> <|end|> <|end_of_text|> <|endoftext|> <|eom_id|> <|eot|> <|eot_id|> <|flush|>
    <|ifm|im_end|> <|im_end|> <|return|> <|tool_response>
    <\uff5cend\u2581of\u2581sentence\uff5c>
"""
# The tokens for fill-in-the-middle. The texts identify a token whose id the file does not give.
_FIM_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> \u2581<PRE> <|code_prefix|> "
    "<|prefix|> <\uff5cfim\u2581begin\uff5c>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> \u2581<SUF> <|code_suffix|> "
    "<|suffix|> <\uff5cfim\u2581hole\uff5c>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> \u2581<MID> <|code_middle|> "
    "<|middle|> <\uff5cfim\u2581end\uff5c>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLDER_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_END_KINDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# The "harmony" format's tokens, which llama.cpp shows in a reply.
HARMONY_TEXTS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


class Vocabulary:
    """The `tokenizer.ggml` section of a file: each token's text and type, and the special ids."""

    def __init__(self, settings: MetadataReader) -> None:
        self.settings = settings
        self.texts: Sequence[str] = settings.array("tokens", str)
        self.types = [NORMAL] * len(self.texts)
        if settings.get("token_type") is not None:
            self.types = self.read_array("token_type", int)
        self.ids = {text: token for token, text in enumerate(self.texts)}

        self.end_tokens = {token for kind in _END_KINDS if (token := self.find(kind)) is not None}
        self.end_tokens |= settings.token_ids("eos_token_ids")  # only Ollama writes this key
        for text in _END_TEXTS.split():
            if text in self.ids:
                self.end_tokens.add(self.ids[text])
                self.set_type(text, CONTROL)
        for kind in _FIM_TEXTS:
            if self._given_id(kind) is None and (token := self.find(kind)) is not None:
                self.types[token] = CONTROL
        self._apply_exceptions()

    def find(self, kind: str) -> int | None:
        """The id of a kind of special token, such as "bos"."""
        if (token := self._given_id(kind)) is not None:
            return token
        texts = _FIM_TEXTS.get(kind, "").split()
        return next((self.ids[text] for text in texts if text in self.ids), None)

    def set_type(self, text: str, token_type: int) -> None:
        if text in self.ids:
            self.types[self.ids[text]] = token_type

    def read_array(self, key: str, kind: type) -> list[Any]:
        """An array of numbers with one for each token. Any beyond those are ignored."""
        values, count = self.settings.get(key), len(self.texts)
        if not (
            isinstance(values, list) and len(values) >= count and isinstance(values[0], (kind, int))
        ):
            raise self.settings.refusal(key, f"an array of {count} values of {kind.__name__}")
        return values[:count]

    def _given_id(self, kind: str) -> int | None:
        """An id outside the vocabulary counts as absent."""
        default = _DEFAULT_IDS.get(str(self.settings.get("model")), {}).get(kind)
        keys = (f"{name}_token_id" for name in (_OLDER_NAMES.get(kind, kind), kind))
        for key in keys:
            if not is_integer(token := self.settings.get(key, -1)):
                raise self.settings.refusal(key, "a token id")
            if 0 <= token < len(self.texts):
                return int(token)
        return default if default is not None and default < len(self.texts) else None

    def _apply_exceptions(self) -> None:
        """In a few vocabularies, one of the usual end texts has another meaning."""
        ids = self.ids
        for text in HARMONY_TEXTS:
            self.set_type(text, USER_DEFINED)
        has_call = "<|call|>" in ids or "<|calls|>" in ids
        if "<|end|>" in ids and has_call and ("<|return|>" in ids or "<|flush|>" in ids):
            self.end_tokens.remove(ids["<|end|>"])  # it ends only a part of the reply
            self.set_type("<|end|>", USER_DEFINED)
        if "</s>" in ids and "<|tool_response>" in ids:
            self.end_tokens.remove(ids["</s>"])  # it is the HTML tag
            self.set_type("</s>", NORMAL)


def read_end_tokens(settings: MetadataReader) -> set[int]:
    """The ids that end a reply. A file may give them without holding a vocabulary."""
    if settings.get("tokens") is not None:
        return Vocabulary(settings).end_tokens
    return {token for kind in _END_KINDS for token in settings.token_ids(f"{kind}_token_id")}
