"""The int8 KV cache."""

import copy
import pickle

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache
from support.attention import ATTEND_ROUTES, check_q8_cache


@pytest.mark.parametrize("dim", [32, 96, 128])
def test_it_attends_to_the_rounded_rows_with_the_same_bits_in_any_batch(dim, isa):
    def run(route, chunks):
        rng = np.random.default_rng(0)
        normal = lambda *shape: rng.standard_normal(shape, np.float32)  # noqa: E731
        return check_q8_cache(normal, ATTEND_ROUTES[route], dim, chunks)

    np.testing.assert_array_equal(run("direct", [140]), run("compiled", [3, 124, 1, 1, 1, 10]))


@pytest.mark.parametrize("seq", [1, 40])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("which", [0, 1], ids="kv")
def test_a_value_that_is_not_finite_reaches_the_queries_that_see_it(seq, bad, which, normal):
    q, rows = normal(seq, 1, 32), normal(2, 40, 1, 32)
    rows[which, 38, 0, 5] = bad
    y = fastq4.causal_attention(q, *KVCache(40, 1, 32, "q8_0").append(*rows))
    assert np.isnan(y[-2:]).all() and np.isfinite(y[:-2]).all()


def test_its_rows_can_be_sliced_decoded_and_passed_to_a_program(normal):
    q, (k, v) = normal(2, 4, 64), KVCache(9, 2, 64, "q8_0").append(*normal(2, 7, 2, 64))
    assert (k.shape, len(k), np.asarray(k).dtype) == ((7, 2, 64), 7, np.float32)
    for keys, values in ((k, v), (k[2:], v[2:]), (k[::2], v[::2])):
        expected = fastq4.causal_attention(q, np.asarray(keys), np.asarray(values))
        for attend in (fastq4.causal_attention, fastq4.compile(fastq4.causal_attention)):
            np.testing.assert_allclose(attend(q, keys, values), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"k has shape \(7, 2, 64\), but v has \(6, 2, 64\)"):
        fastq4.causal_attention(q, k, v[1:])
    with pytest.raises(TypeError, match="only be sliced by position"):
        k[:, 0]


def test_it_can_be_truncated_copied_and_pickled(normal):
    cache, rows = KVCache(9, 2, 32, "q8_0"), normal(2, 5, 2, 32)
    expected = np.asarray(cache.append(*rows.astype("f2"))[1])
    cache.truncate(3)
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert (twin.dtype, twin.head_dim, twin.position) == ("q8_0", 32, 3)
        np.testing.assert_array_equal(twin.append(*rows[:, 3:].astype("f2"))[1], expected)


def test_its_head_size_is_a_multiple_of_32():
    with pytest.raises(ValueError, match="multiple of 32, not 80"):
        KVCache(9, 2, 80, "q8_0")
    with pytest.raises(ValueError, match=r"the cache holds \(seq, 2, 32\)"):
        KVCache(9, 2, 32, "q8_0").append(*np.ones((2, 1, 2, 36)))
