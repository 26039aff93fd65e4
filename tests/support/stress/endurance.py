"""Repeats each kind of call, and prints how much the process's memory grew for each.

Usage: python -m support.stress.endurance CALLS. Needs glibc, whose count of allocated bytes shows
a leak long before the resident size does.
"""

import ctypes
import gc
import json
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import fastq4
from support.stress.workload import Workload


class _Mallinfo2(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("___", ctypes.c_size_t * 2),
    )


_mallinfo2 = ctypes.CDLL(None).mallinfo2
_mallinfo2.restype = _Mallinfo2


def sizes():
    gc.collect()
    heap, pages = _mallinfo2(), int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "heap": heap.mapped + heap.allocated,
        "objects": sys.getallocatedblocks(),
        "resident": pages * resource.getpagesize(),
    }


def growth(call, count):
    for _ in range(count // 10 + 100):  # a warm-up, to fill caches and free lists
        call()
    before = sizes()
    for _ in range(count):
        call()
    return {"calls": count} | {name: size - before[name] for name, size in sizes().items()}


def main(total, path):
    work, wide = Workload(width=32), Workload()
    fastq4.configure(threads=2)
    fastq4.save(path, {"w": work.w}, {"words": ["a", "b"]})

    def on_a_new_thread():
        thread = threading.Thread(target=wide.calls["program"])
        thread.start()
        thread.join()
        # `join` returns before the thread has freed its memory. The next thread would then get a
        # new arena from malloc, and a count of bytes could include the last thread's cache.
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # Path would intern each name
            time.sleep(0)

    def profiled():
        with fastq4.options(threads=1), fastq4.profile():
            work.calls["program"]()

    shares = {  # calls in each thousand; the fastest kinds get the most
        "vector": (work.calls["vector"], 792),
        "batch": (work.calls["batch"], 60),
        "multi-threaded": (wide.calls["vector"], 40),
        "program": (work.calls["program"], 60),
        "bad index": (work.calls["bad index"], 20),
        "bad value": (work.calls["bad value"], 4),
        "quantize": (work.calls["quantize"], 4),
        "pickle": (work.calls["pickle"], 4),
        "file": (lambda: fastq4.load(path)["w"], 4),
        "profiled": (profiled, 4),
        "layer": (work.calls["layer"], 2),
        "first trace": (lambda: (work.retrace(), work.calls["program"]()), 3),
        "new thread": (on_a_new_thread, 3),
    }
    print(json.dumps({name: growth(f, total * n // 1000) for name, (f, n) in shares.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), Path(folder) / "m.gguf")
