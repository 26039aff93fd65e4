"""The compiler, the cache and the sanitizers, as the rig's builds share them."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
CACHE = ROOT / "build" / "emulation"
CLANG = "clang++-19"

# Clang's instrumentation works with GCC's runtimes, less the checks that those lack or that would
# have to know about fibers.
SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
SANITIZER_FLAGS = [
    "-g1",
    "-gdwarf-4",
    "-fsanitize=address,undefined",
    "-fno-sanitize=function,vptr",
    "-fno-sanitize-recover=all",
    "-fsanitize-address-use-after-return=never",
] * SANITIZED


class ToolError(Exception):
    """A tool failed. The message is what it printed."""


def run(*command, input=None):
    """What a tool prints. It runs without the sanitizers that this process may have."""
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
    """Keeps other threads and processes from building `path` at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not, if a forked child has it too
