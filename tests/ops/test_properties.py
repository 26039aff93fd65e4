"""Seeded random shapes and settings, against the references."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastq4
from fastq4.testing import cases

machine = st.fixed_dictionaries(
    {
        "isa": st.sampled_from(fastq4.info()["isas"]),
        "threads": st.integers(1, 6),
        "strategy": st.sampled_from(
            ["auto", "activation-parallel", "weight-parallel", "no-parallel"]
        ),
    }
)
weights = st.fixed_dictionaries(
    {"format": st.sampled_from(fastq4.formats(readable=True)), "packed": st.booleans()}
)
batches = st.none() | st.integers(0, 20) | st.integers(120, 270)


def check(operation, options, changes, **size):
    template = next(case for case in cases("test") if case.operation == operation)
    case = dataclasses.replace(template, size=size, **changes)
    call = case.call()
    with fastq4.options(**options):
        case.verify(call)


@settings(max_examples=300)
@given(machine, weights, st.integers(1, 300), st.integers(1, 1400), batches, st.booleans())
def test_matvec(options, kind, rows, cols, batch, fast):
    precision = "fast" if fast else "float32"
    check("q4_matvec", options, kind, rows=rows, cols=cols, batch=batch, precision=precision)


@settings(max_examples=200)
@given(machine, weights, st.integers(1, 1200), st.integers(1, 700), batches, st.floats(0, 1))
def test_vecmat(options, kind, rows, cols, batch, zeros):
    check("q4_vecmat", options, kind, rows=rows, cols=cols, batch=batch, zeros=zeros)


def test_vecmat_whose_partial_sums_take_several_waves():
    check("q4_vecmat", {}, {}, rows=1300, cols=1100, batch=133, zeros=0.1)


@given(
    machine,
    st.sampled_from(["matmul", "matmul_transb"]),
    *[st.integers(0, n) for n in (60, 1100, 300)],
)
def test_dense_products(options, operation, m, k, n):
    check(operation, options, {}, m=m, k=k, n=n)


@settings(max_examples=150)
@given(machine, st.data())
def test_attention(options, data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    queries, kv_heads = data.draw(st.integers(1, 4) | st.integers(5, 110)), draw(1, 3)
    size = {"queries": queries, "keys": queries + draw(0, 600), "dim": draw(1, 130)}
    size |= {"heads": (kv_heads * draw(1, 5), kv_heads), "kv": ["float16", "float32"][draw(0, 1)]}
    check(
        "causal_attention", options, {}, window=data.draw(st.none() | st.integers(1, 400)), **size
    )


@given(
    st.lists(st.floats(-float(2**18), float(2**18), width=32), min_size=32, max_size=32), machine
)
def test_quantizing_stays_within_a_step(values, options):
    w = np.array([values], "f4")
    peak = float(np.abs(w).max())
    with fastq4.options(**options):
        assert np.abs(fastq4.dequantize(fastq4.quantize(w)) - w).max() <= peak / 7.9 + 5e-7
        rounded, scales = fastq4.quantize_q8(w)
    assert np.abs(rounded * scales.astype(float) - w).max() <= peak / 253.9 + 2e-36


def test_rows_of_a_transpose_are_looked_up_in_little_memory(normal):
    w, rows = fastq4.quantize(normal(1100, 2048)), [[2047, 0], [5, 5]]
    expected = 2 * fastq4.dequantize(w).T[rows]
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(fastq4.dequantize(w.T, rows, scale=2), expected)
        assert tracemalloc.get_traced_memory()[1] < 3e6  # the decoded matrix is 9 MB
    finally:
        tracemalloc.stop()
    for bad in (-1, 2048):
        with pytest.raises(ValueError, match=rf"rows holds {bad}, but must be in range\(2048\)"):
            fastq4.dequantize(w.T, bad)
