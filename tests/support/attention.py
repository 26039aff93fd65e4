"""Checks of attention that the CPU and GPU tests share."""

import numpy as np
import pytest

import fastq4
from fastq4.testing import reference


def check_scores_of_a_thousand(normal, queries, sign, keys, atol):
    q, k, v = normal(queries, 2, 16), normal(keys, 2, 16), normal(keys, 2, 16)
    q[..., 0], k[..., 0] = 100, 40 * sign
    np.testing.assert_allclose(
        fastq4.causal_attention(q, k, v), reference.causal_attention(q, k, v), atol=atol
    )


def check_cache_overflow(route, which):
    """`route(cache, k, v)` appends. 65519 still rounds to 65504, and 65520 is too large."""
    cache, rows = fastq4.KVCache(9, 3, 33), np.ones((2, 2, 3, 33), "f4")
    for fits in (65519, -np.inf, np.nan):
        rows[which, -1, -1, -1] = fits
        route(cache, *rows)
    for too_large in (65520, -3e38):
        rows[which, -1, -1, -1] = too_large
        with pytest.raises(ValueError, match=f"a {('key', 'value')[which]} is larger than 65504"):
            route(cache, *rows)
        assert cache.position == 6
    cache.truncate(2)
    route(cache, *np.ones_like(rows))
    stored = cache.append(*rows[:, :0])[which]
    assert stored.shape[0] == 4 and stored.sum(dtype="f8") == 65504 + stored.size - 1


def check_q8_cache(normal, route, dim, chunks):
    """Appends chunks of these lengths, and attends from each. One key and one value are large."""
    q, (k, v) = normal(sum(chunks), 6, dim), normal(2, sum(chunks), 2, dim)
    k[1, 0, -1], v[2, 1, :32], v[3, 0, 0] = 30, 0, 1e5
    values, scales = reference.quantize_q8(np.stack([k, v]))
    rounded = values * scales.repeat(32, axis=-1)
    cache = fastq4.KVCache(len(q) + 1, 2, dim, "q8_0")
    parts = np.split(np.arange(len(q)), np.cumsum(chunks)[:-1])
    y = np.concatenate([route(cache, q[part], k[part], v[part]) for part in parts])
    np.testing.assert_array_equal([np.asarray(a) for a in cache.append(k[:0], v[:0])], rounded)
    np.testing.assert_allclose(y, reference.causal_attention(q, *rounded), rtol=1e-4, atol=1e-4)
    return y


def _append_and_attend(cache, q, k, v):
    return fastq4.causal_attention(q, *cache.append(k, v))


ATTEND_ROUTES = {"direct": _append_and_attend, "compiled": fastq4.compile(_append_and_attend)}

APPEND_ROUTES = {
    "direct": fastq4.KVCache.append,
    "compiled": fastq4.compile(lambda cache, k, v: cache.append(k * 1, v * 1) and None),
}


def check_reach_of_nan(normal, seq, which):
    arrays = normal(3, seq, 24)
    good = fastq4.causal_attention(*arrays, window=2)
    arrays[which, 2] = np.nan
    y = fastq4.causal_attention(*arrays, window=2)
    spoiled = [2] if which == 0 else [2, 3]
    assert np.isnan(y[spoiled]).all()
    np.testing.assert_allclose(np.delete(y, spoiled, 0), np.delete(good, spoiled, 0), atol=1e-5)
