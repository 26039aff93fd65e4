"""The child's main program: it builds one object, then calls its methods as the parent asks.

Each request and each reply is one line of JSON. The child exits when its input ends.
"""

import importlib.util
import json
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

_LONGEST_ERROR = 500


def _limit_memory(size: int) -> None:
    """Lets the address space grow by `size` bytes. macOS does not enforce such a limit."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when an allocation fails
    if sys.platform == "linux":
        with open("/proc/self/statm") as file:
            size += int(file.read().split()[0]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or size < soft:
            resource.setrlimit(resource.RLIMIT_AS, (size, hard))


def _answer(work: Callable[[], Any], seconds: float) -> None:
    # SIGPROF ends the process, also in native code. It counts CPU time, so load does not matter.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        reply = json.dumps({"result": work()})
    except MemoryError:
        sys.exit(1)
    except BaseException as error:  # a panic in Rust is not an `Exception`
        reply = json.dumps({"error": (str(error) or type(error).__name__)[:_LONGEST_ERROR]})
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(reply, flush=True)


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    setup = json.loads(sys.stdin.buffer.readline())
    sys.path[:] = setup["path"]
    instance = None

    def build() -> None:
        nonlocal instance
        spec = importlib.util.spec_from_file_location("sandboxed", setup["file"])
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _limit_memory(setup["memory"])
        instance = getattr(module, setup["name"])(**setup.pop("arguments"))

    def call() -> Any:
        return getattr(instance, request["method"])(*request["arguments"])

    _answer(build, setup["seconds"])
    for line in sys.stdin.buffer:
        request = json.loads(line)
        _answer(call, request["seconds"])


if __name__ == "__main__":
    main()
