"""Converts arguments to arrays that the native code can read, and checks `out`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .dlpack import can_move, from_dlpack
from .formats import BFLOAT16_BITS, DENSE_FORMATS, is_float, type_letter

Array = NDArray[Any]
Floats = NDArray[np.float32]
Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
INT64 = np.dtype(np.int64)
INT8 = np.dtype(np.int8)


def as_array(function: str, name: str, value: Any) -> Array:
    """`value` as a plain NumPy array: a view if it is an array or a tensor, or else a copy."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        raise TypeError(f"{function}: {name} must be an array, not a {type(value).__name__}")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return from_dlpack(value)
        return np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as cause:
        error = ValueError if isinstance(cause, ValueError) else TypeError
        is_list = isinstance(value, list | tuple) and any(map(can_move, value))
        hint = "; join its tensors with torch.stack" if is_list else ""
        raise error(f"{function}: {name} cannot be read as an array: {cause}{hint}") from cause


def array_to_keep(function: str, name: str, value: Any) -> Array:
    """Like `as_array`, for an array that outlives the call. Copies memory that could move."""
    array = as_array(function, name, value)
    return aligned_copy(array) if can_move(value) else array


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def owner_of(array: Array) -> object:
    """The object that owns a view's memory, such as an array, an mmap or bytes."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        if isinstance(owner, np.ndarray) and owner.flags.owndata:
            break
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


def unbroadcast(array: Any) -> Any:
    """Undoes `np.broadcast_to`: returns a view in which each axis with stride 0 has length 1."""
    strides = array.strides
    return array[tuple(slice(None if step else 1) for step in strides)] if 0 in strides else array


def clean(array: Array, dtype: DTypeLike) -> Array:
    """Returns `array` as contiguous, aligned `dtype`. Copies only if it is not that already."""
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    if array.dtype == BFLOAT16_BITS and dtype != BFLOAT16_BITS:
        widened = np.array(array.view(np.uint16), np.uint32, order="C")
        widened <<= np.uint32(16)
        return widened.view(np.float32).astype(dtype, copy=False)
    return np.array(array, dtype, order="C")


def _describe(value: Any, dtype: np.dtype[Any]) -> str:
    is_opaque = dtype.kind in "OSU" and not isinstance(value, np.ndarray)
    return type(value).__name__ if is_opaque else str(dtype)


def check_real(function: str, name: str, value: Any, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "iub" and not is_float(dtype):
        raise TypeError(f"{function}: {name} must hold real numbers, not {_describe(value, dtype)}")


def check_integers(function: str, name: str, value: Any, array: Any) -> None:
    if array.dtype == np.uint64 and isinstance(array, np.ndarray) and (array >> 63).any():
        raise ValueError(f"{function}: {name} holds {array.max()}, which does not fit int64")
    if array.dtype.kind in "iu" or (array.size == 0 and isinstance(value, list | tuple | range)):
        return
    if type(value) is int:
        raise ValueError(f"{function}: {name} is {value}, which does not fit int64")
    raise TypeError(f"{function}: {name} must hold integers, not {_describe(value, array.dtype)}")


def check_weight_dtype(function: str, name: str, value: Any, dtype: np.dtype[Any]) -> None:
    if dtype == np.uint8 or isinstance(value, bytes | bytearray):
        raise TypeError(
            f"{function}: {name} is raw bytes, and several formats have the same size; wrap it as "
            f'fastq4.QTensor.from_buffer({name}, "q4_0", (rows, cols)), naming its format'
        )
    if not is_float(dtype):
        raise TypeError(
            f"{function}: {name} must be a QTensor or a float array, not {_describe(value, dtype)}"
        )


def dense_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which the kernels read float weights of `dtype`."""
    if type_letter(dtype) not in DENSE_FORMATS:
        return FLOAT32
    return dtype if dtype.isnative else dtype.newbyteorder()


def aligned_empty(shape: Shape, dtype: DTypeLike) -> Array:
    """Like `np.empty`, but aligned to a cache line. NumPy requests huge pages for large arrays."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _overlaps(a: Array, b: Array) -> bool:
    if not np.may_share_memory(a, b):
        return False
    try:
        return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
    except RuntimeError:  # the exact test gave up, so assume the worst
        return True


def _is_same_view(a: Array, b: Array) -> bool:
    return a is b or a.__array_interface__ == b.__array_interface__


def check_out(
    function: str,
    out: object,
    shape: Shape,
    inputs: Iterable[tuple[str, Array]],
    may_be: tuple[str, ...] = (),
) -> None:
    """Checks that a kernel can write `out`. It must overlap no input, except that it may be the
    same view as one named in `may_be`."""
    if not isinstance(out, np.ndarray) or out.dtype != FLOAT32:
        found = out.dtype if isinstance(out, np.ndarray) else type(out).__name__
        is_tensor = hasattr(out, "__dlpack__") and not isinstance(out, np.ndarray)
        hint = "; pass a view of it, such as out.numpy()" if is_tensor else ""
        raise TypeError(f"{function}: out must be a float32 NumPy array, not {found}{hint}")
    if out.shape != shape:
        raise ValueError(f"{function}: out has shape {out.shape}, but the result has {shape}")
    flags = out.flags
    if not (flags.c_contiguous and flags.aligned):
        raise ValueError(f"{function}: out must be contiguous and aligned")
    if not flags.writeable:
        raise ValueError(f"{function}: out is read-only")
    for name, array in inputs:
        if _overlaps(out, array) and not (name in may_be and _is_same_view(out, array)):
            raise ValueError(f"{function}: out overlaps {name}")
