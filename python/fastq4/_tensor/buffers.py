"""Checks the arguments that a QTensor is built from: its bytes, shape and group size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import Array, Shape, array_to_keep
from .._core.checks import integer
from .._core.formats import GROUP_SIZES


def read_shape(function: str, shape: Any) -> Shape:
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"{function}: shape must be (..., rows, cols), not {shape!r}")
    if len(shape) < 2:
        raise ValueError(f"{function}: shape must be (..., rows, cols), not {tuple(shape)}")
    return tuple(integer(function, "each length in shape", length, 0) for length in shape)


def bytes_of(function: str, name: str, data: Any) -> Array:
    """The bytes of `data` as a flat uint8 array that is safe to keep after the call."""
    if isinstance(data, np.ndarray) or hasattr(data, "__dlpack__"):
        array = array_to_keep(function, name, data)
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


def read_group_size(function: str, group_size: object) -> int:
    size = integer(function, "group_size", group_size, 0)
    if size not in GROUP_SIZES:
        raise ValueError(f"{function}: group_size must be 32, 64 or 128, not {size}")
    return size
