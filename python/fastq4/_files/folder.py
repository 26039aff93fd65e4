"""Opens a model folder, choosing the safetensors files that transformers or mlx-lm would load.

transformers takes the file that `transformers_weights` in config.json names, else
model.safetensors, else the files in the shard index. mlx-lm ignores the index, and takes every
model*.safetensors. Neither checks that a tensor is where the index says. So converters leave stale
indices behind, and those must be told apart from an unfinished download.
"""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

from .checkpoint import Checkpoint, StoredTensor, join_shards
from .errors import FileFormatError, file_error, quoted
from .file import OpenFile
from .json_files import read_json_file
from .quantized import join_layers
from .safetensors import Header, is_string_dict, read_header
from .signatures import missing_shard_error, open_shard

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_NUMBERED = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})\.safetensors")


def open_folder(open_file: OpenFile, path: Path) -> Checkpoint:
    folder = _Folder(open_file, path)
    shards, from_index = folder.choose_shards()
    headers = [folder.header(shard) for shard in shards]
    tensors: dict[str, StoredTensor]
    if from_index:  # as in transformers, the last shard that holds a tensor supplies it
        tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    else:
        tensors = join_shards(header.tensors for header in headers)
    metadata = {key: value for header in headers for key, value in header.metadata.items()}

    if folder.is_quantized_mlx or metadata.get("format") == "mlx":
        # mlx-lm also loads the other model files. One that repeats a tensor is a second copy.
        others = (folder.header(name).tensors for name in sorted(folder.model_files - set(shards)))
        tensors |= join_shards(other for other in others if tensors.keys().isdisjoint(other))
    return join_layers(path, path, tensors, metadata)


class _Folder:
    def __init__(self, open_file: OpenFile, path: Path) -> None:
        self.open_file, self.path = open_file, path
        # Hidden files are skipped: on FAT and network disks, macOS adds "._NAME" beside each file.
        self.names = sorted(name for name in os.listdir(path) if not name.startswith("."))
        self.model_files = set(filter(_is_model_file, self.names))
        self.config: dict[str, Any] = {}
        with contextlib.suppress(OSError, FileFormatError):  # reported later if a layer needs it
            self.config = read_json_file(path / "config.json")
        self.is_quantized_mlx = "quantization" in self.config and bool(self.model_files)

    def header(self, shard: str) -> Header:
        return read_header(open_shard(self.open_file, self.path / shard, "safetensors", self.path))

    def choose_shards(self) -> tuple[list[str], bool]:
        """Returns the names of the files to load, and whether an index supplied them."""
        named = self.config.get("transformers_weights")
        if isinstance(named, str) and not self.is_quantized_mlx:
            named = _inside_folder(self.path / "config.json", named)
            if not named.endswith(_INDEX_SUFFIX):
                return [named], False
            return sorted(set(self.read_index(named).values())), True

        weight_map = self.default_index()
        listed = set(weight_map.values())
        missing = {shard for shard in listed if not os.path.isfile(self.path / shard)}
        if self.is_quantized_mlx and listed & self.model_files:  # mlx-lm downloads no other files
            listed -= {shard for shard in missing if not _is_model_file(shard)}
        if not listed or (_SINGLE_FILE in self.names and _SINGLE_FILE not in listed):
            return self.shards_by_name(), False
        if missing & listed and self.is_stale(weight_map):
            return self.shards_by_name(), False
        return sorted(listed), True

    def is_stale(self, weight_map: dict[str, str]) -> bool:
        """Whether the folder holds the model in other files than the index's missing ones."""
        listed = set(weight_map.values())
        if any(map(_NUMBERED.fullmatch, listed & self.model_files)):
            return False  # some of the index's shards have arrived
        if any(map(_NUMBERED.fullmatch, self.model_files)):
            return True
        # An unnumbered file may be only an extra part, such as model-mtp.safetensors.
        found = {tensor for name in self.model_files for tensor in self.header(name).tensors}
        return weight_map.keys() <= found

    def default_index(self) -> dict[str, str]:
        indices = self.preferred_files(_INDEX_SUFFIX)
        try:
            if len(indices) > 1:
                raise file_error(self.path, f"there are several shard indices: {quoted(indices)}")
            return self.read_index(indices[0]) if indices else {}
        except (OSError, FileFormatError):
            if _SINGLE_FILE in self.names or self.is_quantized_mlx:
                return {}  # the folder's own engine never reads the index
            raise

    def read_index(self, name: str) -> dict[str, str]:
        """Returns the file name of each tensor's shard."""
        index = self.path / name
        weight_map = read_json_file(index, "the index").get("weight_map")
        if not is_string_dict(weight_map):
            raise file_error(
                index, 'the index needs a "weight_map" from tensor names to file names'
            )
        shards = {shard: _inside_folder(index, shard) for shard in set(weight_map.values())}
        return {tensor: shards[shard] for tensor, shard in weight_map.items()}

    def preferred_files(self, suffix: str) -> list[str]:
        """Returns the names that end in `suffix`, preferring those that start with "model".

        A folder may also hold an adapter, or a second copy such as consolidated.safetensors.
        """
        found = [name for name in self.names if name.endswith(suffix)]
        if f"model{suffix}" in found:
            return [f"model{suffix}"]
        return [name for name in found if name.startswith("model")] or found

    def shards_by_name(self) -> list[str]:
        shards = self.preferred_files(_SUFFIX)
        if not shards:
            hint = ""
            if ggufs := [name for name in self.names if name.endswith(".gguf")]:
                hint = f"; to load GGUF, name one of {quoted(ggufs)}"
            elif any(name.startswith("pytorch_model") for name in self.names):
                hint = "; convert its PyTorch checkpoint with transformers' save_pretrained"
            raise file_error(self.path, f"this folder has no .safetensors file{hint}")
        if missing := _first_missing_shard(shards):
            raise missing_shard_error(self.path, missing)
        return shards


def _is_model_file(name: str) -> bool:
    return name.startswith("model") and name.endswith(_SUFFIX)


def _inside_folder(named_in: Path, shard: str) -> str:
    # Symbolic links are not resolved: Hugging Face's cache links each file to a blob outside.
    path = PureWindowsPath(shard)  # recognizes / and \ and drive letters
    if path.anchor or ".." in path.parts:
        raise file_error(named_in, f"the shard {quoted(shard)} lies outside the folder")
    return os.path.normpath(shard)


def _first_missing_shard(names: list[str]) -> str | None:
    """Looks for a gap in each set of files named NAME-1-of-N to NAME-N-of-N."""
    sets = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        sets[match[1], match[3]].append(match[2])
    for (stem, total), numbers in sets.items():
        present = set(map(int, numbers))
        gap = next(number for number in itertools.count(1) if number not in present)
        if gap <= int(total):
            return f"{stem}-{gap:0{min(map(len, numbers))}}-of-{total}{_SUFFIX}"
    return None
