"""softmax, top_k and concatenate on every back end: extreme values, programs and bad arguments."""

import numpy as np
import pytest

import fastq4
from fastq4.testing import reference
from support.gpus import BACKENDS

INF, NAN = np.inf, np.nan


def check_softmax():
    rows = [[1000, 1000, -INF], [-1000, -1000, -1100], [3e38, -3e38, 3e38]]
    np.testing.assert_allclose(fastq4.softmax(rows, scale=9)[:, 0], 0.5, rtol=1e-6)
    assert fastq4.softmax(rows)[0, 2] == 0
    assert fastq4.softmax([3e38, -3e38], scale=-2).tolist() == [0, 1]
    y = fastq4.softmax([[0, NAN], [INF, 0], [-INF, -INF], [5, 5]])
    assert np.isnan(y[:3]).all() and np.allclose(y[3], 0.5)
    x = np.float32([1, 2, 3])
    np.testing.assert_allclose(fastq4.softmax(x, out=x), reference.softmax([1, 2, 3]), rtol=1e-6)


def check_top_k(rng):
    x = [1, -0.0, NAN, 0.0, -INF, 1, INF, -NAN, 1e-42, -1]
    values, indices = fastq4.top_k(x, 10)
    assert indices.tolist() == [2, 7, 6, 0, 5, 8, 1, 3, 9, 4]
    assert values.tobytes() == np.float32(x)[indices].tobytes()
    ties = rng.integers(4, size=(2, 600))
    for k in (0, 1, 130, 600):
        expected = np.argsort(-ties, kind="stable")[:, :k]
        np.testing.assert_array_equal(fastq4.top_k(ties, k)[1], expected)
    assert fastq4.top_k(np.zeros((0, 5)), 2)[1].shape == (0, 2)


def check_program(normal):
    table, x = normal(6, 8), normal(3, 6)

    def look_up(x):
        indices = fastq4.top_k(x, 2)[1]
        return fastq4.dequantize(table, indices), indices[:, ::-1], indices, indices

    expected, results = reference.top_k(x, 2)[1], fastq4.compile(look_up)(x)
    np.testing.assert_equal(results, (table[expected], expected[:, ::-1], expected, expected))
    assert not np.shares_memory(results[2], results[3])


def check_bad_index(table):
    too_many = fastq4.compile(lambda x: fastq4.dequantize(table, fastq4.top_k(x, 1)[1]))
    with pytest.raises((ValueError, RuntimeError), match=r"rows .*must be in range\(6\)"):
        too_many(np.arange(7.0))


def check_clamped_swiglu():
    gate, up = np.meshgrid(*[[-100, -7.5, -1, 0, 6.5, 7.5, 100, NAN]] * 2)
    expected = reference.geglu(gate, up, "clamped_swiglu")
    np.testing.assert_allclose(fastq4.geglu(gate, up, "clamped_swiglu"), expected, 1e-5, 1e-6)


def check_everything(normal):
    check_softmax()
    check_top_k(np.random.default_rng(0))
    check_program(normal)
    check_clamped_swiglu()
    assert fastq4.concatenate([np.zeros((0, 2)), np.zeros((0, 3))]).shape == (0, 5)


def test_extreme_values_and_programs_on_the_cpu(normal, isa):
    check_everything(normal)


def test_a_computed_index_is_checked_on_the_cpu(normal):
    check_bad_index(normal(6, 8))


@pytest.mark.parametrize("gpu", BACKENDS, indirect=True)
def test_extreme_values_and_programs_on_a_gpu(normal, gpu):
    check_everything(normal)
    check_bad_index(normal(6, 8))


def test_softmax_of_a_long_row_adds_up_to_one():
    x = np.tile(np.float32([0, -1]), 1 << 20)
    assert abs(fastq4.softmax(x).sum(dtype=float) - 1) < 2e-6


def test_concatenate_of_hundreds_of_arrays(normal):
    arrays = [normal(2, index % 3, 2) for index in range(500)]
    np.testing.assert_array_equal(fastq4.concatenate(arrays, 1), np.concatenate(arrays, 1))


@pytest.mark.parametrize(
    ("operation", "arguments", "error", "message"),
    [
        ("softmax", (1.0,), ValueError, "x is a scalar"),
        ("top_k", ([1, 2], 3), ValueError, "k is 3, but x has only 2 columns"),
        ("top_k", ([1, 2], -1), ValueError, "k must be at least 0"),
        ("top_k", ([1, 2], 1.0), TypeError, "k must be an integer"),
        ("concatenate", ([],), ValueError, "arrays is empty"),
        ("concatenate", (np.ones((2, 2)),), TypeError, "a list or a tuple, not ndarray"),
        ("concatenate", ([1, 2],), ValueError, "is a scalar"),
        ("concatenate", ([[1], [2]], 1), ValueError, "axis must be at most 0"),
        ("concatenate", ([[[1]], [[2], [3]]],), ValueError, r"arrays\[1\] has shape \(2, 1\)"),
        ("concatenate", ([[[1]], [2]],), ValueError, r"arrays\[1\] has shape \(1,\)"),
    ],
)
def test_bad_arguments(operation, arguments, error, message):
    with pytest.raises(error, match=f"{operation}: .*{message}"):
        getattr(fastq4, operation)(*arguments)
