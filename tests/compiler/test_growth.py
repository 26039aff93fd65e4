"""Tracing and calling cost time in proportion to a function's steps, values and caches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastq4
from fastq4._compiler.arena import _BestFit
from support.counting import lines_run

X = np.ones((1, 1, 8), "f4")


def advancing_position(n):
    def loop(x, position):
        for _ in range(n):
            x, position = fastq4.rope(x, position), position + 1
        return x

    return loop, (X, 0)


def position_used_twice(n):
    def loop(position):
        for _ in range(n):
            position = (position + position) % 7
        return position

    return loop, (1,)


def all_values_live(n):
    def total(x):
        values = [fastq4.scale(x, i) for i in range(n)]
        return sum(values[::2] + values[1::2])

    return total, (X,)


def caches_as_arguments(n):
    caches = [fastq4.KVCache(2, 1, 8) for _ in range(n)]
    return lambda x, caches: [c.append(x, x) and None for c in caches], (X, caches)


def captured_caches(n):
    caches = [fastq4.KVCache(2, 1, 8) for _ in range(n)]
    return lambda x: [cache.append(x, x) and None for cache in caches], (X,)


def captured_arrays(n):
    arrays = {f"bias{i}": np.ones(8) for i in range(n)}
    return lambda x: [x + array for array in arrays.values()], (X,)


@pytest.mark.parametrize(
    "make",
    [
        advancing_position,
        position_used_twice,
        all_values_live,
        caches_as_arguments,
        captured_caches,
        captured_arrays,
    ],
)
def test_ten_times_the_size_runs_at_most_eleven_times_the_lines(make):
    def costs(n):
        function, arguments = make(n)
        compiled = fastq4.compile(function)
        return [lines_run(lambda: compiled(*arguments)) for _ in ("trace and call", "call")]

    costs(1)
    for small, large in zip(costs(20), costs(200), strict=True):
        assert large < 11 * small


def test_a_long_chain_of_positions_needs_no_recursion():
    loop, arguments = advancing_position(1200)
    np.testing.assert_array_equal(fastq4.compile(loop)(*arguments), loop(*arguments))


@given(st.lists(st.integers(-6, 6), max_size=60))
def test_the_arena_never_overlaps_and_merges_its_holes(requests):
    allocator, live = _BestFit(), []
    for request in requests:
        if request > 0:
            live.append((allocator.allocate(request), request))
        elif live:
            allocator.free(*live.pop(request % len(live)))
        used = [byte for start, size in live for byte in range(start, start + size)]
        assert len(set(used)) == len(used) and max(used, default=-1) < allocator.peak
    for block in live:
        allocator.free(*block)
    assert allocator.allocate(allocator.peak + 1) == 0
