"""add and multiply give NumPy's values in every broadcast pattern, and expand no operand."""

import itertools
import tracemalloc

import numpy as np
import pytest

import fastq4

OPERATIONS = [(fastq4.add, np.add), (fastq4.multiply, np.multiply)]
PATTERNS = {
    "column": ((512, 1024), (512, 1)),
    "middle axis": ((64, 8, 1024), (64, 1, 1024)),
    "outer product": ((512, 1), (1024,)),
    "scalar": ((), (512, 1024)),
    "alternating axes": ((2, 1) * 9 + (2,), (1, 2) * 9 + (1,)),
}


def check(a, b, compiled=False):
    for ours, numpys in OPERATIONS:
        got = (fastq4.compile(ours) if compiled else ours)(a, b)
        np.testing.assert_array_equal(got, numpys(a, b, dtype="f4"), strict=True)


def peak_bytes(function, *arguments, **keywords):
    tracemalloc.start()
    try:
        function(*arguments, **keywords)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(7, 500, 5), (3, 2, 260), (2, 3, 2100), (2, 0, 3)])
def test_every_pattern_of_three_axes(shape, normal):
    shapes = list(itertools.product(*[(1, length) for length in shape]))
    for a_shape, b_shape in itertools.product(shapes, repeat=2):
        check(normal(*a_shape), normal(*b_shape))


def check_views_and_updates(normal):
    whole = normal(3, 4, 5)
    for part in whole[:, :1], whole[..., :1], whole[0, :, :1], whole[0, 0, 0, ...]:
        view = np.broadcast_to(part, whole.shape)
        wide = np.broadcast_to(part.astype("f8"), whole.shape)
        for a, b in (whole, part), (view, view), (whole[0, 0], wide):
            check(a, b), check(a, b, compiled=True)
    check(normal(*(2, 1) * 6), normal(*(1, 2) * 6))
    check(normal(2, 0, 1), normal(3))

    x, column = normal(40, 70), normal(40, 1)
    expected = x * column
    assert fastq4.multiply(column, x, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_broadcast_views_and_updates_in_place(normal):
    check_views_and_updates(normal)


def test_the_same_on_a_gpu(normal, gpu):
    check_views_and_updates(normal)


@pytest.mark.slow
def test_more_axes_than_one_gpu_launch_takes(normal, gpu):
    a, b = normal(*(2, 1) * 10, 2), normal(*(1, 2) * 10, 1)
    np.testing.assert_array_equal(fastq4.add(a, b), a + b)


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_operand_is_expanded(pattern, as_views, rng):
    a, b = (np.asarray(rng.standard_normal(shape), "f4") for shape in PATTERNS[pattern])
    expected = a * b
    if as_views:
        a, b = np.broadcast_to(a, expected.shape), np.broadcast_to(b, expected.shape)
    out, compiled = np.empty_like(expected), fastq4.compile(fastq4.multiply)
    with fastq4.options(backend="cpu"):
        assert peak_bytes(fastq4.multiply, a, b, out=out) < out.nbytes / 8
        np.testing.assert_array_equal(out, expected)
        if a.ndim > 8 and as_views:
            return  # a compiled function takes such a view as a contiguous copy
        with fastq4.profile() as profile:
            np.testing.assert_array_equal(compiled(a, b), expected)
        assert [kernel.name.split("/")[0] for kernel in profile.kernels] == ["multiply"]
        assert peak_bytes(compiled, a, b) < out.nbytes * 9 / 8


@pytest.mark.parametrize("spoil", [lambda x: x.astype("f8"), np.asfortranarray, np.flip])
def test_a_large_operand_is_converted_in_parts(spoil, normal):
    x, column = spoil(normal(1, 3, 301, 1000)), normal(301, 1)
    out = np.empty(x.shape, "f4")
    with fastq4.options(threads=1, backend="cpu"):
        assert peak_bytes(fastq4.add, x, column, out=out) < 1.1 * 2**20
    np.testing.assert_array_equal(out, x.astype("f4") + column)
