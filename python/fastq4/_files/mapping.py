"""Read-only memory maps of files, and the release of their pages."""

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
    """Marks a map as ours: its pages can be dropped, since the file has the same bytes."""


class File(NamedTuple):
    path: Path
    data: Array  # uint8; the map closes with its last view

    def error(self, cause: str) -> FileFormatError:
        return file_error(self.path, cause)

    def cut_off(self, what: str, end: int) -> FileFormatError:
        return self.error(
            f"the file is cut off or damaged: it has {self.data.size} bytes, but {what} needs {end}"
        )


def map_file(path: Path) -> File:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe could wait for ever
        raise file_error(path, "this is not a regular file, so it cannot be mapped")
    if status.st_size == 0:
        raise file_error(path, "the file is empty")
    with path.open("rb") as stream:
        try:
            pages = _FileMap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:  # which names no file
            if error.errno == errno.ENOMEM:
                cause = f"{path}: no address space is left to map its {status.st_size} bytes"
                raise MemoryError(printable(cause)) from None
            raise OSError(error.errno, error.strerror, str(path)) from None
    return File(path, np.frombuffer(pages, np.uint8))


def release_pages(tensor: object) -> None:
    """Drops the resident pages behind a loaded tensor; using it again reads them back.

    Anything that is not a view of a file from `load` is left alone.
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
    with contextlib.suppress(OSError):  # locked pages stay
        owner.madvise(mmap.MADV_DONTNEED, start, end - start)
