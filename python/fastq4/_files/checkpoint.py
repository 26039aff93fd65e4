"""The mapping that `load` returns, and the entries that become its tensors when used."""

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

# The types that NumPy has, as both kinds of file name them.
ARRAY_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    "c64": np.dtype(np.complex64),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Entry(Protocol):
    """What a header says of a tensor."""

    @property
    def file(self) -> File: ...
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def nbytes(self) -> int | None: ...

    def view(self) -> Tensor:
        """Raises ValueError or TypeError, with the cause, if fastq4 cannot use it."""


class Stored(NamedTuple):
    """A tensor that is one stretch of a file."""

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
            raise ValueError(f"its type is {self.format}, which fastq4 lacks")
        # ggml leaves out leading lengths of 1, so a quantized vector is a matrix of one row.
        shape = (1,) * (2 - len(self.shape)) + self.shape
        return QTensor.from_buffer(self.file.data[self.start : self.end], self.format, shape)


def check_dimensions(file: File, name: str, count: int) -> None:
    if count > limits.DIMENSIONS:
        raise file.error(
            f"tensor {quoted(name)} has {count} dimensions; the limit is {limits.DIMENSIONS}"
        )


def count_elements(file: File, name: str, shape: Shape) -> int:
    check_dimensions(file, name, len(shape))
    if math.prod(filter(None, shape)) > limits.ELEMENTS:  # a zero must not hide a huge length
        raise file.error(
            f"tensor {quoted(name)} has shape {quoted(list(shape))}; "
            f"the limit is {limits.ELEMENTS} elements"
        )
    return math.prod(shape)


def check_places(file: File, tensors: Mapping[str, Stored]) -> None:
    """Each tensor lies inside the file, on bytes of its own."""
    last, reached = "", 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        if tensor.end > file.data.size:
            raise file.cut_off(f"tensor {quoted(name)}", tensor.end)
        if tensor.nbytes:
            if tensor.start < reached:
                raise file.error(f"tensors {quoted(last)} and {quoted(name)} overlap")
            last, reached = name, tensor.end


def join_shards(shards: Iterable[Mapping[str, Stored]]) -> dict[str, Stored]:
    joined: dict[str, Stored] = {}
    for shard in shards:
        for name, tensor in shard.items():
            if name in joined:
                other = joined[name].file.path.name
                raise tensor.file.error(f"tensor {quoted(name)} is also in {other}")
            joined[name] = tensor
    return joined


class Checkpoint(Mapping[str, Tensor]):
    """A model's tensors by name, and its `metadata`. Both are read-only."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # Mapping's would read every tensor

    def __init__(self, path: Path, entries: Mapping[str, Entry], metadata: dict[str, Any]) -> None:
        self._path, self._entries, self._metadata = path, entries, metadata
        self._used: dict[str, Tensor] = {}  # one object for each name, so that a GPU may keep it

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A GGUF file's keys and values, or a safetensors header's `__metadata__`."""
        return MappingProxyType(self._metadata)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._used:
            entry = self._entries[name]
            try:
                self._used.setdefault(name, entry.view())
            except (TypeError, ValueError) as cause:
                message = f"tensor {quoted(name)} cannot be used: {cause}"
                raise file_error(entry.file.path, message) from None
        return self._used[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "the result of load is a map of files, and cannot be pickled or copied; "
            "load its path again, or take the tensors with dict(...)"
        )

    def __repr__(self) -> str:
        return f"<{len(self)} tensors from {str(self._path)!r}>"
