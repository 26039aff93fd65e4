"""`save`: writes GGUF that llama.cpp and the `gguf` package can read."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Array, Shape, as_array
from .._core.checks import integer
from .._core.formats import TRAILER_BYTES, type_letter
from .._tensor.matrix import row_chunks, take_rows
from .._tensor.qtensor import QTensor, wrap
from . import gguf_affine
from .atomic import atomic_write
from .checkpoint import ARRAY_TYPES
from .errors import FileFormatError, quoted
from .file import ArrayFile
from .ggml_types import GGML_IDS, GGML_TYPES
from .gguf_header import (
    ALIGNMENT_KEY,
    DEFAULT_ALIGNMENT,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    read_header,
)
from .gguf_scales import split_scales
from .gguf_values import encode_text, encode_value
from .reader import as_path
from .signatures import GGUF_MAGIC

_VERSION = 3
_MAX_NAME_BYTES, _MAX_DIMENSIONS = 63, 4  # GGML_MAX_NAME - 1 and GGML_MAX_DIMS
_MAX_ALIGNMENT = 2 << 20
_CHUNK_ELEMENTS = 1 << 22
# The gguf package's reader uses these names for the header's own fields.
_RESERVED_KEYS = ("GGUF.version", "GGUF.tensor_count", "GGUF.kv_count")
_ARRAY_FORMATS = {dtype.name: name for name, dtype in ARRAY_TYPES.items() if name in GGML_IDS}


class _TensorToWrite(NamedTuple):
    name: str
    type_id: int
    shape: Shape
    tensor: QTensor | Array


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, QTensor | ArrayLike],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes QTensors and arrays as one GGUF file. If that fails, the old file is unchanged.

    A tensor has up to 4 dimensions, in NumPy's order: `(..., rows, cols)`. `path` may be the file
    that the tensors were loaded from.

    Metadata values are strings, numbers, bools, or flat lists or arrays of them. A value from
    `load` or from NumPy keeps its type. A plain int is written as uint32 if it fits, and a plain
    float as float32.
    """
    path = as_path("save", path)
    if path.suffix == ".safetensors":
        raise ValueError(f"save: writes GGUF, but the path is {str(path)!r}")
    metadata = {} if metadata is None else metadata
    for name, argument in (("tensors", tensors), ("metadata", metadata)):
        if not isinstance(argument, Mapping):
            raise TypeError(f"save: {name} must be a mapping, not {type(argument).__name__}")

    keys, alignment = _encode_metadata(metadata)
    entries = [_check_tensor(name, tensor) for name, tensor in split_scales(tensors).items()]
    header = _encode_header(keys, entries, alignment)
    try:
        read_header(ArrayFile(path, np.frombuffer(header, np.uint8)))
    except FileFormatError as cause:
        raise ValueError(f"save: load would refuse {cause}") from None
    with atomic_write(path) as stream:
        stream.write(header + bytes(-len(header) % alignment))
        for entry in entries:
            for chunk in _chunks(entry):
                stream.write(chunk.data)
                del chunk  # free it before the next one is allocated
            stream.write(bytes(-stream.tell() % alignment))


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"save: a {kind} must be a string, not {quoted(name)}")
    if not name or any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name):
        raise ValueError(f"save: a {kind} must be UTF-8, not empty and without NUL: {quoted(name)}")


def _encode_metadata(metadata: Mapping[str, Any]) -> tuple[list[bytes], int]:
    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    alignment = int(integer("save", ALIGNMENT_KEY, alignment, 1, _MAX_ALIGNMENT))
    if alignment & (alignment - 1):
        raise ValueError(f"save: {ALIGNMENT_KEY} must be a power of two, not {alignment}")

    keys = []
    for key, value in metadata.items():
        _check_name("metadata key", key)
        if key in _RESERVED_KEYS:
            raise ValueError(f"save: the gguf package cannot read a file with the key {key!r}")
        if key in (SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS):  # the output is not a shard
            continue
        try:  # readers require a uint32 alignment, so it is passed as a plain int
            encoded = encode_value(alignment if key == ALIGNMENT_KEY else value)
        except (TypeError, ValueError, OverflowError) as cause:
            error = TypeError if isinstance(cause, TypeError) else ValueError
            raise error(f"save: metadata {quoted(key)} cannot be written: {cause}") from None
        keys.append(encode_text(key) + encoded)
    return keys, alignment


def _check_tensor(name: str, tensor: QTensor | ArrayLike) -> _TensorToWrite:
    _check_name("tensor name", name)
    subject = f"tensor {quoted(name)}"
    if (size := len(name.encode())) > _MAX_NAME_BYTES:
        raise ValueError(
            f"save: {subject} has a name of {size} bytes, "
            f"but llama.cpp reads at most {_MAX_NAME_BYTES}"
        )
    if isinstance(tensor, QTensor):
        format = tensor.format
        if tensor._columns:
            format += " with a column order or input scales"
        elif tensor._format.has_biases:
            format = _format_for_affine(tensor)
        if format not in GGML_IDS:
            raise ValueError(
                f"save: {subject} is {format}, which GGUF cannot store; "
                'convert it, as with fastq4.quantize(w, "q8_0")'
            )
    else:
        tensor = as_array("save", subject, tensor)
        format = _array_format(subject, tensor.dtype)
    if tensor.ndim > _MAX_DIMENSIONS:
        raise ValueError(
            f"save: {subject} has {tensor.ndim} dimensions, "
            f"but GGUF holds at most {_MAX_DIMENSIONS}"
        )
    return _TensorToWrite(name, GGML_IDS[format], tensor.shape, tensor)


def _format_for_affine(w: QTensor) -> str:
    """The smallest of GGUF's formats that holds its values exactly, or else its own."""
    fitting = list(gguf_affine.FORMATS)
    for rows in _rows_in_chunks(w):
        fitting = [name for name in gguf_affine.exact_formats(rows) if name in fitting]
    return fitting[0] if fitting else w.format


def _array_format(subject: str, dtype: np.dtype[Any]) -> str:
    if type_letter(dtype) == "E":
        return "bf16"
    if dtype.name not in _ARRAY_FORMATS:
        hint = "; wrap quantized bytes with QTensor.from_buffer" if dtype == np.uint8 else ""
        raise TypeError(
            f"save: {subject} holds {dtype}, but GGUF's arrays hold "
            f"{', '.join(_ARRAY_FORMATS)} or bfloat16{hint}"
        )
    return _ARRAY_FORMATS[dtype.name]


def _encode_header(keys: list[bytes], entries: list[_TensorToWrite], alignment: int) -> bytes:
    parts = [GGUF_MAGIC, struct.pack("<IQQ", _VERSION, len(entries), len(keys)), *keys]
    offset = 0
    for name, type_id, shape, _ in entries:
        record = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        parts += [encode_text(name), record]
        offset += GGML_TYPES[type_id].nbytes(math.prod(shape)) or 0
        offset += -offset % alignment
    return b"".join(parts)


def _rows_in_chunks(w: QTensor) -> Iterator[QTensor]:
    matrix = w._matrix
    for first, count in row_chunks(matrix.rows, matrix.row_bytes):
        yield wrap(take_rows(matrix, first, count), (count, matrix.cols))


def _chunks(entry: _TensorToWrite) -> Iterator[Array]:
    """Yields the tensor's bytes in GGUF's layout, in chunks, so it is never copied whole."""
    tensor, format = entry.tensor, GGML_TYPES[entry.type_id].name
    if isinstance(tensor, QTensor):
        for rows in _rows_in_chunks(tensor):
            is_affine = rows._format.has_biases
            yield gguf_affine.to_blocks(rows, format) if is_affine else rows.data.reshape(-1)
        if tensor.format == "i2_s":  # its one scale is stored in a trailer
            scale = tensor._matrix.scales.tobytes()
            yield np.frombuffer(scale.ljust(TRAILER_BYTES, b"\0"), np.uint8)
        return
    flat = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat
    for first in range(0, tensor.size, _CHUNK_ELEMENTS):
        part = flat[first : first + _CHUNK_ELEMENTS]
        yield (part if part.dtype.isnative else part.byteswap()).view(np.uint8)
