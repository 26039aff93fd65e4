"""Drops the pages of the checkpoint files that transformers has mapped, as they are consumed.

transformers keeps each file mapped until the model is loaded, so the process would otherwise grow
by the size of the float model.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterable

_MADV_PAGEOUT = 21  # Linux 5.4. Unlike MADV_DONTNEED, it never discards a page that was written.
_STEP_BYTES = 16 << 20  # finding the maps takes a millisecond, so small tensors wait


class MappedFiles:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {os.fsencode(os.path.realpath(path)) for path in paths}
        self._consumed = 0

    def consumed(self, size: int) -> None:
        self._consumed += size
        if self._consumed < _STEP_BYTES or not self._paths or sys.platform != "linux":
            return
        self._consumed = 0
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            madvise = ctypes.CDLL(None).madvise
            for line in maps.read().splitlines():
                addresses, *_, path = line.split(maxsplit=5)
                if path in self._paths:
                    start, end = (int(address, 16) for address in addresses.split(b"-"))
                    madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT)
