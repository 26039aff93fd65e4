"""The public `quantize`, and the checks of its statistics."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import FLOAT32, Array, Shape, as_array, clean
from .._core.formats import BFLOAT16_BITS, is_float
from .._ops.quantize import open_source, round_to_nearest
from .._tensor.qtensor import QTensor
from .layouts import LAYOUTS
from .rounding import recalibrate
from .statistics import Hessian, Importance, Statistics

_BAND = 256


def quantize(
    w: QTensor | ArrayLike,
    format: str = "q4_0",
    *,
    group_size: int | None = None,
    importance: ArrayLike | None = None,
    hessian: ArrayLike | None = None,
) -> QTensor:
    """Quantizes floats of shape `(..., rows, cols)`, or another QTensor's values, to `format`.

    `cols` must be a multiple of the format's block. `group_size` (32, 64 or 128; default 64) is
    only for `nf4`, `fp4` and the affine formats. The affine formats' scales and biases get the
    float type of `w`, as in MLX.

    `i2_s` keeps weights that are already ternary. It rounds others to multiples of their mean
    magnitude, as BitNet b1.58 does.

    Given one of these statistics of typical inputs `x`, it lowers the error of `x @ w.T` instead
    of the error of `w`. The result is an ordinary tensor of the format.

    - `importance`, `(cols,)`: the mean square of each input. It weights the search for scales.
    - `hessian`, `(cols, cols)`: `x.T @ x`. Later columns also make up for each rounding error.
    """
    if importance is None and hessian is None:
        return round_to_nearest(w, format, group_size=group_size)
    if importance is not None and hessian is not None:
        raise TypeError("quantize: give importance or hessian; a hessian's diagonal is the other")
    w = w if isinstance(w, QTensor) else as_array("quantize", "w", w)
    cols = open_source(w)[0][-1]
    if hessian is None:
        squares = _read("importance", importance, (cols,))
        return calibrated(w, format, group_size, Importance(squares) if cols else None)
    matrix = _read("hessian", hessian, (cols, cols))
    _check_symmetry(matrix)
    return calibrated(w, format, group_size, Hessian(matrix) if cols else None)


def calibrated(
    w: QTensor | Array, format: str, group_size: int | None, statistics: Statistics | None
) -> QTensor:
    """Plain rounding comes first. It checks the weights, and chooses any scale of the tensor."""
    result = round_to_nearest(w, format, group_size=group_size)
    if statistics is not None and result.format in LAYOUTS:
        recalibrate(result, open_source(w)[2], statistics)
    return result


def _read(name: str, value: ArrayLike | None, shape: Shape) -> Array:
    array = as_array("quantize", name, value)
    if not is_float(array.dtype) and array.dtype.kind not in "biu":
        raise TypeError(f"quantize: {name} must hold real numbers, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(
            f"quantize: {name} has shape {array.shape}, but must be {shape} "
            f"for the {shape[0]} columns of w"
        )
    if array.dtype == BFLOAT16_BITS or array.dtype.kind != "f" or array.itemsize < 4:
        array = clean(array, FLOAT32)
    if not np.isfinite(array).all():
        raise ValueError(f"quantize: {name} holds NaN or infinity")
    if ((array if array.ndim == 1 else array.diagonal()) < 0).any():
        where = "" if array.ndim == 1 else " on its diagonal"
        raise ValueError(f"quantize: {name} has a negative value{where}, but holds sums of squares")
    return array


def _check_symmetry(matrix: Array) -> None:
    tolerance = 0.01 * matrix.diagonal().max(initial=0)
    for first in range(0, len(matrix), _BAND):
        band = slice(first, first + _BAND)
        if np.abs(matrix[band, first:] / 2 - matrix[first:, band].T / 2).max() > tolerance / 2:
            raise ValueError("quantize: hessian is not symmetric; it must be x.T @ x")
