"""What a layer does to its queries and keys according to their positions.

Heads are `(seq, heads, dim)`. As in `rope`, `position` is the first row's, or one for each row.
"""

from typing import Any, cast

import numpy as np

from .._compiler.traced import Inputs, Traced, read_view
from .._core.arrays import FLOAT32, Array, Floats
from .._ops.elementwise import multiply, rope, scale
from .._ops.rows import concatenate
from .layer import Layer


def rotate(layer: Layer, heads: Floats, position: Any) -> Floats:
    if layer.rope_dim == 0:
        return heads
    part, base, factors = heads[..., : layer.rope_dim], layer.rope_base, layer.rope_factors
    part = rope(part, position, base=base, style=layer.rope_style, freq_factors=factors)
    if layer.rope_amplitude != 1:
        part = scale(part, layer.rope_amplitude)
    return part if part.shape == heads.shape else concatenate([part, heads[..., layer.rope_dim :]])


def apply_temperature(layer: Layer, queries: Floats, position: Any) -> Floats:
    """No step takes a logarithm, so NumPy computes the factors before each run of the program."""
    factor, length, rows = layer.temperature_scale, layer.temperature_length, len(queries)
    if not factor:
        return queries
    offsets = 0 if np.shape(position) else np.arange(rows)

    def fetch(inputs: Inputs) -> Array:
        periods = (read_view(position, inputs) + offsets) // length
        return np.asarray(1 + factor * np.log1p(periods), FLOAT32)

    buffers = cast(Traced, queries).buffers
    return multiply(
        queries, cast(Floats, buffers.fetched(fetch, (rows, 1, 1), FLOAT32, [position]))
    )
