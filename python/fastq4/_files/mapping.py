"""Maps files into memory read-only, and drops their pages from memory after use."""

import contextlib
import errno
import mmap
import stat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._core.arrays import Array, owner_of
from .._tensor.qtensor import QTensor
from .errors import FileFormatError, file_error, printable


class _FileMap(mmap.mmap):
    """A read-only map that `load` made. Its pages can be dropped and read again from the file."""


class File(NamedTuple):
    path: Path
    data: Array  # uint8; the file is unmapped when the last view of this is freed

    def error(self, cause: str) -> FileFormatError:
        return file_error(self.path, cause)

    def truncated_error(self, what: str, end: int) -> FileFormatError:
        return self.error(
            f"the file is truncated or damaged: it has {self.data.size} bytes, "
            f"but {what} needs {end}"
        )


def map_file(path: Path) -> File:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe could block forever
        raise file_error(path, "this is not a regular file, so it cannot be mapped")
    if status.st_size == 0:
        raise file_error(path, "the file is empty")
    with path.open("rb") as stream:
        try:
            pages = _FileMap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:  # mmap's errors do not include the path
            if error.errno == errno.ENOMEM:
                cause = f"{path}: no address space is left to map its {status.st_size} bytes"
                raise MemoryError(printable(cause)) from None
            raise OSError(error.errno, error.strerror, str(path)) from None
    return File(path, np.frombuffer(pages, np.uint8))


def release_pages(tensor: object) -> None:
    """Drops a memory-mapped tensor's pages from memory. They are read again on the next use.

    It does nothing for a tensor that is not a view of a file that `load` mapped.
    """
    if isinstance(tensor, QTensor):
        for plane in (tensor._matrix.data, tensor._matrix.scales, tensor._matrix.biases):
            release_pages(plane)
        return
    if not (isinstance(tensor, np.ndarray) and tensor.size and hasattr(mmap, "MADV_DONTNEED")):
        return
    owner = owner_of(tensor)
    if not isinstance(owner, _FileMap):
        return

    first = tensor.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
    spans = [(length - 1) * step for length, step in zip(tensor.shape, tensor.strides, strict=True)]
    start = first + sum(span for span in spans if span < 0)
    end = first + sum(span for span in spans if span > 0) + tensor.itemsize
    start -= start % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # fails if the pages are locked with mlock
        owner.madvise(mmap.MADV_DONTNEED, start, end - start)
