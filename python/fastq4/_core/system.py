"""What the package needs from the operating system, where Python has no portable way to ask."""

import contextlib
import ctypes
import mmap
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path

_CLOSED_PIPE_ERRORS = (109, 232, 233)  # Windows's BROKEN_PIPE, NO_DATA and PIPE_NOT_CONNECTED
_SCAN_SECONDS = 10.0


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which Windows lacks because it has no `fork`."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def has_lost_reader(descriptor: int) -> bool:
    """Whether this is a pipe whose other end has been closed."""
    if sys.platform == "win32":
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        is_written = kernel32.WriteFile(handle, b"", 0, ctypes.byref(ctypes.c_uint32()), None)
        return not is_written and ctypes.get_last_error() in _CLOSED_PIPE_ERRORS
    else:
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def replace(source: Path, target: Path) -> None:
    """`os.replace`. On Windows it waits for virus scanners, which briefly hold each new file."""
    if sys.platform == "win32":
        deadline = time.monotonic() + _SCAN_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(0.05)
    os.replace(source, target)


def total_memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    else:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def drop_pages(pages: mmap.mmap, address: int, start: int, end: int) -> None:
    """Takes a part of a read-only file map, which is at `address`, out of the process's memory."""
    start -= start % mmap.PAGESIZE
    if sys.platform == "win32":  # this is what unlocking does to pages that are not locked
        first, size = ctypes.c_void_p(address + start), ctypes.c_size_t(end - start)
        ctypes.windll.kernel32.VirtualUnlock(first, size)
    else:
        with contextlib.suppress(OSError):  # fails if the pages are locked with mlock
            pages.madvise(mmap.MADV_DONTNEED, start, end - start)
