"""Checks the arguments that a QTensor is built from: its bytes, shape, group size and scales."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import FLOAT32, Array, Shape, array_to_keep, clean
from .._core.checks import integer
from .._core.formats import DEFAULT_GROUP_SIZE, GROUP_SIZES, Format, Scaling, is_float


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


def optional_group_size(function: str, format: Format, group_size: object) -> int:
    """Reads an argument that may be `None`. The result is 0 if the format has no such setting."""
    if format.scaling is Scaling.GROUP:
        return read_group_size(function, DEFAULT_GROUP_SIZE if group_size is None else group_size)
    if group_size is not None:
        raise ValueError(
            f"{function}: group_size is for the affine formats, nf4 and fp4, not {format.name}"
        )
    return 0


def _read_floats(function: str, name: str, values: Any) -> Array:
    array = array_to_keep(function, name, values)
    if not (is_float(array.dtype) or array.dtype.kind == "i"):
        raise TypeError(f"{function}: {name} must hold floats, not {array.dtype}")
    if array.dtype == FLOAT32 and array.flags.c_contiguous:
        return array  # which may be unaligned
    with np.errstate(over="ignore"):
        return clean(array.reshape(-1), FLOAT32).reshape(array.shape)


def read_group_scales(function: str, scales: Any, shape: Shape, group_size: int) -> Array:
    """Returns float32 `(rows, groups)`, from an array in the tensor's shape or a flat one."""
    wanted = (*shape[:-1], shape[-1] // group_size)
    array = None if scales is None else _read_floats(function, "scale", scales)
    if array is None or array.shape not in (wanted, (math.prod(wanted),)):
        raise ValueError(
            f"{function}: scale must have the shape {wanted} or be flat, with one value for each "
            f"{group_size} weights, but it is {None if array is None else array.shape}"
        )
    return array.reshape(math.prod(shape[:-1]), wanted[-1])


def read_row_factors(function: str, scale: Any, divisor: Any, shape: Shape) -> Array | None:
    """Returns float32 `(rows, 2)`, from values for the tensor, each expert or each row."""
    if scale is None and divisor is None:
        return None
    factors = np.ones((*shape[:-1], 2), np.float32)
    for column, (name, given) in enumerate({"scale": scale, "divisor": divisor}.items()):
        if given is None:
            continue
        values = _read_floats(function, name, given)
        if values.size != 1 and values.shape not in (shape[:-2], shape[:-1]):
            raise ValueError(
                f"{function}: {name} has shape {values.shape}, but weights of shape {shape} need "
                "one value, one for each matrix or one for each row"
            )
        if not np.isfinite(values).all() or (name == "divisor" and not values.all()):
            raise ValueError(f"{function}: {name} must be finite" + ", and not 0" * column)
        factors[..., column].T[...] = values.reshape(()) if values.size == 1 else values.T
    return factors.reshape(-1, 2)
