"""Writes affine weights as ggml's blocks of 32, where those hold exactly the same values.

A block has a float16 scale, and either a float16 bias or a zero point in the middle of its codes.
That fits symmetric GPTQ and compressed-tensors layers, and MLX's with 16-bit scales.
"""

import numpy as np

from .._core.arrays import FLOAT32, Array, Floats, clean
from .._tensor.qtensor import QTensor
from .quantized.integers import unpack

_BLOCK = 32
# The bits of each format's codes, and whether it has a bias. The smallest format is first.
FORMATS = {
    "q4_0": (4, False),
    "q4_1": (4, True),
    "q5_0": (5, False),
    "q5_1": (5, True),
    "q8_0": (8, False),
}


def exact_formats(w: QTensor) -> list[str]:
    """The formats that can hold an affine matrix, smallest first."""
    bits, (scales, biases) = _bits(w), _planes(w)
    if not _fits_float16(scales):
        return []
    fits = {False: np.array_equal(biases, scales * -(1 << bits - 1)), True: _fits_float16(biases)}
    return [name for name, (width, biased) in FORMATS.items() if width >= bits and fits[biased]]


def to_blocks(w: QTensor, format: str) -> Array:
    """The bytes of an affine matrix in one of its `exact_formats`."""
    bits, (width, biased) = _bits(w), FORMATS[format]
    codes = unpack(w.data, bits, w.shape[1]).reshape(-1, _BLOCK)
    if not biased:  # moves the zero point to the middle, or to 0 for Q8_0's signed codes
        codes += np.uint8(((0 if width == 8 else 1 << width - 1) - (1 << bits - 1)) % 256)
    fields: list[Array] = [
        plane.astype(np.float16).repeat(w._matrix.group_size // _BLOCK)[:, None].view(np.uint8)
        for plane in _planes(w)[: 1 + biased]
    ]
    if width == 5:
        fields.append(np.packbits(codes >> 4, axis=1, bitorder="little"))
    fields.append(codes if width == 8 else codes[:, :16] & 15 | codes[:, 16:] << 4)
    return np.concatenate(fields, axis=1).reshape(-1)


def _bits(w: QTensor) -> int:
    return int(w.format.removeprefix("affine"))


def _planes(w: QTensor) -> list[Floats]:
    matrix = w._standard()
    return [clean(plane, FLOAT32) for plane in (matrix.scales, matrix.biases)]


def _fits_float16(values: Floats) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(np.float16), values)
