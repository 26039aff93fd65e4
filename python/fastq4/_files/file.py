"""Access to a model file's bytes, either through a memory map or by reading them into memory."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np

from .._core.arrays import Array, aligned_empty, owner_of
from .errors import FileFormatError, file_error, printable
from .mapping import map_stream

_READ_BYTES = 64 << 20  # Python handles Ctrl-C between reads


class File:
    """A file's path and size, with the errors that the readers raise about it."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size

    def read(self, start: int, end: int) -> Array:
        """Returns bytes `start` to `end` as read-only uint8. Like a slice, it stops at `size`."""
        raise NotImplementedError

    def error(self, cause: str) -> FileFormatError:
        return file_error(self.path, cause)

    def truncated_error(self, what: str, end: int) -> FileFormatError:
        return self.error(
            f"the file is truncated or damaged: it has {self.size} bytes, but {what} needs {end}"
        )


class ArrayFile(File):
    """A file whose bytes are in an array, usually a memory map. `read` returns views."""

    def __init__(self, path: Path, data: Array) -> None:
        super().__init__(path, data.size)
        self._data = data

    def read(self, start: int, end: int) -> Array:
        return self._data[start:end]


class _StreamFile(File):
    """An open file. Each `read` gets its own allocation, so tensors are freed one by one."""

    def __init__(self, path: Path, stream: BufferedReader) -> None:
        self._stream, self._opened = stream, os.fstat(stream.fileno())
        super().__init__(path, self._opened.st_size)

    def read(self, start: int, end: int) -> Array:
        start, end = min(start, self.size), min(end, self.size)
        try:
            data = aligned_empty((end - start,), np.uint8)
        except MemoryError:
            cause = f"{self.path}: there is not enough memory to read it; try mmap=True"
            raise MemoryError(printable(cause)) from None
        try:
            self._stream.seek(start)
            for first in range(0, data.size, _READ_BYTES):
                part = data[first : first + _READ_BYTES]
                if self._stream.readinto(part.data) < part.size:
                    raise self._changed_error()
        except OSError as error:  # errors from reading do not include the path
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        for array in (data, owner_of(data)):
            assert isinstance(array, np.ndarray)
            array.flags.writeable = False
        return data

    def check_unchanged(self) -> None:
        """Raises if the file was written to, since the reads could then mix old and new bytes."""
        now = os.fstat(self._stream.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._opened.st_mtime_ns):
            raise self._changed_error()

    def _changed_error(self) -> FileFormatError:
        return self.error("the file changed while it was being read")


OpenFile = Callable[[Path], File]


@contextlib.contextmanager
def opening_files(*, mmap: bool) -> Iterator[OpenFile]:
    """Yields a function that opens files. What was read from them stays valid after the block."""
    unmapped: list[_StreamFile] = []

    def open_file(path: Path) -> File:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could block forever
            raise file_error(path, "this is not a regular file")
        if status.st_size == 0:
            raise file_error(path, "the file is empty")
        if mmap:
            with path.open("rb") as stream:
                return ArrayFile(path, map_stream(path, stream))
        unmapped.append(_StreamFile(path, streams.enter_context(path.open("rb"))))
        return unmapped[-1]

    with contextlib.ExitStack() as streams:
        yield open_file
        for file in unmapped:
            file.check_unchanged()
