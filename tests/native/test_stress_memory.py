"""Nothing leaks. Running out of memory or threads gives an error or a slower call, not a crash."""

import json
import platform

import pytest

from support import c_api
from support.stress import native, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc"),
]


def outcomes(done):
    """For each trial: whether a call ran out of memory, and how many workers had started."""
    lines = (line.split() for line in done.stdout.splitlines())
    return {(refusals != "0", int(workers)) for refusals, workers in lines}


@pytest.fixture(scope="module")
def starve(tmp_path_factory):
    program = native.plain("starved", tmp_path_factory.mktemp("starved"))
    return lambda scenario: outcomes(run.program(program, c_api.PATH, scenario))


def test_memory_is_flat():
    total = 1_000_000
    growths = json.loads(run.module("endurance", total).stdout)
    assert sum(grown["calls"] for grown in growths.values()) == total
    for name, grown in growths.items():  # 2000 or more calls each, so even a tiny leak shows
        assert grown["heap"] < 4096 and grown["objects"] < 1000, (name, grown)
        assert grown["resident"] < 4 << 20, (name, grown)


@pytest.mark.parametrize("scenario", ["one allocation", "later allocations", "address space"])
def test_c_without_memory(scenario, starve):
    assert starve(scenario) >= {(True, 0), (False, 3)}


def test_c_without_threads(starve):
    assert starve("threads") == {(False, 0)}


def test_c_calls_finish_in_a_cancelled_thread(starve):
    assert starve("cancellation") == {(False, 3)}


def test_python_without_memory():
    assert outcomes(run.module("starved", "memory")) >= {(True, 0), (False, 0), (False, 2)}


def test_python_without_threads():
    assert outcomes(run.module("starved", "threads")) == {(False, 0)}


def test_large_requests_under_a_limit(run_python):
    script = """
        import os, resource
        def attempt(call):
            try:
                call()
            except (MemoryError, OSError) as error:
                print(isinstance(error, MemoryError), error)

        w, ones = fastq4.quantize(np.ones((1 << 16, 32))), np.ones((1 << 16, 32), "f4")
        fastq4.save("m.gguf", {})
        os.truncate("m.gguf", 1 << 32)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 28),) * 2)
        attempt(lambda: fastq4.load("m.gguf"))
        attempt(lambda: fastq4.quantize(np.broadcast_to(np.float32(1), (1 << 20, 1 << 12))))
        attempt(lambda: fastq4.q4_matvec(w, ones))
        attempt(lambda: fastq4.compile(lambda x: x @ w.T @ w)(ones))
        attempt(lambda: fastq4.KVCache(1 << 24, 8, 128))
        print(np.allclose(w @ ones[0], 32))

        fastq4.save("m.gguf", {})
        free = os.open("m.gguf", os.O_RDONLY)
        os.close(free)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free + 1,) * 2)  # mmap needs one more
        attempt(lambda: fastq4.load("m.gguf"))
    """
    *lines, descriptors = run_python(script).splitlines()
    assert lines[0] == f"True m.gguf: no address space is left to map its {1 << 32} bytes"
    assert [line.split()[0] for line in lines] == ["True"] * 6
    assert descriptors.endswith("Too many open files: 'm.gguf'")


def test_each_python_allocation_of_a_first_trace_may_fail(run_python):
    pytest.importorskip("_testcapi")
    script = """
        import _testcapi, itertools
        w, x = fastq4.quantize(np.ones((32, 32))), np.ones(32, "f4")
        def trace(): return fastq4.compile(lambda x: x @ w.T)(x)
        expected, refusals, last_refusal = trace(), 0, 0
        for index in itertools.takewhile(lambda i: i < last_refusal + 100, itertools.count()):
            try:
                _testcapi.set_nomemory(index, index + 1)
                y = trace()
            except (MemoryError, SystemError):  # CPython and NumPy themselves may raise SystemError
                refusals, last_refusal, y = refusals + 1, index, expected
            finally:
                _testcapi.remove_mem_hooks()
            assert (y == expected).all()
        print(refusals)
    """
    assert int(run_python(script)) > 100
