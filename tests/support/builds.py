"""Runs compilers for the test rigs, which are built on first use and cached in build/emulation."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys

from . import ROOT

CACHE = ROOT / "build" / "emulation"
# Whether this process runs under ASan.
SANITIZED = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "__asan_init")


class ToolError(Exception):
    """A tool failed. The message is its output."""


def run(*command, input=None):
    """Returns a tool's output. The tool does not inherit this process's sanitizer runtime."""
    done = subprocess.run(
        [str(word) for word in command],
        input=input,
        env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode != 0:
        raise ToolError(done.stderr + done.stdout)
    return done.stdout


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@contextlib.contextmanager
def locked(path):
    """Stops other threads and processes from building `path` at the same time."""
    import fcntl  # not on Windows, where no rig is built

    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing the file would not release the lock if a forked child has it open too.
            fcntl.flock(file, fcntl.LOCK_UN)


def cmake_project(name, source, options):
    """Brings a CMake build up to date, and returns its folder. Each set of options has its own."""
    folder = CACHE / f"{name}-{digest(source, options)}"
    with locked(folder):
        if not (folder / "build.ninja").exists():
            run("cmake", "-G", "Ninja", "-S", source, "-B", folder, *options)
        run("cmake", "--build", folder, "--", "--quiet")
    return folder
