"""The linear algebra of calibration, on fastq4's own products.

With NumPy's BLAS, the last bits of a result, and so the quantized bytes, could depend on the
number of threads.
"""

import numpy as np

from .._core.arrays import Floats
from .._ops.dense import matmul, matmul_transb
from .._ops.weights import Weight

_LEAF = 32  # LAPACK uses one thread for a matrix this small
_BAND = 192


def times(a: Floats, b: Weight) -> Floats:
    """`a @ b`"""
    return matmul(a, b, backend="cpu")


def times_transposed(a: Floats, b: Weight) -> Floats:
    """`a @ b.T`"""
    return matmul_transb(a, b, backend="cpu")


def add_gram(total: Floats, x: Floats) -> None:
    """Adds `x.T @ x` to the upper triangle of `total`. `mirror` then fills in the rest."""
    columns = np.ascontiguousarray(x.T)
    for first in range(0, len(columns), _BAND):
        band = slice(first, first + _BAND)
        total[band, first:] += times(columns[band], x[:, first:])


def mirror(matrix: Floats) -> Floats:
    """Copies the upper triangle that `add_gram` wrote to the lower one."""
    for first in range(_BAND, len(matrix), _BAND):
        band = slice(first, first + _BAND)
        matrix[band, :first] = matrix[:first, band].T
    return matrix


def factor_inverse(h: Floats) -> None:
    """Replaces `h` by the upper triangular `r` for which `r.T @ r` is its inverse.

    Raises `LinAlgError` unless `h` is positive definite.
    """
    if len(h) <= _LEAF:
        lower = np.linalg.cholesky(h[::-1, ::-1].astype(np.float64))
        h[:] = np.triu(np.linalg.inv(lower)[::-1, ::-1])
        return
    half = len(h) // 2
    first, corner, last = h[:half, :half], h[:half, half:], h[half:, half:]
    factor_inverse(last)
    coupling = times_transposed(corner, last)
    first -= times_transposed(coupling, coupling)
    factor_inverse(first)
    corner[:] = -times(times(first, coupling), last)
    h[half:, :half] = 0
