"""`TensorSource`: takes a checkpoint's tensors by name, checks them, and prepares matrices."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import QTensor, dequantize
from ..._core.arrays import Floats, Shape
from ..._core.fallbacks import FLOAT_FORMATS
from ..._files.mapping import mapped_arrays, release_pages
from .convert import quantize_to_fit


class TensorSource:
    def __init__(self, path: Path, tensors: Mapping[str, Any], pack: bool, is_mapped: bool) -> None:
        self.path, self._tensors, self._pack, self._is_mapped = path, tensors, pack, is_mapped
        self._slices: dict[str, Any] = {}  # the parts of fused tensors
        self.taken: list[Any] = []  # the mapped arrays, whose pages are to be released

    def __contains__(self, name: str) -> bool:
        return name in self._slices or name in self._tensors

    def keep_only(self, names: Collection[str]) -> None:
        """If the tensors are in memory, `take` will then free each once it has been packed."""
        if not self._is_mapped:
            self._tensors = {name: self._tensors[name] for name in names if name in self._tensors}

    def shape_of(self, name: str) -> Shape:
        return self._tensors[name].shape if name in self._tensors else ()

    def require(self, name: str) -> str:
        if name not in self:
            raise self.error(name, "is missing")
        return name

    def take(self, name: str, shape: Shape) -> Any:
        self.require(name)
        tensor = self._slices.pop(name) if name in self._slices else self._tensors[name]
        if tensor.shape != shape:
            raise self.error(name, f"has shape {tensor.shape}, but the settings imply {shape}")
        if self._is_mapped:
            self.taken += mapped_arrays(tensor)
        elif isinstance(self._tensors, dict):
            self._tensors.pop(name, None)
        return tensor

    def split(self, name: str, parts: Mapping[str, int], cols: Shape) -> None:
        """Makes ranges of a tensor's rows available under other names. `parts` has their sizes."""
        whole, first = self.take(name, (sum(parts.values()), *cols)), 0
        for part, rows in parts.items():
            self._slices[part] = whole[first : first + rows]
            first += rows

    def matrix(self, name: str, shape: Shape) -> QTensor:
        tensor = self.take(name, shape)
        if isinstance(tensor, QTensor):
            return tensor
        format = {"float32": "f32", "float16": "f16"}.get(tensor.dtype.name)
        if format is None:
            raise self.error(name, f"holds {tensor.dtype}, which fastq4 cannot use as weights")
        return QTensor.from_buffer(tensor, format, shape)  # a GPU can cache a QTensor's upload

    def floats(self, name: str, *shape: int) -> Floats:
        """A float32 copy of a norm's weights or a bias."""
        tensor = self.take(name, shape)
        if isinstance(tensor, QTensor) and tensor.format in FLOAT_FORMATS:
            return dequantize(tensor, backend="cpu")
        if not isinstance(tensor, np.ndarray) or tensor.dtype.kind != "f":
            raise self.error(name, "must hold floats")
        return tensor.astype(np.float32)

    def quantize(self, name: str, matrix: QTensor, format: str | None) -> QTensor:
        """A matrix that is already quantized stays as it is."""
        if matrix.format in FLOAT_FORMATS and format not in (None, matrix.format):
            return self.convert(name, quantize_to_fit, matrix, format)
        return matrix

    def prepare(self, name: str, matrix: QTensor, format: str | None) -> QTensor:
        """Quantizes a float matrix to `format`, and packs the result if that was asked for."""
        matrix = self.quantize(name, matrix, format)
        if not self._pack or matrix.format in FLOAT_FORMATS:  # packing does not speed up floats
            return matrix
        packed = matrix.pack()
        release_pages(matrix)
        return packed

    def convert(self, name: str, convert: Callable[..., QTensor], *arguments: Any) -> QTensor:
        try:
            return convert(*arguments)
        except ValueError as error:
            raise self.error(name, f"cannot be converted: {error}") from None

    def release_from(self, first: int) -> None:
        """Releases the file pages of `taken[first:]`, a second time.

        Reading a tensor makes the OS map up to 2 MB around it, including pages already released.
        """
        for tensor in self.taken[first:]:
            release_pages(tensor)

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}: the tensor {name!r} {problem}")
