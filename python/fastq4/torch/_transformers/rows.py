"""Lets transformers rearrange the rows of quantized weights without seeing their values.

A matrix of shape `(..., rows, cols)` is represented by a uint8 *stand-in* of shape
`(..., rows, 8)`, which holds a number for each row. transformers stacks, joins and permutes
stand-ins as it would floats. `RowTable.gather` then collects the rows that the result names.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import Chunk, Concatenate, Interleave, MergeModulelist, Split

from ..._calibration import quantize
from ..._core.arrays import Shape
from ..._ops.quantize import dequantize
from ..._tensor.matrix import row_planes, take_rows
from ..._tensor.qtensor import QTensor, wrap
from ..._tensor.stacks import stack

WIDTH = 8


class RowTable:
    """Numbers the rows of many matrices. Each is read only when it is gathered, and is not kept."""

    def __init__(self) -> None:
        self._starts = [0]
        self._readers: list[Callable[[], QTensor]] = []

    def add(self, shape: Shape, read: Callable[[], QTensor]) -> Tensor:
        """Returns the stand-in for the weights that `read` gives."""
        start = self._starts[-1]
        self._starts.append(start + math.prod(shape[:-1]))
        self._readers.append(read)
        numbers = np.arange(start, self._starts[-1], dtype=np.int64)
        return torch.from_numpy(numbers.view(np.uint8).reshape(*shape[:-1], WIDTH))

    def gather(self, stand_in: Tensor) -> QTensor:
        """Returns a view if the rows are consecutive ones of one matrix, and otherwise a copy."""
        numbers = stand_in.contiguous().numpy().view(np.int64).ravel()
        starts = np.array(self._starts)
        owners = np.searchsorted(starts, numbers, "right") - 1
        used, places = np.unique(owners, return_inverse=True)
        lengths = np.diff(starts)[used]
        rows = numbers - starts[owners] + (np.cumsum(lengths) - lengths)[places]

        joined = _join([self._readers[owner]() for owner in used])
        matrix = joined._matrix
        if (np.diff(rows) == 1).all():
            matrix = take_rows(matrix, int(rows[0]), rows.size)
        else:
            planes = {name: plane[rows] for name, plane in row_planes(matrix).items()}
            matrix = matrix._replace(rows=rows.size, **planes)
        return wrap(matrix, (*stand_in.shape[:-1], joined.shape[-1]), columns=joined._columns)


def _join(parts: list[QTensor]) -> QTensor:
    """Returns weights whose matrix holds the rows of all the parts, one after another."""
    if len(parts) == 1:
        return parts[0]
    try:
        return stack(parts)
    except ValueError:  # they differ in format, shape or column order
        floats = [dequantize(w).reshape(-1, w.shape[-1]) for w in parts]
        return quantize(np.concatenate(floats), "f32")


def is_stand_in(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.ndim > 1


def keeps_rows(operations: Iterable[Any], ndim: int) -> bool:
    """Whether a converter's operations only move whole rows, of a tensor with `ndim` axes."""
    for operation in operations:
        if type(operation) is MergeModulelist and operation.dim == 0:
            ndim += 1
        elif type(operation) in (Chunk, Concatenate, Interleave, Split):
            if operation.dim in (-1, ndim - 1):
                return False
        elif not getattr(operation, "supports_packed", False):  # as the GGUF operations declare
            return False
    return True
