"""Reads the bytes that a QTensor is to view, and the shape that is claimed for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import Array, Shape, lasting_array
from .._core.checks import integer


def read_shape(function: str, shape: Any) -> Shape:
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"{function}: shape must be (..., rows, cols), not {shape!r}")
    if len(shape) < 2:
        raise ValueError(f"{function}: shape must be (..., rows, cols), not {tuple(shape)}")
    return tuple(integer(function, "each length in shape", length, 0) for length in shape)


def bytes_of(function: str, name: str, data: Any) -> Array:
    """Flat uint8, which may be kept."""
    if isinstance(data, np.ndarray) or hasattr(data, "__dlpack__"):
        array = lasting_array(function, name, data)
    else:
        try:
            array = np.asarray(memoryview(data))
        except TypeError:
            raise TypeError(
                f"{function}: {name} must be an array, bytes or mmap, not {type(data).__name__}"
            ) from None
    if array.dtype.hasobject or not array.dtype.isnative:
        raise TypeError(f"{function}: {name} must be little-endian data, not {array.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError(
            f"{function}: {name} must be contiguous to be viewed; use np.ascontiguousarray"
        )
    return array.reshape(-1).view(np.uint8)
