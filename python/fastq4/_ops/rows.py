"""`softmax`, `top_k` and `concatenate`, and the sum that mixes experts' outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core import _fastq4
from .._core.arrays import INT64, Floats
from .._core.checks import integer, number
from .._core.primitives import Concatenate, Operand, Softmax, TopK, WeightedSum
from .call import Call, begin

MAX_TOP_K_COLS = 2**31 - 1


def softmax(
    x: ArrayLike, *, scale: float = 1.0, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `exp(scale * x) / sum(exp(scale * x))` along the last axis, without overflow.

    `x` and the result are `(..., cols)`. An element of `-inf` gets 0. A row gives NaN if it holds
    NaN or `inf`, or only `-inf`.
    """
    call = begin("softmax", backend)
    floats, rows, cols = _read_rows(call, x)
    scale = number(call.function, "scale", scale)
    y: Floats = call.result(floats.shape, out, ("x",))
    call.run(Softmax(floats, y, rows, cols, scale))
    return y


def top_k(x: ArrayLike, k: int, *, backend: str | None = None) -> tuple[Floats, NDArray[np.int64]]:
    """Returns `(values, indices)` of the `k` largest elements along the last axis, largest first.

    `x` is `(..., cols)`, and is compared as float32. Both results are `(..., k)`, and the indices
    are int64. A tie goes to the lower index, and a NaN counts as the largest.
    """
    call = begin("top_k", backend)
    floats, rows, cols = _read_rows(call, x)
    k = integer(call.function, "k", k, 0)
    if k > cols:
        raise call.error(f"k is {k}, but x has only {cols} columns")
    if cols > MAX_TOP_K_COLS:
        raise call.error(f"x has {cols} columns, but the most is {MAX_TOP_K_COLS}")
    shape = (*floats.shape[:-1], k)
    values, indices = call.new(shape), call.new(shape, INT64)
    call.run(TopK(floats, values, indices, rows, cols, k))
    return values, indices


def concatenate(
    arrays: Sequence[ArrayLike],
    axis: int = -1,
    *,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Joins a list of arrays along `axis`, as float32. Their other axes must be equally long."""
    call = begin("concatenate", backend)
    if not isinstance(arrays, Sequence) or isinstance(arrays, str | bytes):
        kind = type(arrays).__name__
        raise TypeError(f"{call.function}: arrays must be a list or a tuple, not {kind}")
    parts = [call.floats(f"arrays[{index}]", array) for index, array in enumerate(arrays)]
    if not parts:
        raise call.error("arrays is empty")
    shape = parts[0].shape
    if not shape:
        raise call.error("arrays[0] is a scalar, which has no axis")
    axis = integer(call.function, "axis", axis, -len(shape), len(shape) - 1) % len(shape)
    before, after = shape[:axis], shape[axis + 1 :]
    for index, part in enumerate(parts):
        if part.ndim != len(shape) or part.shape != (*before, part.shape[axis], *after):
            raise call.error(
                f"arrays[{index}] has shape {part.shape} and arrays[0] has {shape}, "
                f"but they may differ only along axis {axis}"
            )
    y: Floats = call.result((*before, sum(part.shape[axis] for part in parts), *after), out)
    _join(call, [part for part in parts if part.size], math.prod(before), y)
    return y


def _join(call: Call, parts: list[Operand], rows: int, y: Operand) -> None:
    """Joins matrices of `rows` rows. If there are too many for one step, it joins groups first."""
    most = _fastq4.MAX_CONCATENATED
    while len(parts) > most:
        groups = [parts[first : first + most] for first in range(0, len(parts), most)]
        parts = [call.new((sum(part.size for part in group),)) for group in groups]
        for group, joined in zip(groups, parts, strict=True):
            _join(call, group, rows, joined)
    call.run(Concatenate(tuple(parts), tuple(part.size // rows for part in parts), y, rows))


def weighted_sum(call: Call, weights: Floats, x: Floats) -> Floats:
    """From contiguous `(..., terms)` and `(..., terms, cols)` to `(..., cols)`."""
    *rows, terms, cols = x.shape
    y: Floats = call.new((*rows, cols))
    call.run(WeightedSum(x, weights, y, math.prod(rows), terms, cols))
    return y


def _read_rows(call: Call, x: ArrayLike) -> tuple[Operand, int, int]:
    floats = call.floats("x", x)
    if floats.ndim == 0:
        raise call.error("x is a scalar, but must be (..., cols)")
    return floats, math.prod(floats.shape[:-1]), floats.shape[-1]
