"""Weights for tests in every format, including the formats that `quantize` cannot write."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import ArrayLike

import fastq4

from .._core.arrays import Array
from .._core.formats import Format, check_columns, find_format
from ._decoders import decode

_DISTINCT_BLOCKS = 1024  # a large tensor draws its blocks from this many, which is much faster


def weights_like(values: ArrayLike, format: str) -> fastq4.QTensor:
    """`quantize(values, format)` or, for a read-only format, random weights of the same shape.

    The random weights have about the root mean square of `values`, which also seed them.
    """
    kind = find_format("weights_like", format)
    if kind.has_encoder:
        return fastq4.quantize(values, format)
    floats = np.ascontiguousarray(values, np.float32)
    check_columns("weights_like", kind, floats.shape[-1], kind.block_weights)
    rng = np.random.default_rng(zlib.crc32(floats.reshape(-1)[:256].tobytes()))
    count = floats.size // kind.block_weights
    blocks = rng.integers(
        256, size=(min(count, _DISTINCT_BLOCKS) + 1, kind.block_bytes), dtype="u1"
    )

    _set_scales(kind, blocks, np.ones(len(blocks)))
    unscaled = decode(fastq4.QTensor.from_buffer(blocks, format, (len(blocks), kind.block_weights)))
    factors = rng.uniform(0.5, 1.4, len(blocks)) * rng.choice([-1, 1], len(blocks))
    _set_scales(kind, blocks, factors * _rms(floats) / _rms(unscaled))
    data = blocks[rng.integers(len(blocks), size=count)]
    return fastq4.QTensor.from_buffer(data, format, floats.shape)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1)))


def _set_scales(kind: Format, blocks: Array, scales: Array) -> None:
    """Sets each block's float16 scale. Every other bit of a block is valid at any value."""
    bits = scales.astype(np.float16).view(np.uint16)[:, None]
    if kind.name == "iq1_m":  # one nibble in the top of each of the last four 16-bit words
        words = blocks[:, -8:].view(np.uint16)
        words[:] = words & 0x0FFF | bits >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        blocks[:, :2] = bits.view(np.uint8)
