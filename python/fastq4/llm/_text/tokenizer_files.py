"""Reads the tokenizer files of a Hugging Face or MLX folder, as transformers does."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from ..._files.errors import file_error
from .._metadata import read_json
from . import limits
from .chat import ChatTemplate
from .pre_tokenizers import PRE_TOKENIZERS
from .sandbox import Sandbox
from .vocabulary import HARMONY_TEXTS

# The files that can hold the vocabulary, by preference. vocab.json goes with merges.txt.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The files of the default chat template, and of the one for conversations with tools.
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}

_END_OF_TEXT = "<|endoftext|>"
# The special tokens of transformers' tokenizer classes, where the folder names none.
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "GemmaTokenizer": {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(("bos", "eos", "unk"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos", "unk", "pad"), _END_OF_TEXT),
}
_CLASS_OF_MODEL = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
# For these, transformers ignores the class that the folder names.
_TAKEN_AS_IT_IS = ("mistral", "ministral", "ministral3", "mistral3", "mixtral", "phi3")
_ADDED_TOKENS_BYTES = 16 << 20  # of that one list in tokenizer.json


class FolderSettings:
    """The settings in the files beside the one that holds the vocabulary."""

    def __init__(self, vocabulary: Path) -> None:
        path = vocabulary.parent
        self.config = config = read_json(path / "tokenizer_config.json", optional=True)
        self.tokenizer_class = _choose_class(config, read_json(path / "config.json", optional=True))
        added = config.get("added_tokens_decoder")
        if not isinstance(added, dict):  # the older layout has two more files
            config |= read_json(path / "special_tokens_map.json", optional=True)
            ids = read_json(path / "added_tokens.json", optional=True)
            added = {str(token): {"content": text} for text, token in ids.items()}
        self.added = {
            int(key): token
            for key, token in added.items()
            if key.isdecimal() and isinstance(token, dict) and _text(token)
        }

        usual = _DEFAULT_TOKENS["LlamaTokenizer"] if vocabulary.suffix == ".model" else {}
        defaults = _DEFAULT_TOKENS.get(self.tokenizer_class, usual)
        named = {f"{name}_token": text for name, text in defaults.items()}
        named |= {key: value for key, value in config.items() if key.endswith("_token")}
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        if isinstance(extra, dict):
            named |= extra
        self.variables = {key: text for key, value in named.items() if (text := _text(value))}
        unnamed = map(_text, extra) if isinstance(extra, list) else ()
        self.special = [*self.variables.values(), *filter(None, unnamed)]


def find_vocabulary(path: Path) -> Path:
    """The file of a folder that holds its vocabulary, or `path` itself if it is a file."""
    if not path.is_dir():
        return path
    files = [path / name for name in VOCABULARY_FILES]
    return next(filter(Path.is_file, files), files[0])


def read_tokenizer(path: Path) -> tuple[Sandbox, ChatTemplate | None, set[int]]:
    """The tokenizer whose vocabulary is in `path`, its chat template if any, and its end token."""
    layout, files = "tokenizer.json", [path]
    if path.suffix == ".model":
        layout = "tokenizer.model"
    elif path.name == "vocab.json":
        layout, files = "vocab.json", [path, path.with_name("merges.txt")]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file.parent} has no {file.name}")
        _check_size(file, limits.TOKENIZER_BYTES)
    folder = FolderSettings(path)
    around: list[list[str]] = [[], []]  # a tokenizer.json has these itself
    for texts, kind in zip(around, ("bos_token", "eos_token"), strict=True):
        if layout != "tokenizer.json" and folder.config.get(f"add_{kind}"):
            texts += filter(None, [folder.variables.get(kind)])
    arguments = {
        "layout": layout,
        # The files may be gone when a child restarts.
        "files": [file.read_bytes().decode("latin-1") for file in files],
        "tokenizer_class": folder.tokenizer_class,
        "options": {key: folder.config.get(key) for key in ("add_prefix_space", "legacy")},
        "added": dict(sorted(folder.added.items())),
        "special": folder.special,
        "shown": HARMONY_TEXTS,
        "around": around,
        "qwen2_pattern": PRE_TOKENIZERS["qwen2"].patterns[0],
    }
    sandbox = Sandbox(
        "folder_tokenizer",
        "FolderTokenizer",
        arguments,
        seconds=limits.TOKENIZER_LOAD_SECONDS,
        memory=limits.TOKENIZER_MEMORY,
    )
    template = None
    if source := find_template(path.parent, folder.config):
        for_tools = find_template(path.parent, folder.config, "tool_use")
        template = ChatTemplate(source, folder.variables, llama_cpp=False, tool_source=for_tools)
    return sandbox, template, read_end_tokens(path)


def read_end_tokens(path: Path) -> set[int]:
    """The id of `eos_token` in a folder or vocabulary file, found without the tokenizers library.

    The set is empty if the files are missing or damaged, since a model runs on ids without them.
    """
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        path = find_vocabulary(path)
        folder = FolderSettings(path)
        text = folder.variables["eos_token"]
        ids = {token for token, added in folder.added.items() if added["content"] == text}
        return ids or _search_tokenizer(path, text)
    return set()


def _search_tokenizer(path: Path, text: str) -> set[int]:
    """Finds one token's id without parsing the vocabulary and merges, which can take seconds."""
    _check_size(path, limits.TOKENIZER_BYTES)
    data = path.read_bytes()
    if start := re.search(rb'"added_tokens"\s*:\s*', data):
        rest = data[start.end() : start.end() + _ADDED_TOKENS_BYTES].decode(errors="replace")
        added, _ = json.JSONDecoder().raw_decode(rest)
        if ids := {int(token["id"]) for token in added if token["content"] == text}:
            return ids
    keys = (re.escape(json.dumps(text, ensure_ascii=flag).encode()) for flag in (False, True))
    entry = re.search(rb"(?:%s)\s*:\s*(\d+)" % b"|".join(keys), data)
    return {int(entry[1])} if entry else set()


def _choose_class(config: dict[str, Any], model: dict[str, Any]) -> str:
    """The class that AutoTokenizer would use, or "" for the one that takes the file as it is."""
    model_type = str(model.get("model_type"))
    named = config.get("tokenizer_class") or model.get("tokenizer_class")
    if model_type in _TAKEN_AS_IT_IS:
        return ""
    if model_type == "qwen2" or not named:
        return _CLASS_OF_MODEL.get(model_type, "")
    return str(named).removesuffix("Fast")


def find_template(folder: Path, config: dict[str, Any], name: str = "default") -> str | None:
    if (file := folder / TEMPLATE_FILES[name]).is_file():
        _check_size(file, limits.TEMPLATE_BYTES)
        try:
            return file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise file_error(file, f"not valid UTF-8, at byte {error.start + 1}") from None
    template = config.get("chat_template")
    if not template:  # multimodal models keep it with their processor
        template = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(template, list):
        entries = (entry for entry in template if isinstance(entry, dict))
        template = {str(entry.get("name")): entry.get("template") for entry in entries}
    if isinstance(template, dict):
        missing = "{{ raise_exception('the model has several, and none is named default') }}"
        template = template.get(name, missing if name == "default" else None)
    elif name != "default":
        return None
    return template if isinstance(template, str) else None


def _text(token: object) -> str | None:
    """A token is written as its text, or as an object with the text under "content"."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _check_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise file_error(path, f"it has {size} bytes, and the limit is {limit}")
