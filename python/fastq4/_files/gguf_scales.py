"""The factor of an NVFP4 tensor `NAME.weight`, which GGUF stores as the tensor `NAME.scale`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import Array, Shape
from .._tensor.qtensor import QTensor
from .checkpoint import Entry, RawTensor
from .errors import quoted


def _scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


class _ScaledTensor(NamedTuple):
    path: Path
    format: str
    shape: Shape
    nbytes: int
    weight: RawTensor
    scale: RawTensor

    def view(self) -> QTensor:
        if self.scale.format not in ("f32", "f16", "bf16"):
            raise ValueError(f"its scale is {self.scale.format}, but must hold floats")
        shape = (1,) * (2 - len(self.shape)) + self.shape
        scale = self.scale.array()
        if scale.size != 1 and scale.shape != shape[:-2]:
            raise ValueError(f"its scale has shape {scale.shape}, not one value for each matrix")
        return QTensor.from_buffer(self.weight.data, self.format, shape, scale=scale)


def join_scales(raw: Mapping[str, RawTensor]) -> dict[str, Entry]:
    """The scale leaves the list, so that a program that converts every tensor applies it once."""
    entries: dict[str, Entry] = dict(raw)
    for name, weight in raw.items():
        scale = raw.get(_scale_name(name))
        if weight.format == "nvfp4" and scale is not None:
            nbytes = (weight.nbytes or 0) + (scale.nbytes or 0)
            entries[name] = _ScaledTensor(*weight[:3], nbytes, weight, scale)
            entries.pop(_scale_name(name), None)
    return entries


def split_scales(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors for `save` to write: these, and after each that has factors, its scale."""
    written = {}
    for name, w in tensors.items():
        written[name] = w
        if isinstance(name, str) and _is_nvfp4(w) and w.scales is not None and w.scales.size:
            sibling = _scale_name(name)
            twin = name.removesuffix(".weight") if name.endswith(".weight") else f"{name}.weight"
            if sibling in tensors or _is_nvfp4(tensors.get(twin)):
                raise ValueError(
                    f"save: the scale of tensor {quoted(name)} needs the name {quoted(sibling)}, "
                    f"which clashes with {quoted(sibling if sibling in tensors else twin)}"
                )
            written[sibling] = _scale_of_each_matrix(name, w.scales)
    return written


def _is_nvfp4(tensor: object) -> bool:
    return isinstance(tensor, QTensor) and tensor.format == "nvfp4"


def _scale_of_each_matrix(name: str, factors: Array) -> Array:
    scales, divisors = factors[..., 0], factors[..., 1]
    quotients = scales / divisors
    if (np.abs(np.frexp(divisors)[0]) != 0.5).any():  # only a power of two has an exact inverse
        problem = "is divided by a factor, but GGUF can only multiply, which rounds differently"
    elif (quotients != quotients[..., :1]).any():
        problem = "has different factors in its rows, but GGUF has one for each matrix"
    else:
        return np.atleast_1d(quotients[..., 0])
    raise ValueError(
        f"save: tensor {quoted(name)} {problem}; give it a new scale= with QTensor.from_buffer, "
        'or convert it, as with fastq4.quantize(w, "q8_0")'
    )
