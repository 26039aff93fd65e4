"""Reads a weight argument, a QTensor or a float array, as a `Matrix` for a step."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Shape, check_weight_dtype, dense_dtype
from .._core.formats import DENSE_FORMATS, is_float, type_letter
from .._core.primitives import Matrix, Operand
from .._tensor.columns import Columns
from .._tensor.qtensor import QTensor, Transposed
from .call import Call

Weight = QTensor | Transposed | ArrayLike


class Weights(NamedTuple):
    matrix: Matrix
    shape: Shape
    transposed: bool = False  # `matrix` holds the transpose of `shape`
    columns: Columns | None = None  # of `matrix`; every operation must apply them

    @property
    def T(self) -> "Weights":
        return Weights(self.matrix, self.shape[::-1], not self.transposed, self.columns)


def read_weights(call: Call, name: str, w: Any) -> Weights:
    if isinstance(w, QTensor):
        matrix = w._matrix
        for plane in (matrix.data, matrix.scales, matrix.biases):
            if plane is not None:
                call.array(name, plane)
        return Weights(matrix, w._shape, columns=w._columns)
    if isinstance(w, Transposed):
        return read_weights(call, name, w.T).T
    array = call.array(name, w)
    check_weight_dtype(call.function, name, w, array.dtype)
    if array.ndim < 2:
        raise call.error(f"{name} must be (..., rows, cols), but has shape {array.shape}")
    return dense_weights(call, array)


def read_experts(call: Call, w: Any, name: str = "w") -> tuple[Matrix, int, int]:
    """Returns a stack's first expert, the number of experts, and their stride in rows."""
    if not isinstance(w, QTensor | Transposed):
        array = call.array(name, w)
        if array.ndim == 3 and array.size and is_float(array.dtype):
            expert_bytes, row_bytes, step = array.strides
            is_readable = array.dtype == dense_dtype(array.dtype) and step == array.dtype.itemsize
            # A view such as stack[:, :half] is read in place too.
            if is_readable and row_bytes and expert_bytes % row_bytes == 0:
                return dense_weights(call, array[0]).matrix, len(array), expert_bytes // row_bytes
    weights = read_weights(call, name, w)
    if len(weights.shape) != 3:
        raise call.error(f"experts needs a 3-D stack, but {name} has shape {weights.shape}")
    count, rows, _ = weights.shape
    return weights.matrix._replace(rows=rows), count, rows


def dense_weights(call: Call, array: Operand) -> Weights:
    """Reads a float array in place if its rows or its columns are contiguous, or else copies it."""
    dtype = dense_dtype(array.dtype)
    rows, cols = math.prod(array.shape[:-1]), array.shape[-1]
    row_bytes = cols * dtype.itemsize
    is_readable = array.ndim == 2 and array.dtype == dtype
    if is_readable and (array.strides[1] == dtype.itemsize or cols <= 1):
        row_bytes = array.strides[0]
    elif is_readable and array.strides[0] == dtype.itemsize:
        return dense_weights(call, array.T).T
    elif not (isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.c_contiguous):
        array = call.convert(array, dtype)
    code = DENSE_FORMATS[type_letter(dtype)].code
    return Weights(Matrix(code, False, 0, rows, cols, row_bytes, 0, 0, array), array.shape)
