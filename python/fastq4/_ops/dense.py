"""`matmul` and `matmul_transb`: products that never round the activations.

They never call NumPy's BLAS, whose result for a row depends on the other rows of the batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Floats, dense_dtype
from .._core.formats import is_float
from .._core.primitives import Activations
from .._tensor.qtensor import QTensor, Transposed
from .call import Call, begin
from .elementwise import copy_into
from .products import check_length, emit_product
from .weights import Weight, dense_weights, read_weights


def matmul(
    a: ArrayLike, b: Weight, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `a @ b` in float32. `a` is `(..., k)`, `b` is `(k, n)`, the result `(..., n)`."""
    return _dense_product(begin("matmul", backend), a, b, False, out)


def matmul_transb(
    a: ArrayLike, b: Weight, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `a @ b.T` in float32. `a` is `(..., k)`, `b` is `(n, k)`, the result `(..., n)`."""
    return _dense_product(begin("matmul_transb", backend), a, b, True, out)


def _dense_product(call: Call, a: Any, b: Any, transposed: bool, out: Floats | None) -> Floats:
    floats = call.floats("a", a)
    if not isinstance(b, QTensor | Transposed | bytes):
        b = call.reals("b", b)
    if isinstance(b, QTensor | Transposed | bytes) or b.dtype == np.uint8:
        weights = read_weights(call, "b", b)
    else:
        if b.ndim == 1:
            column = _dense_product(call, floats, b[None], True, None)
            return copy_into(call, column[..., 0], call.result(floats.shape[:-1], out))
        if b.ndim == 0:
            raise call.error("b is a scalar, but must be a matrix")
        b = b if is_float(b.dtype) else call.convert(b, dense_dtype(b.dtype))
        weights = dense_weights(call, b)
    if len(weights.shape) != 2:
        raise call.error(f"b must be a matrix, but has shape {weights.shape}")
    weights, side = (weights, "columns") if transposed else (weights.T, "rows")
    check_length(call, "each row of a", floats.shape, "b", weights.shape[1], side)
    return emit_product(call, weights, Activations(floats), floats.shape, out=out)
