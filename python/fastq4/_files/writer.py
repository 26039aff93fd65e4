"""`save`: writes GGUF that llama.cpp and the `gguf` package can read."""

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
from .._tensor.qtensor import QTensor, row_chunks, take_rows, wrap
from .atomic import replacing
from .checkpoint import ARRAY_TYPES
from .errors import FileFormatError, quoted
from .ggml_types import GGML_IDS, GGML_TYPES
from .gguf_header import (
    ALIGNMENT_KEY,
    DEFAULT_ALIGNMENT,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    read_header,
)
from .gguf_values import encode_text, encode_value
from .mapping import File
from .reader import read_path
from .signatures import GGUF_MAGIC

_VERSION = 3
_MOST_NAME_BYTES, _MOST_DIMENSIONS = 63, 4  # ggml's
_MOST_ALIGNMENT = 2 << 20
_CHUNK_ELEMENTS = 1 << 22
_RESERVED_KEYS = ("GGUF.version", "GGUF.tensor_count", "GGUF.kv_count")  # by the gguf package
_ARRAY_FORMATS = {dtype.name: name for name, dtype in ARRAY_TYPES.items() if name in GGML_IDS}


class _Source(NamedTuple):
    name: str
    type_id: int
    shape: Shape
    tensor: QTensor | Array


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, QTensor | ArrayLike],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes QTensors and arrays as one GGUF file. If that fails, the old file is left whole.

    Metadata values are strings, numbers, bools, or flat lists or arrays of them. A value from
    `load` or from NumPy keeps its type; a plain int is uint32 where it fits, and a float float32.
    `path` may be the file that the tensors were loaded from.
    """
    path = read_path("save", path)
    if path.suffix == ".safetensors":
        raise ValueError(f"save: writes GGUF, but the path is {str(path)!r}")
    metadata = {} if metadata is None else metadata
    for name, argument in (("tensors", tensors), ("metadata", metadata)):
        if not isinstance(argument, Mapping):
            raise TypeError(f"save: {name} must be a mapping, not {type(argument).__name__}")

    keys, alignment = _encode_metadata(metadata)
    sources = [_read_source(name, tensor) for name, tensor in tensors.items()]
    header = _encode_header(keys, sources, alignment)
    try:
        read_header(File(path, np.frombuffer(header, np.uint8)))
    except FileFormatError as cause:
        raise ValueError(f"save: load would refuse {cause}") from None
    with replacing(path) as stream:
        stream.write(header + bytes(-len(header) % alignment))
        for source in sources:
            for chunk in _chunks(source.tensor):
                stream.write(chunk.data)
                del chunk  # before the next is made
            stream.write(bytes(-stream.tell() % alignment))


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"save: a {kind} must be a string, not {quoted(name)}")
    if not name or any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in name):
        raise ValueError(f"save: a {kind} must be UTF-8, not empty and without NUL: {quoted(name)}")


def _encode_metadata(metadata: Mapping[str, Any]) -> tuple[list[bytes], int]:
    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    alignment = int(integer("save", ALIGNMENT_KEY, alignment, 1, _MOST_ALIGNMENT))
    if alignment & (alignment - 1):
        raise ValueError(f"save: {ALIGNMENT_KEY} must be a power of two, not {alignment}")

    keys = []
    for key, value in metadata.items():
        _check_name("metadata key", key)
        if key in _RESERVED_KEYS:
            raise ValueError(f"save: the gguf package cannot read a file with the key {key!r}")
        if key in (SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS):  # this file is whole
            continue
        try:  # readers insist that the alignment is uint32, as a plain int is
            encoded = encode_value(alignment if key == ALIGNMENT_KEY else value)
        except (TypeError, ValueError, OverflowError) as cause:
            error = TypeError if isinstance(cause, TypeError) else ValueError
            raise error(f"save: metadata {quoted(key)} cannot be written: {cause}") from None
        keys.append(encode_text(key) + encoded)
    return keys, alignment


def _read_source(name: str, tensor: QTensor | ArrayLike) -> _Source:
    _check_name("tensor name", name)
    subject = f"tensor {quoted(name)}"
    if (size := len(name.encode())) > _MOST_NAME_BYTES:
        raise ValueError(
            f"save: {subject} has a name of {size} bytes, "
            f"but llama.cpp reads at most {_MOST_NAME_BYTES}"
        )
    if isinstance(tensor, QTensor):
        format = tensor.format
        if format not in GGML_IDS:
            raise ValueError(
                f"save: {subject} is {format}, which GGUF lacks; "
                'convert it, as with fastq4.quantize(w, "q8_0")'
            )
    else:
        tensor = as_array("save", subject, tensor)
        format = _array_format(subject, tensor.dtype)
    if tensor.ndim > _MOST_DIMENSIONS:
        raise ValueError(
            f"save: {subject} has {tensor.ndim} dimensions, "
            f"but GGUF holds at most {_MOST_DIMENSIONS}"
        )
    return _Source(name, GGML_IDS[format], tensor.shape, tensor)


def _array_format(subject: str, dtype: np.dtype[Any]) -> str:
    if type_letter(dtype) == "E":
        return "bf16"
    if dtype.name not in _ARRAY_FORMATS:
        hint = "; QTensor.from_buffer views quantized bytes" if dtype == np.uint8 else ""
        raise TypeError(
            f"save: {subject} holds {dtype}, but GGUF's arrays hold "
            f"{', '.join(_ARRAY_FORMATS)} or bfloat16{hint}"
        )
    return _ARRAY_FORMATS[dtype.name]


def _encode_header(keys: list[bytes], sources: list[_Source], alignment: int) -> bytes:
    parts = [GGUF_MAGIC, struct.pack("<IQQ", _VERSION, len(sources), len(keys)), *keys]
    offset = 0
    for name, type_id, shape, _ in sources:
        record = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        parts += [encode_text(name), record]
        offset += GGML_TYPES[type_id].nbytes(math.prod(shape)) or 0
        offset += -offset % alignment
    return b"".join(parts)


def _chunks(tensor: QTensor | Array) -> Iterator[Array]:
    """The standard bytes a piece at a time, so that unpacking never copies a whole tensor."""
    if isinstance(tensor, QTensor):
        matrix = tensor._matrix
        for first, count in row_chunks(matrix.rows, matrix.row_bytes):
            yield wrap(take_rows(matrix, first, count), (count, matrix.cols)).data.reshape(-1)
        if tensor.scales is not None:  # i2_s
            yield np.frombuffer(tensor.scales.tobytes().ljust(TRAILER_BYTES, b"\0"), np.uint8)
        return
    flat = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat
    for first in range(0, tensor.size, _CHUNK_ELEMENTS):
        part = flat[first : first + _CHUNK_ELEMENTS]
        yield (part if part.dtype.isnative else part.byteswap()).view(np.uint8)
