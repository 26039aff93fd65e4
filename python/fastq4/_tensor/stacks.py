"""Rearranges stacks of experts, in any format. The weights must not be packed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import Shape
from .matrix import row_planes
from .qtensor import QTensor, wrap


def reshape(w: QTensor, shape: Shape) -> QTensor:
    """A view with the same rows. A stack stores its experts as one tall matrix."""
    return wrap(w._matrix, shape, w._is_packed, w._columns)


def stack(matrices: Sequence[QTensor]) -> QTensor:
    """Copies matrices of one shape into a stack."""
    if any(w._matrix.scales is not None for w in matrices):
        matrices = [_with_row_factors(w) for w in matrices]
    first = matrices[0]
    if any(_encoding(w) != _encoding(first) for w in matrices):
        raise ValueError(
            "the experts of a stack must all have the same format and group size, and one shape"
        )
    if not all(
        np.array_equal(w.column_order, first.column_order)  # type: ignore[arg-type]
        and np.array_equal(w.input_scales, first.input_scales)  # type: ignore[arg-type]
        for w in matrices
    ):
        raise ValueError(
            "the experts of a stack must all have the same column order and input scales; "
            "quantizing with desc_act, actorder or pre_quant_scale gives each its own"
        )
    planes = [row_planes(w._matrix) for w in matrices]
    joined: dict[str, Any] = {
        name: np.concatenate([each[name] for each in planes]) for name in planes[0]
    }
    matrix = first._matrix._replace(rows=len(joined["data"]), **joined)
    return wrap(matrix, (len(matrices), *first.shape), columns=first._columns)


def _with_row_factors(w: QTensor) -> QTensor:
    """Factors are optional, so that one `nvfp4` expert may have them and another not."""
    if not w._format.has_factors or w._matrix.scales is not None:
        return w
    ones = np.ones((w._matrix.rows, 2), np.float32)
    return wrap(w._matrix._replace(scales=ones), w.shape, columns=w._columns)


def _encoding(w: QTensor) -> object:
    """Everything about a matrix but the contents of its rows."""
    return w._matrix._replace(**{name: p.dtype for name, p in row_planes(w._matrix).items()})


def rows_of_each(w: QTensor, rows: slice) -> QTensor:
    """Copies the same rows of each expert of a 3-D stack."""
    count, length, cols = w.shape
    kept = np.arange(count * length).reshape(count, length)[:, rows]
    planes = {name: plane[kept.ravel()] for name, plane in row_planes(w._matrix).items()}
    matrix = w._matrix._replace(rows=kept.size, **planes)
    return wrap(matrix, (*kept.shape, cols), columns=w._columns)
