"""Products of weights and activations."""

import math
import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _fastq4
from .._backends.dispatch import device_for
from .._core.arrays import FLOAT32, INT8, Floats, Shape, dense_dtype
from .._core.checks import choice
from .._core.formats import is_float
from .._core.primitives import GROUP, Activations, ExpertMatvec, Matvec, Operand, Vecmat
from .._core.settings import current, state
from .._tensor.qtensor import QTensor, Transposed
from .call import Call, begin
from .elementwise import copy_into, multiply
from .quantize import Q8
from .weights import Weight, Weights, dense_weights, read_experts, read_weights

ROUNDS = {"fast": True, "float32": False}
# With more rows than these, a BLAS is faster at float32 products.
_MOST_ROWS_ACROSS, _MOST_ROWS_ALONG = 12, 48


def q4_matvec(
    w: Weight,
    x: ArrayLike | Q8,
    *,
    precision: str = "fast",
    experts: ArrayLike | None = None,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """`np.matvec(dequantize(w), x)`: `x` is `(..., cols)`, and the result `(..., rows)`.

    `precision="fast"` may round `x` as `quantize_q8` does; `"float32"` does not. A stack of shape
    `(n, rows, cols)` needs `experts`, ids `(..., k)`: `x` is then `(..., 1 or k, cols)`, and the
    result `(..., k, rows)`.
    """
    if (
        type(w) is QTensor
        and len(w._shape) == 2
        and experts is None
        and out is None
        and backend is None
        and state.trace is None
        and precision == "fast"
        and not state.profiles
    ):
        settings = current()
        y = _fastq4.plain_matvec(w._matrix, x, settings) if settings.backend == "cpu" else None
        if y is not None:
            return y

    call = begin("q4_matvec", backend)
    rounds = choice(call.function, "precision", precision, ROUNDS)
    if experts is not None:
        return _expert_matvec(call, w, x, experts, rounds, out)
    weights = read_weights(call, "w", w)
    activations, shape = read_activations(call, x)
    _check_length(call, "x", shape, "w", weights.shape[-1], "columns")
    if len(weights.shape) != 2:
        raise call.error(f"w is a stack of shape {weights.shape}; pass experts, or take w[e]")
    return _multiply(call, weights, activations, shape, rounds=rounds, out=out)


def q4_vecmat(
    a: ArrayLike, w: Weight, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """`np.vecmat(a, dequantize(w))`: `a` is `(..., rows)`, and the result `(..., cols)`.

    `a` is never rounded. Rows for which every vector of `a` is zero are not read.
    """
    call = begin("q4_vecmat", backend)
    weights = read_weights(call, "w", w)
    if len(weights.shape) != 2:
        raise call.error(f"w is a stack of shape {weights.shape}; take one matrix with w[e]")
    floats = call.floats("a", a)
    _check_length(call, "a", floats.shape, "w", weights.shape[0], "rows")
    return _multiply(call, weights.T, Activations(floats), floats.shape, sparse=True, out=out)


def matmul(
    a: ArrayLike, b: Weight, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Dense `a @ b` in float32: `a` is `(..., k)` and `b` is `(k, n)`."""
    return _dense_product(begin("matmul", backend), a, b, False, out)


def matmul_transb(
    a: ArrayLike, b: Weight, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Dense `a @ b.T` in float32: `a` is `(..., k)` and `b` is `(n, k)`."""
    return _dense_product(begin("matmul_transb", backend), a, b, True, out)


def at_operator(left: Any, right: Any) -> Floats:
    """`left @ right` as NumPy means it, where either side is weights or a traced value."""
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

    swaps = weights_on_left and floats.ndim > 1  # its vectors are columns
    floats = call.convert(floats.swapaxes(-1, -2) if swaps else floats, FLOAT32)
    weights, side = (weights, "columns") if weights_on_left else (weights.T, "rows")
    _check_length(call, "each vector of x", floats.shape, "w", weights.shape[1], side)
    is_tensor = isinstance(w, QTensor | Transposed)
    y = _multiply(call, weights, Activations(floats), floats.shape, rounds=True, sparse=is_tensor)
    return y.swapaxes(-1, -2) if swaps else y


def _stacked_at(call: Call, stack: QTensor, x: Operand, stack_on_left: bool) -> Floats:
    if state.trace is not None:
        raise TypeError(
            "@ with a stack of matrices cannot be traced; multiply each in a loop, "
            "or use q4_matvec(w, x, experts=...)"
        )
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


def _check_length(call: Call, name: str, shape: Shape, other: str, wanted: int, unit: str) -> None:
    if not shape:
        raise call.error(f"{name} is a scalar, but {other} has {wanted} {unit}")
    if shape[-1] != wanted:
        raise call.error(f"{name} has {shape[-1]} elements, but {other} has {wanted} {unit}")


def read_activations(call: Call, x: Any) -> tuple[Activations, Shape]:
    if not isinstance(x, Q8):
        floats = call.floats("x", x)
        return Activations(floats), floats.shape
    values, scales = call.array("x.values", x.values), call.floats("x.scales", x.scales)
    if values.dtype != INT8:
        raise TypeError(f"{call.function}: x.values must be int8, not {values.dtype}")
    shape = values.shape
    if not shape or shape[-1] % GROUP or scales.shape != (*shape[:-1], shape[-1] // GROUP):
        raise call.error(
            f"x.values has shape {shape} and x.scales {scales.shape}, "
            f"but a Q8 has one scale for each {GROUP} values of its last axis"
        )
    return Activations(None, call.convert(values, INT8), scales), shape


def _multiply(
    call: Call,
    weights: Weights,
    x: Activations,
    shape: Shape,
    *,
    rounds: bool = False,
    sparse: bool = False,
    out: Floats | None = None,
) -> Floats:
    """`x @ weights.T`, by whichever kernel reads the matrix along its stored rows."""
    y: Floats = call.result((*shape[:-1], weights.shape[0]), out)
    vectors = math.prod(shape[:-1])
    if not weights.transposed:
        call.run(Matvec((weights.matrix,), (y,), x, vectors, rounds))
        return y
    floats = x.floats
    if floats is None:
        floats = multiply(
            x.values.reshape(*x.scales.shape, GROUP), x.scales[..., None], backend=call.backend
        )
    call.run(Vecmat(weights.matrix, floats, y, vectors, sparse))
    return y


def _expert_matvec(
    call: Call, w: Weight, x: Any, experts: ArrayLike, rounds: bool, out: Floats | None
) -> Floats:
    first, count, step = read_experts(call, w)
    activations, shape = read_activations(call, x)
    _check_length(call, "x", shape, "w", first.cols, "columns")
    ids = call.integers("experts", experts)
    if ids.ndim == 0:
        raise call.error("experts must be (..., k), not a scalar; w[e] is one expert")
    *tokens, k = ids.shape
    if shape[:-1] not in ((*tokens, 1), (*tokens, k)):
        raise call.error(
            f"x has shape {shape}, but experts of shape {ids.shape} need "
            f"{(*tokens, 1, shape[-1])} or {(*tokens, k, shape[-1])}"
        )
    y: Floats = call.result((*ids.shape, first.rows), out)
    sharing = k if shape[-2] == 1 else 1
    call.run(ExpertMatvec(first, count, step, ids, ids.size, sharing, activations, y, rounds))
    return y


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
    _check_length(call, "each row of a", floats.shape, "b", weights.shape[1], side)

    vectors = math.prod(floats.shape[:-1])
    suits_blas = type(b) is np.ndarray and b.dtype == FLOAT32 and b.flags.forc and b.flags.aligned
    most_rows = _MOST_ROWS_ACROSS if weights.transposed else _MOST_ROWS_ALONG
    rows, cols = weights.shape
    suits_blas = suits_blas and vectors > most_rows and state.trace is None
    if not suits_blas or device_for(call.function, call.settings.backend, vectors * rows * cols):
        return _multiply(call, weights, Activations(floats), floats.shape, out=out)

    y: Floats = call.result((*floats.shape[:-1], rows), out)
    start = time.perf_counter_ns()
    with np.errstate(all="ignore"):
        flat = np.asarray(y).reshape(vectors, rows)
        np.matmul(floats.reshape(vectors, cols), b.T if transposed else b, out=flat)
    timing = ("numpy.matmul", time.perf_counter_ns() - start, floats.nbytes + b.nbytes + y.nbytes)
    for profile in state.profiles:
        profile._record("cpu", [timing])
    return y
