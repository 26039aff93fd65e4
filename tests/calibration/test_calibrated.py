"""`quantize` with `importance=` and `hessian=`."""

import ml_dtypes
import numpy as np
import pytest

import fastq4
from fastq4 import dequantize, quantize
from fastq4._calibration.linalg import add_gram, factor_inverse, mirror

COLS = 512  # two panels
RNG = np.random.default_rng(0)
W = RNG.standard_normal((9, COLS), np.float32) / 10
MIXING = np.eye(COLS) + RNG.standard_normal((COLS, COLS)) / 30
X = (RNG.standard_normal((1500, COLS)) @ MIXING * RNG.lognormal(0, 0.5, COLS)).astype(np.float32)
H = X.T @ X
QUANTIZED = [name for name in fastq4.formats() if name not in ("f32", "f16", "bf16")]


def loss(q, w=W, h=H):
    error = dequantize(q).astype(np.float64) - w
    return (error @ h * error).sum()


def planes(q):
    return [None if each is None else each.tobytes() for each in (q.data, q.scales, q.biases)]


@pytest.mark.parametrize("format", QUANTIZED)
def test_each_statistic_lowers_the_error_of_the_outputs(format):
    plain = quantize(W, format)
    weighted, fed = quantize(W, format, importance=H.diagonal()), quantize(W, format, hessian=H)
    assert (fed.format, fed.shape, fed.nbytes) == (plain.format, plain.shape, plain.nbytes)
    has_no_choice = format in ("i2_s", "mxfp8")  # one scale, or floats that any scale suits
    assert loss(weighted) < (1.001 if has_no_choice else 0.97) * loss(plain)
    assert loss(fed) < 0.85 * loss(weighted)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("group_size", [32, 128])
def test_affine_scales_are_searched_in_their_stored_type(dtype, group_size):
    w = W.astype(dtype)
    plain, fed = (quantize(w, "affine8", group_size=group_size, hessian=h) for h in (None, H))
    assert fed.scales.dtype == plain.scales.dtype
    assert loss(fed, w.astype("f")) < 0.55 * loss(plain, w.astype("f"))


def test_the_bytes_depend_on_neither_threads_nor_other_rows():
    stack = np.stack([W] * 8)
    with fastq4.options(threads=1):
        alone = quantize(W[3:4], "q4_k", hessian=H)
    with fastq4.options(threads=3):
        assert planes(quantize(stack, "q4_k", hessian=H)[5][3:4]) == planes(alone)


def test_weights_that_the_format_holds_stay_exact():
    q = quantize(W)
    np.testing.assert_array_equal(dequantize(quantize(q, hessian=H)), dequantize(q))


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "affine3"])
def test_a_singular_hessian_and_unused_inputs_give_sound_weights(format):
    few = X[:5] * (np.arange(COLS) >= 70)
    plain, identity = quantize(W, format), np.eye(COLS)
    for statistics in ({"hessian": few.T @ few}, {"importance": np.square(few).sum(axis=0)}):
        q = quantize(W, format, **statistics)
        assert loss(q, h=few.T @ few) < loss(plain, h=few.T @ few)
        assert loss(q, h=identity) < 3 * loss(plain, h=identity)
    for statistics in ({"hessian": 0 * H}, {"importance": [0] * COLS}):
        assert loss(quantize(W, format, **statistics), h=identity) < 1.05 * loss(plain, h=identity)


def test_the_scale_of_the_hessian_does_not_matter():
    expected = planes(quantize(W, hessian=H))
    for factor in (2.0**-200, 2.0**200):
        assert planes(quantize(W, hessian=H.astype(np.float64) * factor)) == expected


@pytest.mark.parametrize("format", QUANTIZED)
def test_zeros_constants_and_tiny_weights(format):
    w = np.float32([0, 1e-39, 1e-20, 0.5, -0.5])[:, None].repeat(256, axis=1)
    values = dequantize(quantize(w, format, importance=H.diagonal()[:256]))
    np.testing.assert_allclose(values, w, atol=1e-6, rtol=0.65 if format == "i2_s" else 0.05)


def test_huge_and_empty_weights():
    w = W * np.float32([1, 1e30, *[1] * 7])[:, None]
    assert planes(quantize(w, "nf4", hessian=H)[1:2]) == planes(quantize(w, "nf4")[1:2])
    with pytest.raises(ValueError, match="row 1 of w reaches"):
        quantize(w, hessian=H)
    assert quantize(W[:0], hessian=H).shape == (0, COLS)
    assert quantize(W[:, :0], hessian=H[:0, :0]).shape == (9, 0)


@pytest.mark.parametrize(
    ("statistics", "error", "message"),
    [
        ({"importance": H[0, :32]}, ValueError, r"shape \(32,\), but must be \(512,\)"),
        ({"hessian": X}, ValueError, r"shape \(1500, 512\), but must be \(512, 512\)"),
        ({"importance": -H.diagonal()}, ValueError, "negative"),
        ({"hessian": H * np.nan}, ValueError, "hessian holds NaN"),
        ({"hessian": np.triu(H)}, ValueError, "not symmetric"),
        ({"hessian": 1 - np.eye(COLS) * 0.99}, ValueError, "positive semidefinite"),
        ({"importance": H[0] * 1j}, TypeError, "real numbers"),
        ({"hessian": H, "importance": H.diagonal()}, TypeError, "importance or hessian"),
    ],
)
def test_bad_statistics_are_refused(statistics, error, message):
    with pytest.raises(error, match=message):
        quantize(W, **statistics)


def test_the_linear_algebra_agrees_with_numpy():
    x = X[:, :450].astype(np.float64)
    total = np.zeros((450, 450), np.float32)
    for part in np.split(X[:, :450], 3):
        add_gram(total, part)
    np.testing.assert_allclose(mirror(total), x.T @ x, atol=1e-5 * H.max())
    factor_inverse(total)
    assert not np.tril(total, -1).any()
    np.testing.assert_allclose(total @ (x.T @ x) @ total.T, np.eye(450), atol=0.01)
