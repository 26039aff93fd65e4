"""`Checkpoint`, the mapping that `load` returns, and the header entries that it is built from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from .._core.arrays import FLOAT32, Array, Shape, clean
from .._core.formats import BFLOAT16_BITS, formats
from .._tensor.qtensor import QTensor
from . import limits
from .errors import file_error, quoted
from .mapping import File

Tensor = QTensor | Array

# Element types that load as plain NumPy arrays, by their lower-case GGUF or safetensors name.
ARRAY_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    "c64": np.dtype(np.complex64),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Entry(Protocol):
    """A tensor as the file's header describes it. `view` builds the tensor on first use."""

    @property
    def file(self) -> File: ...
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def nbytes(self) -> int | None: ...

    def view(self) -> Tensor:
        """Returns the tensor. Raises ValueError or TypeError if fastq4 cannot use it."""


class StoredTensor(NamedTuple):
    """A tensor that occupies one contiguous byte range of a file."""

    file: File
    format: str
    shape: Shape
    start: int
    nbytes: int | None  # None if the type is unknown

    @property
    def end(self) -> int:
        return self.start + (self.nbytes or 0)

    def array(self) -> Array:
        dtype = BFLOAT16_BITS if self.format == "bf16" else ARRAY_TYPES[self.format]
        return self.file.data[self.start : self.end].view(dtype).reshape(self.shape)

    def view(self) -> Tensor:
        if self.format in ARRAY_TYPES:
            return self.array()
        if self.format == "bf16" and len(self.shape) < 2:
            floats = clean(self.array().reshape(-1), FLOAT32)
            floats.flags.writeable = False
            return floats.reshape(self.shape)
        if self.format not in formats():
            raise ValueError(f"its type is {self.format}, which fastq4 does not support")
        # ggml omits leading dimensions of size 1, so a 1-D quantized tensor is a one-row matrix.
        shape = (1,) * (2 - len(self.shape)) + self.shape
        return QTensor.from_buffer(self.file.data[self.start : self.end], self.format, shape)


def check_dimensions(file: File, name: str, count: int) -> None:
    if count > limits.DIMENSIONS:
        raise file.error(
            f"tensor {quoted(name)} has {count} dimensions; the limit is {limits.DIMENSIONS}"
        )


def count_elements(file: File, name: str, shape: Shape) -> int:
    check_dimensions(file, name, len(shape))
    # Dimensions of size 0 are skipped, since NumPy rejects even an empty array with a huge one.
    if math.prod(filter(None, shape)) > limits.ELEMENTS:
        raise file.error(
            f"tensor {quoted(name)} has shape {quoted(list(shape))}; "
            f"the limit is {limits.ELEMENTS} elements"
        )
    return math.prod(shape)


def check_byte_ranges(file: File, tensors: Mapping[str, StoredTensor]) -> None:
    """Checks that every tensor lies inside the file, and that no two overlap."""
    previous, previous_end = "", 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        if tensor.end > file.data.size:
            raise file.truncated_error(f"tensor {quoted(name)}", tensor.end)
        if tensor.nbytes:
            if tensor.start < previous_end:
                raise file.error(f"tensors {quoted(previous)} and {quoted(name)} overlap")
            previous, previous_end = name, tensor.end


def join_shards(shards: Iterable[Mapping[str, StoredTensor]]) -> dict[str, StoredTensor]:
    joined: dict[str, StoredTensor] = {}
    for shard in shards:
        for name, tensor in shard.items():
            if name in joined:
                other = joined[name].file.path.name
                raise tensor.file.error(f"tensor {quoted(name)} is also in {other}")
            joined[name] = tensor
    return joined


class Checkpoint(Mapping[str, Tensor]):
    """A model's tensors by name, and its `metadata`. Both are read-only."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # Mapping.__eq__ would read every tensor

    def __init__(self, path: Path, entries: Mapping[str, Entry], metadata: dict[str, Any]) -> None:
        self._path, self._entries, self._metadata = path, entries, metadata
        # A GPU back end caches uploads by object, so each name must always give the same one.
        self._tensors: dict[str, Tensor] = {}

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A GGUF file's keys and values, or a safetensors header's `__metadata__`."""
        return MappingProxyType(self._metadata)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            entry = self._entries[name]
            try:
                self._tensors.setdefault(name, entry.view())
            except (TypeError, ValueError) as cause:
                message = f"tensor {quoted(name)} cannot be used: {cause}"
                raise file_error(entry.file.path, message) from None
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "the result of load holds memory-mapped files, and cannot be pickled or copied; "
            "load its path again, or take the tensors with dict(...)"
        )

    def __repr__(self) -> str:
        return f"<{len(self)} tensors from {str(self._path)!r}>"
