"""Attention at its edges, and the KV cache."""

import copy

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache
from support.attention import (
    APPEND_ROUTES,
    check_cache_overflow,
    check_reach_of_nan,
    check_scores_of_a_thousand,
)
from support.systems import PEAK_BYTES


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_of_a_thousand(queries, sign, normal, isa):
    check_scores_of_a_thousand(normal, queries, sign, keys=600, atol=1e-3)


@pytest.mark.parametrize("seq", [5, 120])
@pytest.mark.parametrize("which", [0, 1, 2], ids="qkv")
def test_nan_reaches_only_the_queries_that_see_it(seq, which, normal, isa):
    check_reach_of_nan(normal, seq, which)


@pytest.mark.parametrize("queries", [1, 40])
def test_extreme_sinks(queries, normal, isa):
    q, (k, v) = normal(queries, 4, 32), normal(2, 200, 2, 32)
    y = fastq4.causal_attention(q, k, v, sinks=[-np.inf, -1000, 1000, np.nan])
    assert y[:, :2].tobytes() == fastq4.causal_attention(q, k, v)[:, :2].tobytes()
    assert not y[:, 2].any() and np.isnan(y[:, 3]).all()
    with pytest.raises(ValueError, match=r"sinks has shape \(2,\), but q has 4 heads"):
        fastq4.causal_attention(q, k, v, sinks=[0, 0])


def test_the_rows_that_append_returns_are_read_only(normal):
    for rows in KVCache(4, 1, 8).append(*normal(2, 3, 8)):
        with pytest.raises(ValueError, match="read-only"):
            rows[0] = 0


def test_a_window_of_one_returns_the_values(normal):
    q, k, v = normal(3, 30, 8)
    np.testing.assert_array_equal(fastq4.causal_attention(q, k, v, window=1), v)


def test_memory_is_linear_in_the_sequence(run_python):
    script = """
        x = np.ones((8192, 8), "f4")
        fastq4.causal_attention(x[:99], x, x)
        before = peak_bytes()
        fastq4.causal_attention(x, x, x)
        print(peak_bytes() - before)
    """
    growth = int(run_python(PEAK_BYTES + script, FASTQ4_THREADS="2"))
    assert growth < 16 << 20  # all the scores would take 256 MiB


@pytest.mark.parametrize(
    ("q", "kv", "message"),
    [
        ((3, 4, 8), (2, 4, 8), "3 positions, but k has only 2"),
        ((1, 4, 8), (2, 3, 8), "4 heads, which is not a multiple of the 3"),
        ((1, 4, 8), (2, 4, 9), "size 8, but k has 9"),
        ((1, 513), (1, 513), "from 1 to 512"),
        ((8,), (8,), r"\(seq, heads, dim\)"),
    ],
)
def test_bad_shapes(q, kv, message):
    with pytest.raises(ValueError, match=message):
        fastq4.causal_attention(np.ones(q), np.ones(kv), np.ones(kv))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cache(dtype, normal, isa):
    cache, (k, v) = KVCache(5, 2, 9, dtype), normal(2, 5, 2, 9)
    cache.append(k[:3], v[:3])
    keys, values = cache.append(k[3:].astype(dtype), v[3:].astype(dtype))
    np.testing.assert_array_equal(keys, k.astype(dtype), strict=True)
    np.testing.assert_array_equal(values, v.astype(dtype), strict=True)

    with pytest.raises(ValueError, match="holds 5 of its capacity of 5"):
        cache.append(k[:1], v[:1])
    with pytest.raises(ValueError, match="at most 5"):
        cache.truncate(6)
    cache.truncate(1)
    with pytest.raises(ValueError, match=r"\(seq, 2, 9\)"):
        cache.append(k[:1, :1], v[:1, :1])
    assert cache.position == 1
    keys, _ = cache.append(keys[:3], values[:3])  # its own rows, overlapping
    np.testing.assert_array_equal(keys, k[[0, 0, 1, 2]].astype(dtype))
    cache.reset()
    assert cache.position == 0


@pytest.mark.parametrize("route", APPEND_ROUTES)
@pytest.mark.parametrize("which", [0, 1], ids="kv")
def test_a_value_too_large_for_a_float16_cache_is_refused(route, which, isa):
    check_cache_overflow(APPEND_ROUTES[route], which)


@pytest.mark.parametrize("wrap", [lambda f: f, fastq4.compile], ids=["direct", "compiled"])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 10**5), ("float16", 1e300), ("float32", 1e300)]
)
def test_integers_and_float64_that_are_too_large_are_refused(dtype, value, wrap):
    cache, rows = KVCache(2, 1, 4, dtype), np.full((1, 4), value)
    with pytest.raises(ValueError, match="float16"):
        wrap(lambda cache, rows: cache.append(rows, rows) and None)(cache, rows)
    assert cache.position == 0


def test_a_layer_that_overflows_its_cache_is_right_with_a_float32_one(normal):
    weights = dict(
        zip(["q", "k", "v", "o", "gate", "up", "down"], normal(7, 32, 32) / 6, strict=True)
    )
    layer = fastq4.Layer(**weights, heads=1, kv_heads=1, v_bias=np.full(32, 1e5))
    cache, x = KVCache(4, 1, 32), normal(2, 32)
    with pytest.raises(ValueError, match="full_layer: a value is larger than 65504"):
        fastq4.full_layer(layer, x, cache)
    assert cache.position == 0
    y = fastq4.full_layer(layer, x, KVCache(4, 1, 32, "float32"))
    np.testing.assert_array_equal(y, fastq4.full_layer(layer, x))


def test_a_cache_that_changes_during_a_call_is_an_error():
    cache, row = KVCache(4, 1, 4), np.ones((1, 4), "f4")

    class AppendsWhenRead:
        def __array__(self, *_, **__):
            cache.append(row, row)
            return row

    with pytest.raises(RuntimeError, match="only one thread at a time"):
        cache.append(AppendsWhenRead(), row)
    assert cache.position == 1


def test_a_copy_of_a_cache_has_its_own_rows():
    cache, row = KVCache(4, 1, 4), np.ones((1, 4), "f4")
    cache.append(row, row)
    twin = copy.copy(cache)
    keys, _ = cache.append(2 * row, row)
    assert twin.append(3 * row, row)[0][:, 0, 0].tolist() == [1, 3]
    assert keys[:, 0, 0].tolist() == [1, 2]
