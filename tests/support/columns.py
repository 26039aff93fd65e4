"""Gives weights a random column order and input scales, as a folder's reader may."""

import numpy as np

from fastq4._tensor.columns import make_columns
from fastq4._tensor.qtensor import wrap


def with_columns(w, cols=None, *, ordered=True, scaled=True, seed=0):
    """`w` becomes the stored matrix. If `cols` is fewer than it has, the others are padding."""
    rng, stored = np.random.default_rng(seed), w.shape[-1]
    cols = cols or stored
    order = np.maximum(rng.permutation(stored) - (stored - cols), -1) if ordered else None
    scales = 2.0 ** rng.integers(-2, 2, cols) * rng.choice([-1, 1], cols) if scaled else None
    return wrap(w._matrix, (*w.shape[:-1], cols), w.is_packed, make_columns(cols, order, scales))
