"""`Recipe`: the checked options of `quantize_` and `Fastq4Config`, and each layer's format."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._calibration import quantize
from .._core.arrays import Shape
from .._core.checks import choice
from .._core.fallbacks import FALLBACKS, FLOAT_FORMATS, head_format
from .._core.formats import Scaling, find_writable_format
from .._ops.products import ROUNDINGS
from .._tensor.qtensor import QTensor
from .._tensor.stacks import reshape
from .._tensor.stored import header_of
from ._operands import LayerWeights

KINDS = ("linear", "conv1d", "embedding", "experts")

_SMALLEST_GROUP = 32


class Recipe:
    """`function` is the name that errors give."""

    def __init__(
        self,
        function: str,
        format: str,
        *,
        group_size: int | None,
        embedding_format: str | None,
        precision: str,
        pack: bool,
        skip: str | Iterable[str],
        include: str | Iterable[str],
        fallback: bool,
    ) -> None:
        self.function, self.precision, self.pack = function, precision, pack
        self.skip = self._names("skip", skip)
        self.include = self._names("include", KINDS if include == "all" else include)
        for kind in self.include:
            choice(function, "include", kind, dict.fromkeys(KINDS, True))
        choice(function, "precision", precision, ROUNDINGS)

        main = self._sample(format, group_size)
        if embedding_format is None:
            embedding_format = head_format(main.format)
        table = self._sample(embedding_format, group_size if embedding_format == format else None)
        # For other layers and for embeddings, the formats to try in turn.
        self._samples = [
            [first, self._fallback(first)] if fallback else [first] for first in (main, table)
        ]

    def _names(self, argument: str, value: Any) -> list[str]:
        if not isinstance(value, Iterable):
            raise TypeError(
                f"{self.function}: {argument} must be a name or a list of names, not {value!r}"
            )
        names = [value] if isinstance(value, str) else list(value)
        for name in names:
            if not isinstance(name, str):
                found = type(name).__name__
                raise TypeError(f"{self.function}: {argument} must hold names, not a {found}")
        return names

    def _sample(self, format: Any, group_size: int | None) -> QTensor:
        """Quantizes a matrix with no rows, which checks the arguments and gives the block size."""
        find_writable_format(self.function, format)
        try:
            return quantize(np.empty((0, 256), np.float32), format, group_size=group_size)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("quantize:", f"{self.function}:")) from None

    def _fallback(self, sample: QTensor) -> QTensor:
        if sample._format.scaling is Scaling.GROUP:
            return self._sample(sample.format, _SMALLEST_GROUP)
        return self._sample(FALLBACKS.get(sample.format, sample.format), None)

    def _choose(self, cols: int, is_table: bool) -> QTensor:
        """The first format that fits, or else the last."""
        samples = self._samples[is_table]
        return next((each for each in samples if not cols % (each.group_size or 1)), samples[-1])

    def why_unfit(self, cols: int, is_table: bool) -> str | None:
        sample = self._choose(cols, is_table)
        if cols % (block := sample.group_size or 1):
            return f"it has {cols} input features, but {sample.format} needs a multiple of {block}"
        return None

    def quantize(self, layer: str, values: Any, is_table: bool) -> QTensor:
        sample = self._choose(values.shape[-1], is_table)
        try:
            return quantize_like(values, sample)
        except ValueError as error:
            cause = str(error).removeprefix("quantize: ")
            raise ValueError(f"{self.function}: in layer {layer!r}, {cause}") from None

    def layer_weights(self, w: QTensor) -> LayerWeights:
        """A stack becomes one tall matrix."""
        w = reshape(w, as_matrix(w.shape))
        return LayerWeights.of(w.pack() if self.pack else w)

    def meta_weights(self, shape: Shape, is_table: bool) -> LayerWeights:
        sample = self._choose(shape[-1], is_table)
        return LayerWeights(None, header_of(sample._matrix, as_matrix(shape), None), self.pack)


def as_matrix(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def quantize_like(values: Any, sample: QTensor) -> QTensor:
    has_groups = sample._format.scaling is Scaling.GROUP
    return quantize(values, sample.format, group_size=sample.group_size if has_groups else None)


def is_float(w: QTensor) -> bool:
    return w.format in FLOAT_FORMATS or w.format == "f64"
