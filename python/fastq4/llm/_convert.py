"""Quantizes float weights on the way in, without holding a whole tensor's floats in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import QTensor, quantize
from .._core.formats import find_format
from .._files.mapping import release_pages

FLOAT_FORMATS = ("f32", "f16", "bf16")

_CHUNK_WEIGHTS = 1 << 21
_SMALL_BLOCK = 32
_AFFINE_GROUP = 64
# For widths that a format's large blocks do not divide: the nearest with blocks of 32.
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl", "i2_s": "q8_0"}


def head_format(format: str | None) -> str | None:
    """The output head's errors go straight into the logits, so it keeps at least 8 bits."""
    return format if format in (None, "affine8", *FLOAT_FORMATS) else "q8_0"


def row_chunks(matrix: Any) -> Iterator[tuple[int, Any]]:
    """(first row, view) for stretches of rows. Each one's file pages are dropped after use."""
    step = max(_CHUNK_WEIGHTS // matrix.shape[1], 1)
    for first in range(0, len(matrix), step):
        chunk = matrix[first : first + step]
        yield first, chunk
        release_pages(chunk)
    release_pages(matrix)  # with the pages that two chunks share


def quantize_to_fit(matrix: QTensor, format: str) -> QTensor:
    """In `format` or its fallback. A width that no block divides stays as it is."""
    cols = matrix.shape[1]
    if format not in FLOAT_FORMATS and cols % _SMALL_BLOCK:
        return matrix
    if cols % find_format("load", format).block_weights:
        format = _FALLBACKS.get(format, format)
    if format == "i2_s":  # one scale for the whole tensor
        whole = quantize(matrix, format)
        release_pages(matrix)
        return whole

    group_size = None
    if format.startswith("affine"):
        group_size = _SMALL_BLOCK if cols % _AFFINE_GROUP else _AFFINE_GROUP
    parts = []
    for first, chunk in row_chunks(matrix):
        try:
            parts.append(quantize(chunk, format, group_size=group_size))
        except ValueError as error:
            raise ValueError(f"counting from row {first}, {error}" if first else error) from None

    def joined(plane: str) -> Any:
        return np.concatenate([getattr(part, plane) for part in parts])

    if group_size is None:
        return QTensor.from_buffer(joined("data"), format, matrix.shape)
    planes = joined("data").view(np.uint32), joined("scales"), joined("biases")
    return QTensor.from_affine(*planes, group_size=group_size, bits=int(format[-1]))
