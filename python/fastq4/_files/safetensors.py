"""Opens a safetensors file.

header length u64
header as JSON: {name: {dtype, shape, data_offsets}, "__metadata__": {...}}
tensor data
"""

from typing import NamedTuple, TypeGuard

from .checkpoint import ARRAY_TYPES, Checkpoint, StoredTensor, check_byte_ranges, count_elements
from .errors import quoted
from .file import File
from .json_files import is_count, read_json
from .quantized import join_layers

_BITS = {
    **{name.upper(): 8 * dtype.itemsize for name, dtype in ARRAY_TYPES.items()},
    **dict.fromkeys(["F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **{"BF16": 16, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4},
}


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def open_safetensors(file: File) -> Checkpoint:
    tensors, metadata = read_header(file)
    return join_layers(file.path, file.path.parent, tensors, metadata)


def is_string_dict(value: object) -> TypeGuard[dict[str, str]]:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def read_header(file: File) -> Header:
    data_start = 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")
    header = read_json(file, "the header", 8, data_start)
    metadata = header.pop("__metadata__", None)
    if not (metadata is None or is_string_dict(metadata)):  # MLX writes null
        raise file.error(f"__metadata__ must be a JSON object of strings, not {quoted(metadata)}")
    tensors = {name: _read_entry(file, name, entry, data_start) for name, entry in header.items()}
    check_byte_ranges(file, tensors)
    return Header(tensors, metadata or {})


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
