"""Opens a safetensors file, or a model folder of safetensors shards.

header length u64
header as JSON: {name: {dtype, shape, data_offsets}, "__metadata__": {...}}
tensor data
"""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import TypeGuard

from .checkpoint import (
    ARRAY_TYPES,
    Checkpoint,
    StoredTensor,
    check_byte_ranges,
    count_elements,
    join_shards,
)
from .errors import file_error, quoted
from .json_files import is_count, read_json
from .mapping import File, map_file
from .mlx import join_mlx_layers
from .signatures import map_shard

_SINGLE_FILE = "model.safetensors"
_SHARD_NAME = r"(.*)-[0-9]{5}-of-([0-9]{5})\.safetensors"
_BITS = {
    **{name.upper(): 8 * dtype.itemsize for name, dtype in ARRAY_TYPES.items()},
    **dict.fromkeys(["F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **{"BF16": 16, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4},
}


def open_safetensors(file: File) -> Checkpoint:
    tensors, metadata = _read_file(file)
    return Checkpoint(file.path, join_mlx_layers(tensors, file.path.parent), metadata)


def open_folder(folder: Path) -> Checkpoint:
    # Hidden files are skipped: on FAT and network disks, macOS adds a "._NAME" beside each file.
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    weight_map = _read_index(folder, names)
    shards, metadata = {}, {}
    for shard in sorted(set(weight_map.values())) or _shards_by_name(folder, names):
        shards[shard], shard_metadata = _read_file(map_shard(folder / shard, "safetensors", folder))
        metadata.update(shard_metadata)
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise file_error(
                folder / shard, f"the index puts tensor {quoted(name)} here, but it is missing"
            )
    return Checkpoint(folder, join_mlx_layers(join_shards(shards.values()), folder), metadata)


def _model_files(names: list[str], suffix: str) -> list[str]:
    """Returns the names that end in `suffix`, preferring those that start with "model".

    A folder may also hold an adapter, or a second copy such as consolidated.safetensors.
    """
    found = [name for name in names if name.endswith(suffix)]
    if f"model{suffix}" in found:
        return [f"model{suffix}"]
    return [name for name in found if name.startswith("model")] or found


def _is_string_dict(value: object) -> TypeGuard[dict[str, str]]:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def _read_index(folder: Path, names: list[str]) -> dict[str, str]:
    """Returns the file name of each tensor's shard, or {} if there is no index or it is stale."""
    indices = _model_files(names, ".safetensors.index.json")
    if not indices:
        return {}
    if len(indices) > 1:
        raise file_error(folder, f"there are several shard indices: {quoted(indices)}")
    index = map_file(folder / indices[0])
    weight_map = read_json(index, "the index").get("weight_map")
    if not _is_string_dict(weight_map):
        raise index.error('the index needs a "weight_map" from tensor names to file names')
    for shard in dict.fromkeys(weight_map.values()):
        # Symbolic links are not resolved: Hugging Face's cache links each file to a blob outside.
        path = PureWindowsPath(shard)  # recognizes / and \ and drive letters
        if path.anchor or ".." in path.parts:
            raise index.error(f"the shard {quoted(shard)} lies outside the folder")
    weight_map = {name: os.path.normpath(shard) for name, shard in weight_map.items()}
    is_stale = _SINGLE_FILE in names and _SINGLE_FILE not in weight_map.values()
    return {} if is_stale else weight_map


def _shards_by_name(folder: Path, names: list[str]) -> list[str]:
    shards = _model_files(names, ".safetensors")
    if not shards:
        ggufs = [name for name in names if name.endswith(".gguf")]
        hint = f"; to load GGUF, name one of {quoted(ggufs)}" if ggufs else ""
        raise file_error(folder, f"this folder has no .safetensors file{hint}")
    if numbered := re.fullmatch(_SHARD_NAME, shards[0]):  # expect all N, to detect a missing one
        stem, total = numbered.groups()
        numbers = range(1, int(total) + 1)
        return sorted({*shards, *(f"{stem}-{n:05}-of-{total}.safetensors" for n in numbers)})
    return shards


def _read_file(file: File) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    data_start = 8 + int.from_bytes(file.data[:8].tobytes(), "little")
    header = read_json(file, "the header", 8, data_start)
    metadata = header.pop("__metadata__", None)
    if not (metadata is None or _is_string_dict(metadata)):  # MLX writes null
        raise file.error(f"__metadata__ must be a JSON object of strings, not {quoted(metadata)}")
    tensors = {name: _read_entry(file, name, entry, data_start) for name, entry in header.items()}
    check_byte_ranges(file, tensors)
    return tensors, metadata or {}


def _read_entry(file: File, name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(lengths), "data_offsets": [begin, end]} if (
            all(map(is_count, (*lengths, begin, end))) and begin <= end
        ):
            shape, nbytes = tuple(lengths), end - begin
        case _:
            raise file.error(
                f"tensor {quoted(name)} needs a dtype, a shape and two ascending data_offsets, "
                f"but has {quoted(entry)}"
            )
    elements = count_elements(file, name, shape)
    if dtype not in _BITS:
        return StoredTensor(file, f"dtype {quoted(dtype)}", shape, data_start + begin, nbytes)
    if elements * _BITS[dtype] != 8 * nbytes:
        raise file.error(
            f"tensor {quoted(name)} has {nbytes} bytes, "
            f"but {dtype} of shape {shape} has {elements * _BITS[dtype] // 8}"
        )
    return StoredTensor(file, dtype.lower(), shape, data_start + begin, nbytes)
