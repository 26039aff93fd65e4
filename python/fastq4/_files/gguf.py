"""Opens a GGUF file, or all the shards of a split GGUF model."""

from typing import Any, NamedTuple

from .checkpoint import Checkpoint, StoredTensor, check_byte_ranges, join_shards, read_tensors
from .errors import quoted
from .file import File, OpenFile
from .ggml_types import GGML_TYPES, GgmlType
from .gguf_header import (
    ALIGNMENT_KEY,
    DEFAULT_ALIGNMENT,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    read_header,
)
from .gguf_scales import join_scales
from .signatures import open_shard


class _Shard(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    number: int  # counts from 1, as in the file name
    total: int


def open_gguf(open_file: OpenFile, file: File) -> Checkpoint:
    given = _read_shard(file)
    if given.total <= 1:
        return Checkpoint(file.path, join_scales(read_tensors(given.tensors)), given.metadata)

    shards = _all_shards(open_file, file, given)
    metadata, tensors = shards[0].metadata, join_shards(shard.tensors for shard in shards)
    for shard in shards[1:]:  # such a key may say how to read that shard's weights
        for key, value in shard.metadata.items():
            if key != ALIGNMENT_KEY:  # which describes only its own file
                metadata.setdefault(key, value)
    expected = _count_from(file, metadata, SPLIT_TENSORS, len(tensors))
    if len(tensors) != expected:
        raise file.error(
            f"the shards hold {len(tensors)} tensors, but {SPLIT_TENSORS} is {expected}"
        )
    return Checkpoint(file.path, join_scales(read_tensors(tensors)), metadata)


def _all_shards(open_file: OpenFile, file: File, given: _Shard) -> list[_Shard]:
    def suffix(number: int) -> str:
        return f"-{number:05}-of-{given.total:05}.gguf"

    stem = file.path.name.removesuffix(suffix(given.number))
    if stem == file.path.name or given.number > given.total:
        raise file.error(
            f"this is shard {given.number} of {given.total}, so its name must end in "
            f"{suffix(given.number)} for the others to be found"
        )
    shards = []
    for number in range(1, given.total + 1):
        if number == given.number:
            shards.append(given)
            continue
        other = open_shard(open_file, file.path.with_name(stem + suffix(number)), "GGUF", file.path)
        shard = _read_shard(other)
        if (shard.number, shard.total) != (number, given.total):
            raise other.error(f"its header says that it is shard {shard.number} of {shard.total}")
        shards.append(shard)
    return shards


def _read_shard(file: File) -> _Shard:
    metadata, infos, header_size = read_header(file)
    alignment = _count_from(file, metadata, ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    if alignment not in (1, 2, 4) and (alignment == 0 or alignment % 8):
        raise file.error(f"{ALIGNMENT_KEY} is {alignment}, not a power of two or a multiple of 8")
    data_start = header_size + -header_size % alignment

    tensors = {}
    for name, (shape, elements, type_id, offset) in infos.items():
        kind = GGML_TYPES.get(type_id) or GgmlType(f"ggml type {type_id}")
        cols = shape[-1] if shape else 1
        if cols % kind.block_weights:
            raise file.error(
                f"tensor {quoted(name)} has {cols} columns, "
                f"but {kind.name} needs a multiple of {kind.block_weights}"
            )
        if offset % alignment:
            raise file.error(
                f"tensor {quoted(name)} is at offset {offset}, which is not aligned to {alignment}"
            )
        tensors[name] = StoredTensor(
            file, kind.name, shape, data_start + offset, kind.nbytes(elements)
        )
    check_byte_ranges(file, tensors)

    number = _count_from(file, metadata, SPLIT_NUMBER, 0) + 1
    return _Shard(metadata, tensors, number, _count_from(file, metadata, SPLIT_COUNT, 1))


def _count_from(file: File, metadata: dict[str, Any], key: str, default: int) -> int:
    """Returns `metadata[key]`, checked to be a non-negative integer."""
    value = metadata.get(key, default)
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise file.error(f"{key} must be a non-negative integer, not {quoted(value)}")
    return int(value)
