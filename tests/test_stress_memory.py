"""Memory stays flat, and a lack of it or of threads is an error or a slower call, never a crash."""

import json
import platform

import pytest

import c_api
from sampling import EVERYTHING
from stress import native, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc"),
]


def outcomes(done):
    """For each trial, whether a call had no memory, and how many workers had started."""
    lines = (line.split() for line in done.stdout.splitlines())
    return {(refusals != "0", int(workers)) for refusals, workers in lines}


@pytest.fixture(scope="module")
def starve(tmp_path_factory):
    program = native.plain("starved", tmp_path_factory.mktemp("starved"))
    return lambda scenario: outcomes(run.program(program, c_api.PATH, scenario))


def test_memory_is_flat():
    total = 1_000_000 if EVERYTHING else 100_000
    growths = json.loads(run.module("endurance", total).stdout)
    assert sum(grown["calls"] for grown in growths.values()) == total
    for name, grown in growths.items():  # 200 calls that each lost the least possible would fail
        assert grown["heap"] < 4096 and grown["objects"] < 150, (name, grown)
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
            except (MemoryError, SystemError):  # the second is from CPython's or NumPy's own code
                refusals, last_refusal, y = refusals + 1, index, expected
            finally:
                _testcapi.remove_mem_hooks()
            assert (y == expected).all()
        print(refusals)
    """
    assert int(run_python(script)) > 100
