"""Columns: how the columns that a QTensor stores differ from those of the matrix it stands for.

A format needs the weights that share a scale to be neighbours, in whole blocks. GPTQ's `desc_act`
scatters them, so its columns are stored sorted by group, and a group that does not fill its blocks
is padded. AWQ-style NVFP4 multiplies each input by a scale of its own. The kernels know of neither:
an operation gathers and scales its activations, or its result.
"""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import Array
from .._core.primitives import Operand

PADDING = -1  # in an order


class Columns(NamedTuple):
    """`w[:, k] = stored[:, places[k]] * scales[k]`. The arrays are read-only, and may be None."""

    order: Operand  # int32 (stored columns,): which column of w each one is, or PADDING
    places: Operand  # int32 (cols,): the inverse of `order`
    scales: Operand  # float32 (cols,)


def make_columns(cols: int, order: Array | None, scales: Array | None) -> Columns | None:
    """Checks and copies the arrays. Returns None if they change nothing."""
    places = None
    if order is not None and np.array_equal(order, np.arange(cols)):
        order = None
    if order is not None:
        order = order.astype(np.int32)
        places = np.argsort(order)[order.size - np.count_nonzero(order != PADDING) :]
        if places.size != cols or not np.array_equal(order[places], np.arange(cols)):
            raise ValueError(f"the column order must hold each of the {cols} columns once")
        places = places.astype(np.int32)
    if scales is not None:
        if scales.shape != (cols,):
            raise ValueError(f"the input scales have shape {scales.shape}, but need ({cols},)")
        scales = scales.astype(np.float32)
    arrays = [array for array in (order, places, scales) if array is not None]
    for array in arrays:
        array.flags.writeable = False
    return Columns(order, places, scales) if arrays else None


def header_fields(columns: Columns) -> dict[str, str]:
    """For the stored form's header: each array's little-endian bytes, in base64."""
    arrays = {"column_order": columns.order, "input_scales": columns.scales}
    return {key: base64.b64encode(a).decode() for key, a in arrays.items() if a is not None}


def read_header_fields(function: str, header: Mapping[str, Any], cols: int) -> Columns | None:
    def array(key: str, dtype: str) -> Array | None:
        if key not in header:
            return None
        return np.frombuffer(base64.b64decode(header[key], validate=True), dtype)

    try:
        return make_columns(cols, array("column_order", "<i4"), array("input_scales", "<f4"))
    except (TypeError, ValueError) as cause:
        raise ValueError(f"{function}: the stored weights are damaged: {cause}") from None
