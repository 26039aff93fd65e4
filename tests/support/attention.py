"""Checks of attention that the CPU and GPU tests share."""

import numpy as np

import fastq4
from fastq4.testing import reference


def check_scores_of_a_thousand(normal, queries, sign, keys, atol):
    q, k, v = normal(queries, 2, 16), normal(keys, 2, 16), normal(keys, 2, 16)
    q[..., 0], k[..., 0] = 100, 40 * sign
    np.testing.assert_allclose(
        fastq4.causal_attention(q, k, v), reference.causal_attention(q, k, v), atol=atol
    )


def check_reach_of_nan(normal, seq, which):
    arrays = normal(3, seq, 24)
    good = fastq4.causal_attention(*arrays, window=2)
    arrays[which, 2] = np.nan
    y = fastq4.causal_attention(*arrays, window=2)
    spoiled = [2] if which == 0 else [2, 3]
    assert np.isnan(y[spoiled]).all()
    np.testing.assert_allclose(np.delete(y, spoiled, 0), np.delete(good, spoiled, 0), atol=1e-5)
