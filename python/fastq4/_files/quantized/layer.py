"""`Layer`, the entry for a quantized layer that a file stores as several tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._core.arrays import FLOAT32, Array, Floats, Shape, clean
from ..._tensor.qtensor import QTensor
from ..checkpoint import RawTensor, StoredTensor
from ..mapping import is_mapped, release_pages

Names = Mapping[str, StoredTensor]

FLOATS = ("f16", "bf16", "f32")


class Parts(dict[str, RawTensor]):
    """A layer's tensors, by the ends of their names. The one that holds the codes is first."""

    def array(self, name: str, formats: Collection[str], shape: Shape | None = None) -> Array:
        """Views a part, after checking its type and shape. FP8 is given as its bits."""
        if name not in self:
            raise ValueError(f"it has no {name}")
        part = self[name]
        if part.format not in formats:
            raise ValueError(f"its {name} must be {' or '.join(formats)}, not {part.format}")
        if shape is not None and part.shape != shape:
            raise ValueError(f"its {name} has shape {part.shape}, but must have {shape}")
        return part.data.reshape(part.shape) if part.format.startswith("f8") else part.array()

    def matrix(self, name: str, formats: Collection[str]) -> Array:
        array = self.array(name, formats)
        if array.ndim != 2 or not array.size:
            raise ValueError(f"its {name} has shape {array.shape}, but must be a matrix")
        return array

    def floats(self, name: str, *sizes: int) -> Floats:
        """A flat float32 copy of a small part, which must have one of these numbers of values."""
        array = self.array(name, FLOATS).reshape(-1)
        if array.size not in sizes:
            wanted = " or ".join(map(str, sorted(set(sizes))))
            raise ValueError(f"its {name} has {array.size} values, but must have {wanted}")
        return np.array(clean(array, FLOAT32))


class Plan(NamedTuple):
    """What a layer's checked parts will become. Only `convert` reads its codes."""

    format: str
    shape: Shape
    convert: Callable[[], QTensor]


class Found(NamedTuple):
    """A layer that was recognized from its tensors' names, which are `prefix` and a suffix."""

    name: str
    method: str
    prefix: str
    suffixes: Sequence[str]  # those that the file lacks are skipped
    plan: Callable[[Parts], Plan]  # raises ValueError if fastq4 cannot use the layer


class Layer:
    """The `Entry` for a quantized layer. If it is unusable, its format is the method's name."""

    def __init__(self, method: str, parts: Parts, plan: Callable[[Parts], Plan]) -> None:
        self._method, self._parts, self._make_plan = method, parts, plan
        self._codes = next(iter(parts.values()))

    @functools.cached_property
    def _summary(self) -> tuple[str, Shape]:
        try:
            return self._make_plan(self._parts)[:2]
        except (TypeError, ValueError):
            return self._method, self._codes.shape

    @property
    def path(self) -> Path:
        return self._codes.path

    @property
    def format(self) -> str:
        return self._summary[0]

    @property
    def shape(self) -> Shape:
        return self._summary[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes or 0 for part in self._parts.values())

    @property
    def is_mapped(self) -> bool:
        return is_mapped(self._codes.data)

    def check(self) -> None:
        self._make_plan(self._parts)

    def view(self) -> QTensor:
        tensor = self._make_plan(self._parts).convert()
        for part in self._parts.values():  # so that the file and its conversion do not add up
            release_pages(part.data)
        return tensor


def prefixes(tensors: Names, *suffixes: str) -> list[str]:
    """Each `LAYER.` for which there is a tensor with one of the suffixes."""
    names = (name.rpartition(".") for name in tensors)
    return list(dict.fromkeys(layer + dot for layer, dot, end in names if dot and end in suffixes))
