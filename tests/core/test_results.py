"""The allocator that results get on Windows. It works on every system."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fastq4
from fastq4._core.arrays import FLOAT32
from fastq4._core.results import recycled_empty
from support.systems import only_on_windows

LARGE = (512, 1000)


def test_a_freed_block_is_kept_from_other_arrays_and_reused():
    address = recycled_empty(LARGE, FLOAT32).ctypes.data
    other = np.empty(LARGE, FLOAT32)
    assert recycled_empty(LARGE[::-1], FLOAT32).ctypes.data == address != other.ctypes.data


def test_a_view_keeps_its_block():
    view = recycled_empty(LARGE, FLOAT32)[1:]
    assert not np.shares_memory(view, recycled_empty(LARGE, FLOAT32))


def test_it_is_an_ordinary_array():
    array = recycled_empty((100_000,), FLOAT32)
    array[:] = 7
    array.resize(300_000, refcheck=False)
    assert array.flags.owndata and array.base is None
    assert (array[:100_000] == 7).all() and not array[100_000:].any()


def test_threads_never_share_a_block():
    def churn(seed):
        held = []
        for value, size in enumerate(np.random.default_rng(seed).choice(12, 200), 1000 * seed):
            held.append((value, recycled_empty((2**size, 1024), FLOAT32)))
            held[-1][1][:, 0] = value
            if len(held) > 10:
                value, array = held.pop(0)
                assert (array[:, 0] == value).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


@only_on_windows
def test_operations_and_programs_use_it():
    x = np.ones(LARGE, FLOAT32)
    for double in (lambda x: fastq4.scale(x, 2), fastq4.compile(lambda x: fastq4.scale(x, 2))):
        assert np._core.multiarray.get_handler_name(double(x)) == "fastq4"
    assert np._core.multiarray.get_handler_name(x + 1) == "default_allocator"
