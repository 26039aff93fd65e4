"""What the tests do differently on each operating system."""

import ctypes
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ON_WINDOWS = sys.platform == "win32"
ON_WINE = ON_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")

CAN_REPLACE_MAPPED_FILES = not ON_WINDOWS

needs_fork = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no fork")


def only_on_windows(test):
    """Leaves the test out elsewhere. A skip would fail under --no-skips."""
    return test if ON_WINDOWS else None


def except_on_windows(reason):
    return pytest.mark.skipif(ON_WINDOWS, reason=reason)


def compiler(name):
    """The command for `cc` or `c++`."""
    if ON_WINDOWS and not ON_WINE and find_spec("ziglang"):  # Zig does not run under Wine 8
        return [sys.executable, "-m", "ziglang", name, "-target", "x86_64-windows-gnu"]
    return [shutil.which(name) or pytest.skip(f"needs {name}")]


def symlink(link, target):
    try:
        link.symlink_to(target)
    except OSError:
        if not ON_WINDOWS:
            raise
    if not link.is_symlink():
        pytest.skip("Windows makes symbolic links only in Developer Mode, and Wine never")


def special_file(folder):
    """A path that exists, and is neither a regular file nor a folder."""
    if ON_WINDOWS:
        return Path(os.devnull)
    os.mkfifo(folder / "pipe")
    return folder / "pipe"


def is_open(path):
    """Whether this process has the file open."""
    if ON_WINDOWS:
        try:
            os.rename(path, path)
        except PermissionError:
            return True
        return False
    for descriptor in os.listdir("/dev/fd"):
        try:
            if os.path.samestat(os.fstat(int(descriptor)), os.stat(path)):
                return True
        except OSError:  # the descriptor that listed the folder
            continue
    return False


def forbid_access(address, size):
    address, size = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if ON_WINDOWS:
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


# Source code for a child process.
PEAK_BYTES = """
        import sys
        def peak_bytes():
            if sys.platform == "win32":
                import psutil
                return psutil.Process().memory_info().peak_wset
            if sys.platform == "linux":  # where ru_maxrss starts from the parent's
                return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
            import resource
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
"""
