"""The child's main program: it builds one object, then calls its methods as the parent asks.

Each request and each reply is one line of JSON. The child exits when its input ends.
"""

import importlib.util
import json
import sys
from collections.abc import Callable
from typing import Any

_LONGEST_ERROR = 500
_OUT_OF_MEMORY = 2  # an exit status

if sys.platform == "win32":
    import ctypes
    import faulthandler

    _WALL_SECONDS_PER_CPU_SECOND = 3  # leaves room for a busy machine

    def _limit_memory(size: int) -> None:
        """Puts the process in a job that may commit `size` bytes."""
        kernel = ctypes.windll.kernel32
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint64 * 18)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of class 9
        limits[2] = 0x100 | 0x400  # LimitFlags: PROCESS_MEMORY, and no dialog after a crash
        limits[14] = size  # ProcessMemoryLimit
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))

    def _end_process_after(seconds: float) -> None:
        """Windows has no timer of CPU time. This watchdog exits with status 1, and needs no GIL."""
        faulthandler.cancel_dump_traceback_later()
        if seconds:
            faulthandler.dump_traceback_later(seconds * _WALL_SECONDS_PER_CPU_SECOND, exit=True)

else:
    import resource
    import signal

    def _limit_memory(size: int) -> None:
        """Lets the address space grow by `size` bytes. macOS does not enforce such a limit."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when an allocation fails
        if sys.platform == "linux":
            with open("/proc/self/statm") as file:
                size += int(file.read().split()[0]) * resource.getpagesize()
            soft, hard = resource.getrlimit(resource.RLIMIT_AS)
            if soft == resource.RLIM_INFINITY or size < soft:
                resource.setrlimit(resource.RLIMIT_AS, (size, hard))

    def _end_process_after(seconds: float) -> None:
        """SIGPROF also ends native code. It counts CPU time, so load does not matter."""
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _answer(work: Callable[[], Any], seconds: float) -> None:
    _end_process_after(seconds)
    try:
        reply = json.dumps({"result": work()})
    except MemoryError:
        sys.exit(_OUT_OF_MEMORY)
    except BaseException as error:  # a panic in Rust is not an `Exception`
        reply = json.dumps({"error": (str(error) or type(error).__name__)[:_LONGEST_ERROR]})
    _end_process_after(0)  # cancels it
    print(reply, flush=True)


def main() -> None:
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
