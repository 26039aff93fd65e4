"""`q4_matvec` and `q4_vecmat`: products of weights and activations."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import ArrayLike

from .._backends import profiler
from .._core import _fastq4
from .._core.arrays import INT8, Floats, Shape
from .._core.checks import choice
from .._core.primitives import GROUP, Activations, ExpertMatvec, Matvec, Operand, Vecmat
from .._core.settings import current
from .._core.tracing import tracing
from .._tensor.columns import Columns
from .._tensor.q8 import Q8
from .._tensor.qtensor import QTensor
from .call import Call, begin
from .columns import from_stored_columns, to_stored_columns
from .elementwise import multiply
from .weights import Weight, Weights, read_experts, read_weights

UNROUNDED = 0
ROUNDINGS = {"fast": 1, "float32": UNROUNDED, "fastest": 2}  # each precision's fq_rounding


def q4_matvec(
    w: Weight,
    x: ArrayLike | Q8,
    *,
    precision: str = "fast",
    experts: ArrayLike | None = None,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Multiplies each vector of `x` by the weights `w`, as `x @ dequantize(w).T` does.

    `w` is `(rows, cols)` in any format, `x` is `(..., cols)`, and the result is `(..., rows)`.
    With `precision="fast"`, `x` may be rounded to int8 as by `quantize_q8`. With `"float32"` it
    is not rounded. `"fastest"` may round it more coarsely, where that is faster.

    For a stack of shape `(n, rows, cols)`, `experts` holds the `(..., k)` indices of the matrices
    to use. `x` is then `(..., 1 or k, cols)`, and the result is `(..., k, rows)`.
    """
    # The commonest call skips the general path, whose checks cost microseconds.
    if (
        type(w) is QTensor
        and len(w._shape) == 2
        and w._columns is None
        and experts is None
        and out is None
        and backend is None
        and tracing.tracer is None
        and precision == "fast"
        and not profiler.active.profiles
    ):
        settings = current()
        y = _fastq4.plain_matvec(w._matrix, x, settings) if settings.backend == "cpu" else None
        if y is not None:
            return y

    call = begin("q4_matvec", backend)
    rounding = choice(call.function, "precision", precision, ROUNDINGS)
    if experts is not None:
        return _expert_matvec(call, w, x, experts, rounding, out)
    weights = read_weights(call, "w", w)
    activations, shape = read_activations(call, x)
    check_length(call, "x", shape, "w", weights.shape[-1], "columns")
    if len(weights.shape) != 2:
        raise call.error(f"w is a stack of shape {weights.shape}; pass experts, or take w[e]")
    return emit_product(call, weights, activations, shape, rounding=rounding, out=out)


def q4_vecmat(
    a: ArrayLike, w: Weight, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `a @ dequantize(w)`.

    `a` is `(..., rows)`, `w` is `(rows, cols)`, and the result is `(..., cols)`. `a` is never
    rounded. A row of `w` is not read if every vector of `a` multiplies it by zero.
    """
    call = begin("q4_vecmat", backend)
    weights = read_weights(call, "w", w)
    if len(weights.shape) != 2:
        raise call.error(f"w is a stack of shape {weights.shape}; take one matrix with w[e]")
    floats = call.floats("a", a)
    check_length(call, "a", floats.shape, "w", weights.shape[0], "rows")
    return emit_product(call, weights.T, Activations(floats), floats.shape, sparse=True, out=out)


def check_length(call: Call, name: str, shape: Shape, other: str, wanted: int, unit: str) -> None:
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


def emit_product(
    call: Call,
    weights: Weights,
    x: Activations,
    shape: Shape,
    *,
    rounding: int = UNROUNDED,
    sparse: bool = False,
    out: Floats | None = None,
) -> Floats:
    """Runs `x @ weights.T`, as a matvec or a vecmat: whichever reads along the stored rows."""
    y: Floats = call.result((*shape[:-1], weights.shape[0]), out)
    vectors = math.prod(shape[:-1])
    matrix, columns = weights.matrix, weights.columns
    if not weights.transposed:
        x, rounding = _for_stored_columns(call, columns, x, rounding)
        call.run(Matvec((matrix,), (y,), x, vectors, rounding))
        return y
    stored = call.new((*shape[:-1], matrix.cols)) if columns else y
    call.run(Vecmat(matrix, _as_floats(call, x), stored, vectors, sparse))
    if columns:
        from_stored_columns(call, columns, stored, y)
    return y


def _as_floats(call: Call, x: Activations) -> Operand:
    if x.floats is not None:
        return x.floats
    groups = x.values.reshape(*x.scales.shape, GROUP)
    return multiply(groups, x.scales[..., None], backend=call.backend).reshape(x.values.shape)


def _for_stored_columns(
    call: Call, columns: Columns | None, x: Activations, rounding: int
) -> tuple[Activations, int]:
    """A Q8's groups do not survive the mapping, so it becomes floats that are not rounded again."""
    if columns is None:
        return x, rounding
    floats = to_stored_columns(call, columns, _as_floats(call, x))
    return Activations(floats), UNROUNDED if x.floats is None else rounding


def _expert_matvec(
    call: Call, w: Any, x: Any, experts: ArrayLike, rounding: int, out: Floats | None
) -> Floats:
    first, count, step = read_experts(call, w)
    activations, shape = read_activations(call, x)
    columns = w._columns if isinstance(w, QTensor) else None
    check_length(call, "x", shape, "w", w.shape[-1] if columns else first.cols, "columns")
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
    activations, rounding = _for_stored_columns(call, columns, activations, rounding)
    slots_per_vector = k if shape[-2] == 1 else 1
    call.run(
        ExpertMatvec(first, count, step, ids, ids.size, slots_per_vector, activations, y, rounding)
    )
    return y
