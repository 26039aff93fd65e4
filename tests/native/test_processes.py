"""How the thread pool behaves in an application: with threads, fork, signals and exit."""

import _ctypes
import ctypes
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastq4
from support import c_api
from support.systems import ON_WINDOWS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SETUP = """
        import os, signal, threading, time
        fastq4.configure(threads=4)
        w, x = fastq4.quantize(np.random.randn(2048, 512)), np.random.randn(4, 512)
        expected = fastq4.q4_matvec(w, x)
        def compute_forever():
            program = fastq4.compile(lambda x: x @ w.T)
            while True:
                fastq4.q4_matvec(w, x), program(x)
"""


def test_many_python_threads(normal):
    w = fastq4.quantize(normal(512, 256))
    program = fastq4.compile(lambda x: fastq4.q4_vecmat(x @ w.T, w))
    inputs = [normal(1 + 3 * i, 256) for i in range(8)]
    expected = [fastq4.q4_vecmat(x @ w.T, w) for x in inputs]

    def work(index):
        with fastq4.options(threads=1 + index):
            for _ in range(60):
                x = inputs[index]
                np.testing.assert_array_equal(fastq4.q4_vecmat(x @ w.T, w), expected[index])
                np.testing.assert_array_equal(program(x), expected[index])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_the_gil_is_released():
    w, x = np.ones((1024, 1024), "f4"), np.ones((256, 1024), "f4")
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread then runs only if a call releases the GIL
    try:
        go.set()
        out = np.empty((256, 1024), "f4")
        assert any(fastq4.q4_matvec(w, x, out=out) is out and ran for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@linux_only
def test_fork_while_another_thread_computes(run_python):
    script = """
        threading.Thread(target=compute_forever, daemon=True).start()
        for _ in range(20):
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                right = (fastq4.q4_matvec(w, x) == expected).all()
                os._exit(0 if right and len(os.listdir("/proc/self/task")) == 4 else 1)
            assert os.waitpid(child, 0)[1] == 0
        print((fastq4.q4_matvec(w, x) == expected).all())
    """
    if "asan" in Path("/proc/self/maps").read_text():
        script = script.replace("threading.Thread", "# ASan's allocator is not fork-safe: ")
    assert run_python(SETUP + script) == "True"


def test_exit_while_daemon_threads_compute(run_python):
    script = """
        for _ in range(4):
            threading.Thread(target=compute_forever, daemon=True).start()
        time.sleep(0.05)
        print("done")
    """
    assert run_python(SETUP + script) == "done"


@linux_only
def test_import_starts_no_thread_and_idle_workers_sleep(run_python):
    script = """
        def state(task): return open(f"/proc/self/task/{task}/stat").read().split()[2]
        workers = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        for _ in range(100):
            time.sleep(0.05)
            states = "".join(map(state, workers))
            if "R" not in states:
                break
        print(states)
    """
    assert run_python(SETUP + script, OPENBLAS_NUM_THREADS="1") == "SSS"
    count = "import os; print(len(os.listdir('/proc/self/task')))"
    assert run_python(count, OPENBLAS_NUM_THREADS="1") == "1"


def test_ctrl_c_stops_a_long_quantization(run_python):
    script = """
        import signal
        from fastq4 import _fastq4
        encode, chunks = _fastq4.encode, []
        def interrupted(matrix, *rest):
            chunks.append(matrix.rows)
            encode(matrix, *rest)
            signal.raise_signal(signal.SIGINT)
        _fastq4.encode = interrupted
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            fastq4.quantize(np.broadcast_to(np.float32(1), (1 << 18, 4096)))
        except KeyboardInterrupt:
            print(chunks)
    """
    assert run_python(script) == "[4096]"


@linux_only
def test_no_openmp_runtime_is_loaded(run_python):
    maps = run_python(SETUP + "        print(open('/proc/self/maps').read())")
    assert "_fastq4" in maps
    assert not any(name in maps for name in ("libgomp", "libomp", "libiomp"))


def test_unloading_leaves_the_library_mapped_under_its_workers(tmp_path):
    """A copy is loaded, because this process has the library open already."""
    copy = str(shutil.copy(c_api.PATH, tmp_path / "copy.library"))
    if ON_WINDOWS:
        _ctypes.FreeLibrary(ctypes.CDLL(copy)._handle)
        assert ctypes.windll.kernel32.GetModuleHandleW(copy)
    else:
        _ctypes.dlclose(ctypes.CDLL(copy)._handle)
        assert ctypes.CDLL(copy, os.RTLD_NOLOAD).fastq4_api_version() >= 1
