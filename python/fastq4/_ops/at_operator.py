"""The `@` operator of quantized weights and of traced values."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.arrays import FLOAT32, Floats
from .._core.primitives import Activations, Operand
from .._core.tracing import refuse_while_tracing
from .._tensor.q8 import Q8
from .._tensor.qtensor import MatmulOperand, QTensor, Transposed
from .call import Call, begin
from .products import ROUNDINGS, check_length, emit_product, q4_matvec
from .weights import read_weights


def at_operator(left: Any, right: Any) -> Floats:
    """`left @ right` by NumPy's rules, where one side is weights or a traced value."""
    if type(left) is QTensor and _is_plain_vector(right, left):
        return q4_matvec(left, right)  # which has a fast path for this
    if type(right) is Transposed and _is_plain_vector(left, right.T):
        return q4_matvec(right.T, left)

    call = begin("matmul (@)", None)
    weights_on_left = isinstance(left, QTensor | Transposed) or (
        not isinstance(right, QTensor | Transposed) and len(np.shape(right)) == 1
    )
    w, x = (left, right) if weights_on_left else (right, left)
    if isinstance(x, Q8):
        if weights_on_left and len(np.shape(x.values)) > 1:
            raise call.error("the vectors of a Q8 are its rows, so a batch is x @ w.T, not w @ x")
        return q4_matvec(w if weights_on_left else w.T, x)
    floats = call.reals("x", x)
    if len(np.shape(w)) == 1:  # two vectors
        return at_operator(call.reals("w", w)[None], floats).reshape(())
    weights = read_weights(call, "w", w)
    if (
        len(weights.shape) > 2
        and floats.ndim == 1
        and not isinstance(w, QTensor)
        and weights_on_left
    ):
        return at_operator(w.reshape(-1, w.shape[-1]), floats).reshape(w.shape[:-1])
    if len(weights.shape) > 2:
        return _stacked_at(call, w, floats, weights_on_left)

    swaps = weights_on_left and floats.ndim > 1  # in w @ x, the vectors are x's columns
    floats = call.convert(floats.swapaxes(-1, -2) if swaps else floats, FLOAT32)
    weights, side = (weights, "columns") if weights_on_left else (weights.T, "rows")
    check_length(call, "each vector of x", floats.shape, "w", weights.shape[1], side)
    is_tensor = isinstance(w, QTensor | Transposed)
    y = emit_product(
        call,
        weights,
        Activations(floats),
        floats.shape,
        rounding=ROUNDINGS["fast"],
        sparse=is_tensor,
    )
    return y.swapaxes(-1, -2) if swaps else y


def _is_plain_vector(x: Any, w: QTensor) -> bool:
    """Whether `w @ x` is the product of a matrix and one float32 vector of the right length."""
    return type(x) is np.ndarray and x.dtype is FLOAT32 and x.ndim == 1 and x.shape == w._shape[1:]


def _stacked_at(call: Call, stack: QTensor, x: Operand, stack_on_left: bool) -> Floats:
    remedy = "multiply each in a loop, or use q4_matvec(w, x, experts=...)"
    refuse_while_tracing("@ with a stack of matrices", remedy)
    try:
        lead = np.broadcast_shapes(stack.shape[:-2], x.shape[:-2])
    except ValueError:
        raise call.error(f"shapes {stack.shape} and {x.shape} do not broadcast") from None
    x = np.broadcast_to(x, lead + x.shape[-2:])
    rows, cols = stack.shape[-2:]
    if stack_on_left:
        y = np.empty((*lead, rows, *x.shape[len(lead) + 1 :]), np.float32)
    else:
        y = np.empty((*x.shape[:-1], cols), np.float32)
    for index in np.ndindex(lead):
        own = index[len(lead) - stack.ndim + 2 :]
        matrix = stack[tuple(i % n for i, n in zip(own, stack.shape, strict=False))]
        y[index] = matrix @ x[index] if stack_on_left else at_operator(x[index], matrix)
    return y


def _reflected(right: Any, left: Any) -> Floats:
    return at_operator(left, right)


MatmulOperand.__matmul__ = at_operator
MatmulOperand.__rmatmul__ = _reflected
