"""`Checkpoint`, the mapping that `load` returns, and the header entries that it is built from."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .._core.arrays import FLOAT32, Array, Shape, clean
from .._core.formats import BFLOAT16_BITS, formats
from .._tensor.qtensor import QTensor
from . import limits
from .errors import FileFormatError, file_error, quoted
from .file import File

Tensor = QTensor | Array
T = TypeVar("T")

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
    def path(self) -> Path: ...
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def nbytes(self) -> int | None: ...

    def view(self) -> Tensor:
        """Returns the tensor. Raises ValueError or TypeError if fastq4 cannot use it."""


class StoredTensor(NamedTuple):
    """The position of a tensor that occupies one contiguous byte range of a file."""

    file: File
    format: str
    shape: Shape
    start: int
    nbytes: int | None  # None if the type is unknown

    @property
    def end(self) -> int:
        return self.start + (self.nbytes or 0)


class RawTensor(NamedTuple):
    """The `Entry` for a `StoredTensor`, with its bytes."""

    path: Path
    format: str
    shape: Shape
    nbytes: int | None
    data: Array

    def array(self) -> Array:
        dtype = BFLOAT16_BITS if self.format == "bf16" else ARRAY_TYPES[self.format]
        return self.data.view(dtype).reshape(self.shape)

    def view(self) -> Tensor:
        if self.format in ARRAY_TYPES:
            return self.array()
        if self.format == "bf16" and len(self.shape) < 2:
            floats = clean(self.array().reshape(-1), FLOAT32)
            floats.flags.writeable = False
            return floats.reshape(self.shape)
        if self.format not in formats(readable=True):
            raise ValueError(f"its type is {self.format}, which fastq4 does not support")
        # ggml omits leading dimensions of size 1, so a 1-D quantized tensor is a one-row matrix.
        shape = (1,) * (2 - len(self.shape)) + self.shape
        return QTensor.from_buffer(self.data, self.format, shape)


def read_tensors(tensors: Mapping[str, StoredTensor]) -> dict[str, RawTensor]:
    """With `mmap=False` this reads the whole model, so call it after every header is checked."""
    return {
        name: RawTensor(t.file.path, t.format, t.shape, t.nbytes, t.file.read(t.start, t.end))
        for name, t in tensors.items()
    }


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
        if tensor.end > file.size:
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


class Metadata(Mapping[str, Any]):
    """A read-only dict. Unlike `types.MappingProxyType`, it can be pickled and copied."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def copy(self) -> dict[str, Any]:
        return self._values.copy()

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __reduce__(self) -> tuple[Any, ...]:
        return Metadata, (self._values,)

    def __repr__(self) -> str:
        return repr(self._values)


class Checkpoint(Mapping[str, Tensor]):
    """A model's tensors by name, and its `metadata`. Both are read-only.

    A pickle or deep copy holds the tensors' bytes, and does not depend on the file.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # Mapping.__eq__ would read every tensor

    def __init__(
        self,
        path: Path,
        entries: Mapping[str, Entry],
        metadata: dict[str, Any],
        parts: Collection[str] = (),
    ) -> None:
        self._path, self._entries, self._metadata = path, entries, Metadata(metadata)
        self._names = dict.fromkeys(entries)
        self._parts = parts  # the names of the tensors that a quantized layer is made from
        # The tensors built so far, or the error message for an unsupported one. A GPU back end
        # caches uploads by object, so each name must always give the same object.
        self._built: dict[str, Tensor | str] = {}

    @property
    def metadata(self) -> Metadata:
        """A GGUF file's keys and values, or a safetensors header's `__metadata__`."""
        return self._metadata

    def _build(self, name: str) -> Tensor | str:
        if name not in self._built:
            self._built.setdefault(name, self._try(name, self._entries[name].view))
        return self._built[name]

    def _try(self, name: str, build: Callable[[], T]) -> T | str:
        try:
            return build()
        except (TypeError, ValueError) as cause:
            message = f"tensor {quoted(name)} cannot be used: {cause}"
            return str(file_error(self._entries[name].path, message))

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._build(name)
        if isinstance(tensor, str):
            raise FileFormatError(tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getstate__(self) -> dict[str, Any]:
        """Holds no entries, so that a stored pickle does not depend on the readers' classes."""
        tensors = {name: self._build(name) for name in self}
        return {"path": str(self._path), "tensors": tensors, "metadata": self._metadata}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._path, self._entries, self._metadata = Path(state["path"]), {}, state["metadata"]
        self._names, self._built = dict.fromkeys(state["tensors"]), state["tensors"]
        self._parts = ()

    def __repr__(self) -> str:
        return f"<{len(self)} tensors from {str(self._path)!r}>"
