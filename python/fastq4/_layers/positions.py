"""What a layer does to its queries and keys according to their positions.

Heads are `(seq, heads, dim)`. As in `rope`, `position` is the first row's, or one for each row.
"""

from typing import Any

import numpy as np

from .._core.arrays import Floats
from .._ops.call import begin
from .._ops.elementwise import multiply, rope, scale
from .._ops.quantize import dequantize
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


def apply_temperatures(layer: Layer, queries: Floats, position: Any) -> Floats:
    if layer.attn_temperatures is None:
        return queries
    call = begin("full_layer", None)
    table = call.floats("attn_temperatures", layer.attn_temperatures)
    positions = position if np.shape(position) else position + np.arange(len(queries))
    count = len(table)

    def check(positions: Any) -> None:
        if (last := positions.max(initial=-1)) >= count:
            raise ValueError(
                f"full_layer: x reaches position {last}, but attn_temperatures has only {count}"
            )

    call.check(check, positions)
    return multiply(queries, dequantize(table[:, None], positions)[:, None])
