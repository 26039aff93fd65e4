"""Makes each kind of call under a limit on memory or threads. It must give the exact result or
raise MemoryError, and must work again once the limit is lifted.

Usage: python -m support.stress.starved SCENARIO. Each trial runs on a thread that has not called
before, in a forked child that has no workers. It prints whether the call was refused, and how many
workers had started. Needs glibc.
"""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import fastq4
from support.sampling import EVERYTHING
from support.stress.workload import Workload

THREADS, NOBODY, M_ARENA_MAX = 3, 65534, -8

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def address_space(spare):
    """Like `ulimit -v`, and exhausts the C heap too. It leaves Python room for small objects."""
    room = [bytes(size) for size in range(1, 480, 8) for _ in range(100)]
    del room[::2]
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    sizes = [*(1 << power for power in range(20, 10, -1)), *range(1032, 0, -16)]
    with limited(resource.RLIMIT_AS, used):
        for size in sizes:
            while libc.malloc(size):
                pass
        with limited(resource.RLIMIT_AS, used + spare):
            yield


def thread_limit(most):
    """Like `ulimit -u`. That does not apply to root, so root first changes its user."""
    if os.getuid() == 0:
        os.setuid(NOBODY)
    return limited(resource.RLIMIT_NPROC, most)


def workers():
    return len(os.listdir("/proc/self/task")) - threading.active_count()


def trial(work, name, shortage):
    try:
        refused = False
        with shortage():
            try:
                work.check(name)
            except MemoryError:
                refused = True
        print(int(refused), workers(), flush=True)
        work.check(name)
        while work.check("batch") or workers() < THREADS - 1:
            time.sleep(0.005)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main(scenario):
    faulthandler.enable()
    libc.mallopt(M_ARENA_MAX, 1)  # a thread's own arena would hold 64 MiB in reserve
    work = Workload()
    fastq4.configure(threads=THREADS)
    spares = range(0, 8 << 20, 128 << 10) if EVERYTHING else [0, 256 << 10, 2 << 20, 8 << 20]
    shortage, amounts = {"memory": (address_space, spares), "threads": (thread_limit, [1])}[
        scenario
    ]
    for name in work.calls:
        for amount in amounts:
            if os.fork() == 0:
                signal.alarm(30)
                arguments = work, name, lambda amount=amount: shortage(amount)
                threading.Thread(target=trial, args=arguments).start()
                signal.pause()
            status = os.wait()[1]
            assert status == 0, f"{name!r} with {amount} to spare ended with status {status}"


if __name__ == "__main__":
    main(sys.argv[1])
