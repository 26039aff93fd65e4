"""Writes a folder's tokenizer as GGUF metadata, and checks that it gives the same tokens."""

import contextlib
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ... import save
from .._extras import require
from .._text.tokenizer import Tokenizer
from .._text.tokenizer_files import FolderSettings, find_template, find_vocabulary
from .._text.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED

_SPACE = "\u2581"  # SentencePiece's symbol for a space
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_PROBE = (
    "It's 12345.6 km, WE'LL say: na\u00efve caf\u00e9s (\u65e5\u672c\u8a9e \U0001f600)!\n\n"
    "def camelCase(x_1):\n    return x_1/2  # done\n\tThe end."
)


class _Pieces(NamedTuple):
    texts: dict[int, str]
    types: dict[int, int]  # where it is not NORMAL
    settings: dict[str, Any]
    scores: dict[int, float] | None = None  # SentencePiece has these, and byte-level BPE merges


def gguf_vocabulary(
    folder: Path, tokenizer: Tokenizer | None, size: int, end_tokens: Collection[int]
) -> dict[str, Any]:
    """The `tokenizer.` keys for a model with `size` token ids."""
    keys: dict[str, Any] = {"model": "none"}
    template = None
    if tokenizer is not None:
        file = find_vocabulary(folder)
        folder_settings = FolderSettings(file)
        keys = _read_keys(file, folder_settings, tokenizer, size)
        template = find_template(folder, folder_settings.config)
    # llama.cpp has three keys for the tokens that end a reply. Ollama also reads a list.
    ends = sorted(end_tokens, key=lambda token: (token != keys.get("eos_token_id"), token))
    ends = [token for token in ends if token < size]
    keys.update(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends, strict=False))
    if len(ends) > 1:
        keys["eos_token_ids"] = ends
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if template:
        metadata["tokenizer.chat_template"] = template
    if tokenizer is not None and _encode_with(metadata) != tokenizer.encode(_PROBE):
        raise _unknown_tokenizer(folder)
    return metadata


def _read_keys(
    file: Path, folder: FolderSettings, tokenizer: Tokenizer, size: int
) -> dict[str, Any]:
    texts, types, keys, scores = _read_pieces(file, folder.tokenizer_class)
    _add_tokens(texts, types, folder.added)
    ids = {text: token for token, text in texts.items() if token < size}
    for text in folder.special:
        if text in ids and types.get(ids[text]) != UNKNOWN:
            types[ids[text]] = CONTROL
    for name, key in _SPECIAL.items():
        if (token := ids.get(folder.variables.get(f"{name}_token", ""))) is not None:
            keys[f"{key}_token_id"] = token

    bare, whole = (tokenizer.encode("a", add_special_tokens=flag) for flag in (False, True))
    keys["add_bos_token"], keys["add_eos_token"] = whole[:1] != bare[:1], whole[-1:] != bare[-1:]
    if keys["add_bos_token"]:
        keys["bos_token_id"] = whole[0]
    keys["add_space_prefix"] = any(texts.get(token, "").startswith(_SPACE) for token in bare)
    keys["clean_spaces"] = bool(folder.config.get("clean_up_tokenization_spaces"))
    if scores is not None:
        keys["scores"] = [scores.get(token, -1e9) for token in range(size)]
        for token, kind in types.items():  # llama.cpp looks for these before it replaces spaces
            texts[token] = (
                texts[token].replace(_SPACE, " ") if kind == USER_DEFINED else texts[token]
            )
    keys["tokens"] = [texts.get(token, f"[PAD{token}]") for token in range(size)]
    keys["token_type"] = [types.get(i, NORMAL if i in texts else UNUSED) for i in range(size)]
    return keys


def _add_tokens(texts: dict[int, str], types: dict[int, int], added: dict[int, Any]) -> None:
    for token, entry in added.items():
        texts[token] = text = entry["content"]
        is_control = entry.get("special") or _MARKER.fullmatch(text)
        if types.get(token) not in (UNKNOWN, CONTROL):
            types[token] = CONTROL if is_control else USER_DEFINED


def _read_pieces(file: Path, tokenizer_class: str) -> _Pieces:
    """The tokenizer has already loaded these files, so they are well formed."""
    if file.suffix == ".model":
        protos = require("sentencepiece.sentencepiece_model_pb2", "reading a tokenizer.model")
        pieces = dict(enumerate(protos.ModelProto.FromString(file.read_bytes()).pieces))
        texts, types, scores = (
            {token: getattr(piece, field) for token, piece in pieces.items()}
            for field in ("piece", "type", "score")
        )
        return _Pieces(texts, types, {"model": "llama", "pre": "default"}, scores)

    content = json.loads(file.read_text("utf-8-sig"))
    if file.name == "vocab.json":
        lines = re.findall(r"[^\r\n]+", file.with_name("merges.txt").read_text("utf-8-sig"))
        merges = [line for line in lines if not line.startswith("#version")]
        content = {"model": {"vocab": content, "merges": merges}}
    model = content["model"]
    if "merges" not in model:
        raise _unknown_tokenizer(file.parent)
    pairs = [each.split(" ", 1) if isinstance(each, str) else each for each in model["merges"]]
    texts, types = {token: text for text, token in model["vocab"].items()}, {}
    if model.get("byte_fallback"):
        types = {token: BYTE for token, text in texts.items() if _BYTE_TOKEN.fullmatch(text)}
        if model.get("unk_token") in model["vocab"]:
            types[model["vocab"][model["unk_token"]]] = UNKNOWN
    _add_tokens(texts, types, {entry["id"]: entry for entry in content.get("added_tokens", ())})
    if model.get("byte_fallback"):  # SentencePiece first makes the token with the highest score
        ranked = reversed(list(enumerate(pairs)))
        scores = {model["vocab"][left + right]: -float(rank) for rank, (left, right) in ranked}
        return _Pieces(texts, types, {"model": "llama", "pre": "default"}, scores)
    pre = _name_pre_tokenizer(content, tokenizer_class)
    return _Pieces(
        texts, types, {"model": "gpt2", "pre": pre, "merges": list(map(" ".join, pairs))}
    )


def _name_pre_tokenizer(content: dict[str, Any], tokenizer_class: str) -> str:
    """llama.cpp's name for the rules that split words, from the features that tell them apart."""
    rules = json.dumps(content.get("pre_tokenizer"))
    groups_digits = "{1,3}" in rules
    if "p{Lu}" in rules:
        return "gpt-4o" if groups_digits else "tekken"
    if groups_digits:
        return "llama-bpe" if content["model"].get("ignore_merges") else "dbrx"
    if '"Split"' in rules or tokenizer_class == "Qwen2Tokenizer":
        return "qwen2"
    return "smollm" if '"Digits"' in rules else "gpt-2"


def _encode_with(metadata: dict[str, Any]) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "vocabulary.gguf"), {}, metadata)
        with contextlib.closing(Tokenizer(path)) as tokenizer:
            return tokenizer.encode(_PROBE)


def _unknown_tokenizer(folder: Path) -> ValueError:
    return ValueError(
        f"{folder}: fastq4 cannot write this kind of tokenizer to GGUF. Make a float GGUF file "
        "with llama.cpp's convert_hf_to_gguf.py, and quantize that"
    )
