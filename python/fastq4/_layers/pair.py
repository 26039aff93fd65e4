"""`q4_matvec_pair`: two products of one input."""

from __future__ import annotations

from numpy.typing import ArrayLike

from .._compiler.compile import Compiled
from .._core.arrays import Floats
from .._core.checks import choice
from .._ops.call import begin
from .._ops.products import ROUNDINGS, q4_matvec, read_activations
from .._ops.weights import Weight
from .._tensor.q8 import Q8
from .composite import (
    as_operand,
    matrix_shape,
)


@Compiled
def _pair(w1: Weight, w2: Weight, x: Floats | Q8, precision: str) -> tuple[Floats, Floats]:
    call = begin("q4_matvec_pair", None)
    shape = read_activations(call, x)[1]
    for name, w in (("w1", w1), ("w2", w2)):
        cols = matrix_shape(call, name, w)[1]
        if shape[-1:] != (cols,):
            raise call.error(f"x has shape {shape}, but {name} has {cols} columns")
    return q4_matvec(w1, x, precision=precision), q4_matvec(w2, x, precision=precision)


def q4_matvec_pair(
    w1: Weight,
    w2: Weight,
    x: ArrayLike | Q8,
    *,
    precision: str = "fast",
    backend: str | None = None,
) -> tuple[Floats, Floats]:
    """Computes `q4_matvec(w1, x), q4_matvec(w2, x)` in one native call, quantizing `x` once.

    `w1` is `(rows1, cols)`, `w2` is `(rows2, cols)` and `x` is `(..., cols)`. The results are
    `(..., rows1)` and `(..., rows2)`.
    """
    call = begin("q4_matvec_pair", backend)
    choice(call.function, "precision", precision, ROUNDINGS)
    if isinstance(x, Q8):
        x = Q8(call.array("x.values", x.values), call.floats("x.scales", x.scales))
    else:
        x = call.floats("x", x)
    weights = as_operand(call, "w1", w1), as_operand(call, "w2", w2)
    both: tuple[Floats, Floats] = _pair.run(call, (*weights, x, precision), {})
    return both
