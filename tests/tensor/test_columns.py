"""Weights with a column order or input scales behave as the matrix that they stand for."""

import base64
import copy
import pickle

import numpy as np
import pytest

import fastq4
from fastq4.testing import Reference
from support.columns import with_columns
from support.gpus import BACKENDS

KINDS = {
    "order": {"scaled": False},
    "scales": {"ordered": False},
    "padded and scaled": {"cols": 101},
}


@pytest.fixture(params=KINDS)
def w(request, normal):
    return with_columns(fastq4.quantize(normal(37, 128), "affine4"), **KINDS[request.param])


def values_of(w):
    """Places each stored column by hand."""
    stored, values = fastq4.dequantize(w.stored), np.full(w.shape, np.nan, np.float32)
    order = range(w.shape[-1]) if w.column_order is None else w.column_order
    for index, column in enumerate(order):
        if column >= 0:
            values[..., column] = stored[..., index]
    return values if w.input_scales is None else values * w.input_scales


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def check_operations(w, normal):
    values, x, a = values_of(w), normal(3, w.shape[1]), normal(3, len(w))
    np.testing.assert_array_equal(fastq4.dequantize(w), values)
    np.testing.assert_array_equal(fastq4.dequantize(w, [[5, 0]], scale=2), 2 * values[[[5, 0]]])
    np.testing.assert_array_equal(fastq4.dequantize(w.T, [7, 1]), values.T[[7, 1]])
    assert_close(fastq4.q4_matvec(w, x, precision="float32"), x @ values.T)
    assert_close(fastq4.q4_vecmat(a, w, out=np.empty_like(x)), a @ values)


def test_every_operation_sees_the_models_columns(w, layout, normal):
    w, values, x = layout(w), values_of(w), normal(3, w.shape[1])
    check_operations(w, normal)
    assert_close(fastq4.matmul_transb(x, w), x @ values.T)
    assert_close(fastq4.matmul(x, w.T), x @ values.T)
    assert_close(w.T @ np.ones(37), values.sum(0))
    assert fastq4.q4_matvec(w, x[:0]).shape == (0, 37)
    np.testing.assert_array_equal(fastq4.quantize(w, "f32").data.view("f4"), values)

    rounded = fastq4.q4_matvec(w, x)
    assert_close(rounded, Reference().q4_matvec(w, x))
    assert 0 < np.abs(rounded - x @ values.T).max() < 0.02 * np.abs(rounded).max()
    for same in (w @ x[0], (x @ w.T)[0], fastq4.q4_matvec_pair(w, w[:5], x)[0][0]):
        np.testing.assert_array_equal(same, rounded[0])
    with pytest.raises(ValueError, match=f"x has 96 elements, but w has {w.shape[1]} columns"):
        fastq4.q4_matvec(w, normal(96))


@pytest.mark.parametrize("gpu", BACKENDS, indirect=True)
def test_on_a_gpu(gpu, normal):
    w = with_columns(fastq4.quantize(normal(37, 128)), 101)
    check_operations(w, normal)
    x = normal(3, 101)
    assert_close(fastq4.q4_matvec_pair(w, w.pack(), x)[1], x @ values_of(w).T)


def test_int8_activations_are_not_rounded_again(normal):
    w, x = with_columns(fastq4.quantize(normal(9, 128)), 96), fastq4.quantize_q8(normal(3, 96))
    assert_close(fastq4.q4_matvec(w, x), x.values * x.scales.repeat(32, -1) @ values_of(w).T)


def test_a_stack_and_its_slices(layout, normal):
    stack = layout(with_columns(fastq4.quantize(normal(3, 20, 64)), 50))
    values, x = values_of(stack), normal(1, 50)
    np.testing.assert_array_equal(fastq4.dequantize(stack), values)
    np.testing.assert_array_equal(fastq4.dequantize(stack[1, 3:19]), values[1, 3:19])
    chosen = fastq4.q4_matvec(stack, x, experts=[2, 0], precision="float32")
    assert_close(chosen, values[[2, 0]] @ x[0])


def test_one_trace_serves_every_order(normal):
    plain, x = fastq4.quantize(normal(32, 64)), normal(2, 64)
    first, second = (with_columns(plain, seed=seed) for seed in (1, 2))

    def function(gate, up, x):
        h = fastq4.geglu(x @ gate.T, x @ up.T, "silu")  # these are fused if they share an input
        return h @ first, fastq4.dequantize(up) * 3, fastq4.dequantize(gate.T)

    compiled = fastq4.compile(function)
    for gate, up in ((first, second), (second, first), (plain, first), (first, first)):
        np.testing.assert_equal(compiled(gate, up, x), function(gate, up, x))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_copies_keep_the_columns(w, layout, duplicate):
    twin = duplicate(layout(w))
    assert repr(twin) == repr(layout(w)) and "with" in repr(twin)
    np.testing.assert_array_equal(fastq4.dequantize(twin), values_of(w))


def test_only_weights_with_columns_need_version_2(w):
    assert [each.__reduce_ex__(4)[2]["version"] for each in (w.stored, w)] == [1, 2]


@pytest.mark.parametrize(
    "damage",
    [
        {"column_order": base64.b64encode(np.zeros(128, "<i4")).decode()},
        {"column_order": base64.b64encode(np.arange(1, 129, dtype="<i4")).decode()},
        {"column_order": 5},
        {"input_scales": "AAAAAA=="},
    ],
)
def test_damaged_columns_are_refused(damage, normal):
    make, arguments, state = with_columns(fastq4.quantize(normal(2, 128))).__reduce_ex__(4)
    with pytest.raises(ValueError, match="the stored weights are damaged"):
        make(*arguments).__setstate__(state | damage)


def test_the_bytes_alone_are_not_handed_out(w, normal, tmp_path):
    with pytest.raises(ValueError, match=r"use w\.stored\.data"):
        _ = w.data
    with pytest.raises(ValueError, match="q4_0 with a column order or input scales, which GGUF"):
        fastq4.save(tmp_path / "w.gguf", {"w": with_columns(fastq4.quantize(normal(2, 32)))})
