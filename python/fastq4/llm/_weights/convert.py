"""Quantizes float weights while loading, a few rows at a time to keep memory use low."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import QTensor, quantize
from ..._core.formats import DEFAULT_GROUP_SIZE, Scaling, find_format
from ..._files.mapping import release_pages

FLOAT_FORMATS = ("f32", "f16", "bf16")

_CHUNK_WEIGHTS = 1 << 21
_SMALL_BLOCK = 32
# The closest format with blocks of 32, for a width that is not a multiple of the block size.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
    "i2_s": "q8_0",
    "nvfp4": "iq4_nl",
    "tq1_0": "q4_0",
    "tq2_0": "q4_0",
}


def head_format(format: str | None) -> str | None:
    """The output head's format: at least 8 bits, since its errors go straight into the logits."""
    return format if format in (None, "affine8", "mxfp8", *FLOAT_FORMATS) else "q8_0"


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
        format = _FALLBACKS.get(format, format)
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
