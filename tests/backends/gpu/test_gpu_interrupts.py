"""A Ctrl-C during a GPU call reaches the caller, and leaves the device and the caches usable."""

import itertools
import os
import signal
import sys

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache
from fastq4._backends import gpu as gpu_layer
from fastq4.testing import Reference
from support.sampling import EVERYTHING

exact = Reference(rounds=False)
LAYER = os.path.dirname(gpu_layer.__file__)


@pytest.mark.parametrize("shares_memory", [True, False])
def test_freeing_what_the_device_holds_runs_no_python_code(shares_memory, double, normal):
    """A KeyboardInterrupt raised in a finalizer would be printed and then discarded."""
    double.configure(refuses_no_copy=not shares_memory)
    w, cache, x = fastq4.quantize(normal(32, 32)), KVCache(4, 1, 32), normal(1, 32)
    held = [w, w.pack(), cache]
    with fastq4.options(backend="metal"):
        for matrix in held[:2]:
            fastq4.q4_matvec(matrix, x)
        cache.append(x, x)
    del w, cache, matrix
    before, called = double.counters()["live_buffers"], []
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    held.clear()
    sys.setprofile(previous)
    assert called == []
    assert double.counters()["live_buffers"] == before - 4


def is_interrupted_at(count, function):
    """Calls `function`, with a SIGINT at the `count`th call or return in the GPU layer."""
    events = itertools.count()

    def hook(frame, event, _):
        # The interpreter looks for signals on entering a function, and after a call into C.
        is_checked = event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>"
        if is_checked and frame.f_code.co_filename.startswith(LAYER) and next(events) == count:
            signal.default_int_handler(signal.SIGINT, frame)

    previous = sys.getprofile()
    sys.setprofile(hook)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(previous)
    assert next(events) <= count, "the interrupt was swallowed"
    return False


def check_interrupts(normal):
    def attend(w, cache, q, k, v):
        return fastq4.causal_attention(fastq4.q4_matvec(w, q), *cache.append(k, v))

    (q, k, v), weights = normal(3, 3, 1, 32), normal(32, 32) / 8
    expected = exact.causal_attention(exact.q4_matvec(fastq4.quantize(weights), q[2:]), k, v)
    for count in itertools.count(0, 1 if EVERYTHING else 13):
        # All new, so that the call also plans, uploads and records.
        step, w = fastq4.compile(attend), fastq4.quantize(weights)
        cache = KVCache(3, 1, 32, "float32")
        with fastq4.options(backend="cpu"):
            keys, values = cache.append(k[:1], v[:1])
        if not is_interrupted_at(count, lambda: step(w, cache, q[:1], -k[1:2], -v[1:2])):  # noqa: B023
            assert count > 300
            return
        assert cache.position == 1 and (keys == k[:1]).all() and (values == v[:1]).all()
        with fastq4.options(backend="cpu"):
            cache.append(k[1:2], v[1:2])
        np.testing.assert_allclose(step(w, cache, q[2:], k[2:], v[2:]), expected, atol=1e-5)


def test_an_interrupt_anywhere_in_a_call(normal, gpu):
    check_interrupts(normal)


def test_an_interrupt_where_the_device_has_copies(double, normal):
    double.configure(refuses_no_copy=True)
    with fastq4.options(backend="metal"):
        check_interrupts(normal)
