"""Splits a tensor's blocks into fields and codes, for the NumPy decoders."""

from typing import Any

import numpy as np

from .._core.arrays import Array
from .._tensor.qtensor import QTensor


def floats(array: Any) -> Array:
    """Converts to float32. The input is float32, float16, bfloat16, or bfloat16's bits."""
    if array.dtype.kind == "f":
        return np.asarray(array, np.float32)
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def fields(w: QTensor, *sizes: int) -> list[Array]:
    """Splits the blocks into fields of these byte sizes. Each has the shape (blocks, size)."""
    return np.split(w.data.reshape(-1, sum(sizes)), np.cumsum(sizes[:-1]), axis=1)


def f16(field: Array) -> Array:
    return floats(field.copy().view(np.float16))


def unpack(field: Array, bits: int, span: int) -> Array:
    """Unpacks codes of `bits` bits, in ggml's order: a run of `span` bytes holds `span` consecutive
    codes in the lowest bits of its bytes, the next `span` codes in the next bits, and so on."""
    blocks, size = field.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = field.reshape(blocks, size // span, 1, span) >> shifts & (1 << bits) - 1
    return codes.reshape(blocks, size * 8 // bits).view(np.int8)


def per_weight(per_group: Array, group_size: int) -> Array:
    return np.repeat(per_group, group_size, axis=1)
