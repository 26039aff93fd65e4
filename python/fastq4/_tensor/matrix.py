"""Builds, slices and repacks a `Matrix`: the form in which steps refer to weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import _fastq4, settings
from .._core.arrays import Array, aligned_copy, aligned_empty
from .._core.formats import BFLOAT16_BITS, SCALE_TYPES, Format, Scaling
from .._core.primitives import Matrix

PLANES = ("data", "scales", "biases")  # a matrix's arrays; most formats have only the first

_PANEL = _fastq4.PANEL_ROWS
_CHUNK_BYTES = 64 << 20  # Python handles Ctrl-C between chunks


def standard_matrix(
    format: Format,
    cols: int,
    data: Array,
    scales: Array | None = None,
    biases: Array | None = None,
    group_size: int = 0,
) -> Matrix:
    """A matrix in the in-place layout, as files store it. `data` is uint8 `(rows, row_bytes)`."""
    if format.scaling in (Scaling.BLOCK, Scaling.TENSOR):
        group_size = format.block_weights
    if scales is not None and biases is not None and scales.dtype == BFLOAT16_BITS:
        scales, biases = scales.view(np.uint16), biases.view(np.uint16)
    scale_type = 0 if scales is None else SCALE_TYPES[scales.dtype.char]
    rows, row_bytes = data.shape
    layout = (format.code, False, 0, rows, cols, row_bytes, group_size, scale_type)
    return Matrix(*layout, data, scales, biases)


def row_planes(matrix: Matrix) -> dict[str, Any]:
    """The arrays that have an entry for each row, by name. That leaves out the scale of `i2_s`."""
    planes = ((name, getattr(matrix, name)) for name in PLANES)
    return {name: plane for name, plane in planes if plane is not None and plane.shape}


def take_rows(matrix: Matrix, first: int, count: int) -> Matrix:
    """A view of some rows. A packed view keeps the whole panels that contain them."""
    unit = _PANEL if matrix.packed else 1
    first += matrix.first_row
    kept = slice(first - first % unit, -(-(first + count) // unit) * unit)
    planes = {name: plane[kept] for name, plane in row_planes(matrix).items()}
    return matrix._replace(first_row=first % unit, rows=count, **planes)


def row_chunks(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Splits long work into chunks of whole panels. Yields each one's first row and row count."""
    step = max(_CHUNK_BYTES // max(row_bytes, 1) // _PANEL, 1) * _PANEL
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


def relayout(source: Matrix, *, packed: bool) -> Matrix:
    """Copies a matrix into the packed or the in-place layout."""

    def plane_like(plane: Array) -> Array:
        rows = -(-source.rows // _PANEL) * _PANEL if packed else source.rows
        made = aligned_empty((rows, plane.shape[1]), plane.dtype)
        made[-_PANEL:] = 0  # the last panel's padding rows
        return made

    if not isinstance(source.data, np.ndarray):
        raise TypeError("QTensor: repacking cannot be traced; do it outside the compiled function")
    planes: dict[str, Any] = {name: plane_like(p) for name, p in row_planes(source).items()}
    if source.scales is not None and "scales" not in planes:
        planes["scales"] = source.scales.copy()  # a view would keep all of the source alive
    target = source._replace(packed=packed, first_row=0, **planes)
    for chunk in row_chunks(source.rows, source.row_bytes):
        _fastq4.repack(take_rows(source, *chunk), take_rows(target, *chunk), settings.current())
    return target


def copied(matrix: Matrix) -> Matrix:
    """Copies a matrix, keeping its layout."""
    copies: dict[str, Any] = {}
    for name in PLANES:
        if (plane := getattr(matrix, name)) is not None:
            copies[name] = aligned_copy(plane)
    return matrix._replace(**copies)
