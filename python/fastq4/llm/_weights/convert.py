"""Quantizes float weights while loading, a few rows at a time to keep memory use low."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import QTensor, quantize
from ..._core.fallbacks import FALLBACKS, FLOAT_FORMATS
from ..._core.formats import DEFAULT_GROUP_SIZE, Scaling, find_format
from ..._files.mapping import release_pages

_CHUNK_WEIGHTS = 1 << 21
_SMALL_BLOCK = 32


def slices_of_rows(matrix: Any) -> Iterator[tuple[int, Any]]:
    """Yields (first row, view) for each chunk of rows, and then releases its pages of the file."""
    step = max(_CHUNK_WEIGHTS // matrix.shape[1], 1)
    for first in range(0, len(matrix), step):
        chunk = matrix[first : first + step]
        yield first, chunk
        release_pages(chunk)
    release_pages(matrix)  # this also releases the pages that straddle two chunks


class Encoding(NamedTuple):
    format: str
    group_size: int | None = None


def fitting_encoding(format: str, cols: int) -> Encoding | None:
    """`format` or its fallback, or `None` if no block size divides the width."""
    if format not in FLOAT_FORMATS and cols % _SMALL_BLOCK:
        return None
    if cols % find_format("load", format).block_weights:
        format = FALLBACKS.get(format, format)
    if find_format("load", format).scaling is not Scaling.GROUP:
        return Encoding(format)
    return Encoding(format, _SMALL_BLOCK if cols % DEFAULT_GROUP_SIZE else DEFAULT_GROUP_SIZE)


def quantize_to_fit(matrix: QTensor, format: str) -> QTensor:
    """Quantizes to `format` or its fallback, or not at all if no block size divides the width."""
    if (encoding := fitting_encoding(format, matrix.shape[1])) is None:
        return matrix
    format, group_size = encoding
    kind = find_format("load", format)
    if kind.scaling is Scaling.TENSOR or kind.has_factors:  # one scale depends on all the rows
        whole = quantize(matrix, format)
        release_pages(matrix)
        return whole

    parts = []
    for first, chunk in slices_of_rows(matrix):
        try:
            parts.append(quantize(chunk, format, group_size=group_size))
        except ValueError as error:
            raise ValueError(f"counting from row {first}, {error}" if first else error) from None

    def joined(attribute: str) -> Any:
        return np.concatenate([getattr(part, attribute) for part in parts])

    if group_size is None or not kind.has_biases:
        data, scale = joined("data"), joined("scales") if group_size else None
        return QTensor.from_buffer(data, format, matrix.shape, scale=scale, group_size=group_size)
    arrays = joined("data").view(np.uint32), joined("scales"), joined("biases")
    return QTensor.from_affine(*arrays, group_size=group_size, bits=int(format[-1]))
