"""On the CPU, a vector or a query gives the same bits alone as in any batch."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import fastq4
from fastq4 import KVCache
from fastq4.testing import reference, weights_like


def assert_same_bits(actual, expected):
    """Tells -0 from +0, but not one NaN from another."""

    def bits(array):
        return np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32)

    np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)


def pieces(length, sizes):
    """Cuts range(length) into slices of these sizes, repeated."""
    start = 0
    for size in itertools.cycle(sizes):
        if start >= length:
            return
        yield slice(start, min(start + size, length))
        start += size


def check_any_split(function, length, sizes=(1, 2, 1, 3, 7, 1, 13, 50)):
    """`function(rows)` computes a slice of a batch. Returns the result for the whole batch."""
    with fastq4.options(threads=1):
        whole = function(slice(0, length))
    for rows, threads in zip(pieces(length, sizes), itertools.cycle((1, 2, 5))):
        with fastq4.options(threads=threads):
            assert_same_bits(function(rows), whole[rows])
    return whole


def check_attention(q, k, v, sizes=(1, 2, 1, 3, 7, 1, 13, 50), **options):
    def attend(rows):
        end = len(k) - len(q) + rows.stop
        return fastq4.causal_attention(q[rows], k[:end], v[:end], **options)

    return check_any_split(attend, len(q), sizes)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "window"),
    [
        (9, 3, 64, "f2", None),
        (2, 2, 128, "f4", None),
        (4, 1, 80, "f2", 150),
        (2, 1, 37, "f4", 5),
        (3, 3, 3, "f2", 128),
        (1, 1, 512, "f2", 1),
        (40, 1, 16, "f4", 33),
    ],
)
def test_attention(heads, kv_heads, dim, dtype, window, normal, isa):
    q, (k, v) = 2 * normal(80, heads, dim), normal(2, 300, kv_heads, dim).astype(dtype)
    y = check_attention(q, k, v, window=window)
    np.testing.assert_allclose(y, reference.causal_attention(q, k, v, window=window), atol=2e-5)


def test_attention_with_sinks(normal, isa):
    check_attention(normal(40, 4, 32), *normal(2, 150, 2, 32), sinks=normal(4) + 4)


def test_attention_of_every_query_alone(normal, isa):
    check_attention(*normal(3, 140, 1, 24), sizes=[1])


@pytest.mark.heavy
@pytest.mark.parametrize("window", [None, 1000, 1100])
def test_attention_whose_keys_take_several_passes(window, normal, isa):
    q, (k, v) = normal(9, 4, 512), normal(2, 2052, 1, 512).astype("f2")
    y = check_attention(q, k, v, sizes=(1, 3, 5), window=window)
    np.testing.assert_allclose(y, reference.causal_attention(q, k, v, window=window), atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("which", [0, 1, 2], ids="qkv")
def test_attention_beside_a_bad_value(which, value, normal, isa):
    arrays = normal(3, 150, 1, 20)
    arrays[which, [20, 127], 0, 17] = value
    y = check_attention(*arrays, sizes=(3, 1, 40), window=9)
    assert np.isfinite(np.delete(y, [*range(20, 29), *range(127, 136)], 0)).all()


def test_attention_whose_sums_underflow_to_zero(normal, isa):
    q, k = normal(2, 40, 1, 8)
    v = np.where(np.arange(40) % 4 == 3, 0, -1e-45).astype("f4").repeat(8).reshape(k.shape)
    check_attention(9 * q, k, v, sizes=[1], window=3)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("capacity", [200, 1001])
@pytest.mark.parametrize("compiles", [False, True], ids=["direct", "compiled"])
def test_attention_through_a_cache(compiles, capacity, dtype, normal):
    q, (k, v) = normal(200, 4, 32), normal(2, 200, 2, 32)
    whole = fastq4.causal_attention(q, k.astype(dtype), v.astype(dtype), window=150)

    def step(q, k, v, cache):
        return fastq4.causal_attention(q, *cache.append(k, v), window=150)

    run, cache = fastq4.compile(step) if compiles else step, KVCache(capacity, 2, 32, dtype)
    for rows in pieces(200, (1, 3, 29)):
        assert_same_bits(run(q[rows], k[rows], v[rows], cache), whole[rows])


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["fast", "float32"])
def test_matvec(precision, format, layout, normal, isa):
    w, x = layout(weights_like(normal(21, 768), format)), normal(27, 768)
    check_any_split(lambda rows: fastq4.q4_matvec(w, x[rows], precision=precision), len(x))


@pytest.mark.heavy
def test_vecmat_with_zeros(format, layout, rng, normal, isa):
    w = layout(weights_like(normal(300, 256), format))
    a = normal(27, 300) * (rng.random((27, 300)) < 0.3)
    check_any_split(lambda rows: fastq4.q4_vecmat(a[rows], w), len(a))


def test_i2_s_with_every_code(rng, normal, isa):
    w = fastq4.QTensor.from_buffer(rng.bytes(128 * 32), "i2_s", (128, 128), scale=0.7)
    x = normal(4, 128)
    check_any_split(lambda rows: fastq4.q4_matvec(w, x[rows], precision="float32"), len(x))
    check_any_split(lambda rows: fastq4.q4_vecmat(x[rows], w), len(x))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_vecmat_hides_a_bad_row_from_the_vectors_that_skip_it(value, normal, isa):
    a, w = normal(20, 40), normal(40, 64)
    w[7, 3], a[::2, 7] = value, 0
    y = check_any_split(lambda rows: fastq4.q4_vecmat(a[rows], w), len(a))
    assert np.isfinite(y[::2]).all() and not np.isfinite(y[1::2, 3]).any()


def test_vecmat_whose_sums_underflow_to_zero(isa):
    a, w = np.array([[1e-30, 0], [1, 1]], "f4"), np.array([[-1e-30] * 8, [1] * 8], "f4")
    check_any_split(lambda rows: fastq4.q4_vecmat(a[rows], w), len(a))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("transposed", [False, True], ids=["matmul", "matmul_transb"])
def test_dense_products(transposed, order, dtype, normal, isa):
    a, b = normal(140, 531), normal(531, 37)
    b = np.asarray(b.T if transposed else b, dtype, order=order)
    product = fastq4.matmul_transb if transposed else fastq4.matmul
    check_any_split(lambda rows: product(a[rows], b), len(a))


@pytest.mark.parametrize("precision", ["fast", "float32"])
def test_experts(precision, rng, normal, isa):
    w, x = fastq4.quantize(normal(3, 20, 64)), normal(60, 1, 64)
    ids = rng.integers(3, size=(60, 2))
    check_any_split(
        lambda rows: fastq4.q4_matvec(w, x[rows], experts=ids[rows], precision=precision), len(x)
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu2"])
def test_gates(activation, normal, isa):
    gate, up, x = *map(fastq4.quantize, normal(2, 37, 64)), normal(30, 64)

    def gated(x):
        return fastq4.geglu(
            fastq4.q4_matvec(gate, x), fastq4.q4_matvec(up, x), activation=activation
        )

    whole = check_any_split(lambda rows: gated(x[rows]), len(x))
    fused = fastq4.compile(gated)
    assert_same_bits(check_any_split(lambda rows: fused(x[rows]), len(x)), whole)


def test_norms_and_rotations(normal, isa):
    x, weight = normal(30, 3, 38), normal(38)
    check_any_split(lambda rows: fastq4.rms_norm(x[rows], weight), len(x))
    for style in ("half", "interleaved"):
        check_any_split(
            lambda rows, how=style: fastq4.rope(x[rows], 9000 + rows.start, style=how),
            len(x),
        )


@pytest.mark.parametrize("name", ["q4_0", "q6_k", "affine4"])
def test_matvec_over_several_ranges_of_columns(name, layout, normal, isa):
    """A small batch goes through its columns in ranges, with two panels at a time and one over."""
    w, x = layout(weights_like(normal(80, 2304) / 48, name)), normal(19, 2304)
    whole = fastq4.q4_matvec(w, x)
    np.testing.assert_allclose(whole, reference.q4_matvec(w, x), atol=2e-5)
    for count in (1, 2, 3, 5, 7, 12):
        assert_same_bits(fastq4.q4_matvec(w, x[:count]), whole[:count])


@pytest.mark.parametrize(("rows", "cols"), [(700, 1120), (8300, 1024)])
def test_vecmat_of_a_batch_that_goes_band_by_band(rows, cols, normal):
    """One thread takes that path from 1024 columns. The second shape needs two passes."""
    data = np.tile(fastq4.quantize(normal(100, cols)).data, (rows // 100, 1))
    w, a = fastq4.QTensor.from_buffer(data, "q4_0", (rows, cols)), normal(13, rows)
    a[:, 40:90] = 0
    with fastq4.options(threads=1, backend="cpu"):
        np.testing.assert_array_equal(a @ w, [vector @ w for vector in a])
