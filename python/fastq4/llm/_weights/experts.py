"""Builds one layer's `Experts` from a checkpoint, in whichever layout it stores them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import Experts, QTensor
from ..._core.arrays import Floats, Shape
from ..._core.fallbacks import FLOAT_FORMATS
from ..._tensor import stacks
from .._config.config import Config
from .._config.expert_layouts import PARTS
from .source import TensorSource

_ALL = slice(None)


class ExpertsBuilder:
    """`prefix` begins the names of the layer's tensors."""

    def __init__(self, source: TensorSource, config: Config, prefix: str) -> None:
        assert config.mixture
        self._source, self._config, self._prefix = source, config, prefix
        self._mixture, layouts = config.mixture, config.names.expert_layouts
        stored = (each for each in layouts if prefix + each.weights["gate"].format(0) in source)
        self._layout = next(stored, layouts[0])
        self._router = prefix + self._layout.router

    def tensor_names(self) -> Iterator[str]:
        yield f"{self._router}.weight"
        if self._layout.biases:
            yield f"{self._router}.bias"
        for pattern in (*self._layout.weights.values(), *self._layout.biases.values()):
            yield from self._names(pattern)

    def build(self, format: str | None) -> Experts:
        source, mixture, layout = self._source, self._mixture, self._layout
        hidden, inner = self._config.hidden, mixture.intermediate
        # The router keeps its format, since a small error in its scores can choose another expert.
        parts: dict[str, Any] = {
            "router": source.matrix(f"{self._router}.weight", (mixture.experts, hidden))
        }
        if layout.biases:
            parts["router_bias"] = source.floats(f"{self._router}.bias", mixture.experts)

        if layout.is_fused:
            gate, up = np.s_[0::2, 1::2] if layout.is_interleaved else np.s_[:inner, inner:]
            parts |= self._read({"gate": gate, "up": up}, (2 * inner, hidden), format)
        else:
            for part in PARTS[:2]:
                parts |= self._read({part: _ALL}, (inner, hidden), format)
        parts |= self._read({"down": _ALL}, (hidden, inner), format)
        parts |= {"top_k": mixture.top_k, "normalize": mixture.normalize}
        return Experts(**parts, activation=self._config.activation)

    def _names(self, pattern: str) -> list[str]:
        """The names of a stack's tensors. A missing one is reported before any is converted."""
        count = self._mixture.experts if "{}" in pattern else 1
        return [self._source.require(self._prefix + pattern.format(e)) for e in range(count)]

    def _read(
        self, rows_of: dict[str, slice], shape: Shape, format: str | None
    ) -> dict[str, QTensor | Floats]:
        """Reads a stack whose matrices have `shape`, and gives each part its rows of them."""
        source, layout, count = self._source, self._layout, self._mixture.experts
        first = next(iter(rows_of))
        name, stack = self._read_stack(layout.weights[first], shape, format)
        parts: dict[str, QTensor | Floats] = {}
        for part, rows in rows_of.items():
            chosen = stack if rows is _ALL else stacks.rows_of_each(stack, rows)
            tall = stacks.reshape(chosen, (count * chosen.shape[1], shape[1]))
            parts[part] = stacks.reshape(source.prepare(name, tall, format), chosen.shape)
        if layout.biases:
            biases = source.floats(self._prefix + layout.biases[first], count, shape[0])
            parts |= {f"{part}_bias": biases[:, rows].copy() for part, rows in rows_of.items()}
        return parts

    def _read_stack(self, pattern: str, shape: Shape, format: str | None) -> tuple[str, QTensor]:
        """Also returns a name for errors."""
        source, count, names = self._source, self._mixture.experts, self._names(pattern)
        if "{}" in pattern:
            # Quantizing first avoids a copy of all the floats, but a stack has one i2_s scale.
            early = None if format == "i2_s" else format
            matrices = [source.quantize(name, source.matrix(name, shape), early) for name in names]
            return names[0], source.convert(names[0], stacks.stack, matrices)
        if self._layout.is_transposed:
            stored = source.matrix(names[0], (count, *shape[::-1]))
            return names[0], source.convert(names[0], _transpose, stored)
        return names[0], source.matrix(names[0], (count, *shape))


def _transpose(stack: QTensor) -> QTensor:
    if stack.format not in FLOAT_FORMATS:
        raise ValueError(f"it is stored transposed, so it must hold floats, not {stack.format}")
    elements = stack.data.view("u4" if stack.format == "f32" else "u2").swapaxes(1, 2)
    return QTensor.from_buffer(np.ascontiguousarray(elements), stack.format, elements.shape)
