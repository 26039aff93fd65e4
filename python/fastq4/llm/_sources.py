"""Finds a model on disk, downloading it first if it is given by its Hugging Face name."""

import glob
import os
import re
from pathlib import Path

from .._files.quantized.settings import SETTINGS_FILES
from ._config import transformers
from ._extras import require
from ._text.tokenizer_files import TEMPLATE_FILES, VOCABULARY_FILES

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+\.gguf))?")
# The code is never run. The loader only needs to know whether there is any.
_SETTINGS = ["config.json", "generation_config.json", "adapter_config.json", "modeling*.py"]
_SETTINGS += SETTINGS_FILES
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES.values(),
    "chat_template.json",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.*"]


def locate(source: Source, *, weights: bool = True) -> Path:
    """Returns the local file or folder. With `weights=False` only a tokenizer is downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load: source must be a path or a name, not {type(source).__name__}")
    path = Path(os.path.expanduser(source))
    if source and path.exists():
        return path
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if (
        name is None
        or name["repo"].endswith((".gguf", ".json", ".safetensors"))
        or (name["file"] and Path(path.parts[0]).exists())
    ):
        raise FileNotFoundError(
            f"{str(source)!r} is no file or folder, nor a Hugging Face name such as owner/model"
        )

    repo, file = name["repo"], name["file"]
    if file:
        shards = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-*\1", glob.escape(file))
        return _download(repo, [shards], file) / file
    if not weights:
        return _download(repo, [*TOKENIZER_FILES, "config.json"], *VOCABULARY_FILES)
    folder = _download(repo, _SETTINGS + TOKENIZER_FILES, "config.json")
    transformers.read_config(folder)  # refuses an unsupported model before the large download
    return _download(repo, _WEIGHTS, "config.json")


def _download(repo: str, patterns: list[str], needed: str, *alternatives: str) -> Path:
    hub = require("huggingface_hub", f"{repo!r} is no file or folder, and downloading it")
    try:
        folder = Path(hub.snapshot_download(repo, allow_patterns=patterns))
    except Exception as error:  # the errors of the hub's HTTP library have no common base class
        raise OSError(
            f"{repo!r} is no file or folder, and downloading it failed: {error}"
        ) from error
    if not any((folder / name).exists() for name in (needed, *alternatives)):
        hint = f"; name a GGUF file in it as {repo}/FILE.gguf" if needed.endswith(".json") else ""
        raise FileNotFoundError(f"{repo} has no {needed}{hint}")
    return folder
