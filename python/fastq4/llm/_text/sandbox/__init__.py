"""Runs chat templates and tokenizers in a child process, within limits of time and memory.

Both are programs from a download. A template can loop or allocate without end, and so can the
regular expressions and normalizers of a tokenizer, which run in native code that nothing can
interrupt. Only a process can be stopped whatever it is doing.

The other files of this folder run in the child. They import nothing from fastq4, so the child
starts without NumPy or the kernels.
"""

import atexit
import contextlib
import functools
import json
import operator
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent

# The child is kept from the terminal, whose Ctrl-C is for the parent.
if sys.platform == "win32":
    _DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NO_WINDOW}
    _OUT_OF_TIME = 1  # the child's exit status
else:
    _DETACHED: dict[str, Any] = {"start_new_session": True}
    _OUT_OF_TIME = -signal.SIGPROF

# Each child that has not been waited for, and its owner.
_CHILDREN: "dict[subprocess.Popen[bytes], weakref.ref[Sandbox]]" = {}


class SandboxError(Exception):
    """The object in the child raised an exception, or went past a limit."""


class Sandbox:
    """An instance of the class `name` in this folder's `module`, which lives in a child process.

    Arguments and results travel as JSON. After a call that was interrupted or went past a limit,
    and after a `fork`, the next call starts a new child.
    """

    _child: "subprocess.Popen[bytes] | None"

    def __init__(
        self, module: str, name: str, arguments: dict[str, Any], *, seconds: float, memory: int
    ) -> None:
        """`seconds` is the CPU time that the constructor may take. `memory` is in bytes."""
        self._setup = {
            "file": str(_FOLDER / f"{module}.py"),
            "name": name,
            "arguments": arguments,
            "seconds": seconds,
            "memory": memory,
        }
        self._memory = memory
        self._reset()

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            try:
                if self._child is None:
                    self._start()
                return self._ask({"method": method, "arguments": arguments, "seconds": seconds})
            except BaseException:  # after Ctrl-C, the child may still be working on this request
                self.close()
                raise

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            _stop(child)

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._child = None

    def _start(self) -> None:
        if getattr(sys, "frozen", False):  # sys.executable would be the application itself
            raise RuntimeError("tokenizers and chat templates need a Python interpreter to run in")
        for orphan, owner in _CHILDREN.copy().items():
            if owner() is None:
                _stop(orphan)
        child = subprocess.Popen(
            [sys.executable, _FOLDER / "serve.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
            **_DETACHED,
        )
        # Freeing this object closes the child's input, which ends it. The callback runs no Python
        # code, because an exception there is discarded, and that would swallow a Ctrl-C.
        closing = map(operator.methodcaller("close"), [child.stdin])
        _CHILDREN[child] = weakref.ref(self, functools.partial(next, closing))
        self._child = child
        self._ask(self._setup | {"path": [str(folder) for folder in sys.path]})

    def _ask(self, request: dict[str, Any]) -> Any:
        child = self._child
        assert child and child.stdin and child.stdout
        with contextlib.suppress(OSError):  # if the child has gone, the missing reply reports it
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
        line = child.stdout.readline()
        if line.endswith(b"\n"):
            reply = json.loads(line)
            if "error" in reply:
                raise SandboxError(reply["error"])
            return reply["result"]
        if child.wait() == _OUT_OF_TIME:
            raise SandboxError(f"it ran past its limit of {request['seconds']:.3g} s of CPU time")
        raise SandboxError(
            f"it crashed, or ran past its limit of {self._memory >> 20} MiB of memory"
        )


def _stop(child: "subprocess.Popen[bytes]") -> None:
    # A forked process is not the child's parent, and there `kill` sends no signal.
    with contextlib.suppress(OSError), child:
        child.kill()
    _CHILDREN.pop(child, None)


@atexit.register
def _stop_all() -> None:
    for child in _CHILDREN.copy():
        _stop(child)
