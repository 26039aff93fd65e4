"""Maps files into memory read-only, and drops their pages from memory after use."""

import errno
import mmap
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._core.arrays import Array, owner_of
from .._core.system import drop_pages
from .._tensor.qtensor import QTensor
from .errors import printable


class _FileMap(mmap.mmap):
    """A read-only map that `load` made. Its pages can be dropped and read again from the file."""


def map_stream(path: Path, stream: BinaryIO) -> Array:
    """Returns the whole file as uint8. It is unmapped when the last view of that is freed."""
    try:
        pages = _FileMap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:  # mmap's errors do not include the path
        if error.errno == errno.ENOMEM:
            cause = f"{path}: no address space is left to map its {path.stat().st_size} bytes"
            raise MemoryError(printable(cause)) from None
        hint = "; this file system may need mmap=False" if error.errno == errno.ENODEV else ""
        raise OSError(error.errno, f"{error.strerror}{hint}", str(path)) from None
    return np.frombuffer(pages, np.uint8)


def is_mapped(array: Array) -> bool:
    """Whether it is a view of a file that `load` mapped."""
    return isinstance(owner_of(array), _FileMap)


def mapped_arrays(tensor: QTensor | Array) -> list[Array]:
    """Those of its arrays that are mapped. A converted layer has few or none."""
    if not isinstance(tensor, QTensor):
        return [tensor] if is_mapped(tensor) else []
    planes = (tensor._matrix.data, tensor._matrix.scales, tensor._matrix.biases)
    return [plane for plane in planes if plane is not None and is_mapped(plane)]


def release_pages(tensor: object) -> None:
    """Drops a memory-mapped tensor's pages from memory. They are read again on the next use.

    It does nothing for a tensor that is not a view of a file that `load` mapped. That includes
    tensors loaded with `mmap=False`, whose memory is the only copy.
    """
    if isinstance(tensor, QTensor):
        for plane in mapped_arrays(tensor):
            release_pages(plane)
        return
    if not (isinstance(tensor, np.ndarray) and tensor.size):
        return
    owner = owner_of(tensor)
    if not isinstance(owner, _FileMap):
        return

    address = np.frombuffer(owner, np.uint8).ctypes.data
    first = tensor.ctypes.data - address
    spans = [(length - 1) * step for length, step in zip(tensor.shape, tensor.strides, strict=True)]
    start = first + sum(span for span in spans if span < 0)
    end = first + sum(span for span in spans if span > 0) + tensor.itemsize
    drop_pages(owner, address, start, end)
