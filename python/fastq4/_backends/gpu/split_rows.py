"""The split layout, in which Vulkan keeps the weights that it uploads to a GPU's own memory.

Most blocks are a few bytes of scales (the header) and a multiple of 16 bytes of codes, so as stored
their codes are not aligned. A split row has all its blocks' codes and then all their headers, and
is padded to a multiple of 16 bytes. A shader can then read the codes with aligned vector loads.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from ..._core.arrays import Array
from ..._core.formats import Format
from .memory import BufferView, Memory, address_of

# The formats whose GLSL decoders find their bytes with `header_of` and `codes_of`, and whether the
# header is at the end of the block. A header has `block_bytes % 16` bytes.
HEADER_IS_LAST = {
    **dict.fromkeys(["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "iq4_xs", "mxfp4"], False),
    "q6_k": True,
}
_CONVERTED_BYTES = 8 << 20  # at a time, so that the CPU never holds a second copy of a tensor


class SplitRows(NamedTuple):
    """Rows of an array that get a buffer of their own, in the split layout."""

    format: Format
    cols: int
    rows: int
    start: int  # of the first row in the array, in bytes
    stride: int  # of the rows in the array

    @property
    def row_bytes(self) -> int:
        return -(-self.format.row_bytes(self.cols) // 16) * 16

    def upload(self, memory: Memory, array: Array) -> BufferView:
        view = memory.allocate(0, self.rows * self.row_bytes)
        step = max(_CONVERTED_BYTES // self.row_bytes, 1)
        for first in range(0, self.rows, step):
            rows = self._convert(array, first, min(step, self.rows - first))
            memory.upload(view.from_byte(first * self.row_bytes), rows, 0, rows.nbytes)
        return view

    def _convert(self, array: Array, first: int, count: int) -> Array:
        """`count` rows from row `first`, in the split layout."""
        size, blocks = self.format.block_bytes, self.cols // self.format.block_weights
        address = address_of(array) + self.start + first * self.stride
        span = (ctypes.c_uint8 * ((count - 1) * self.stride + blocks * size)).from_address(address)
        stored = np.ndarray(
            (count, blocks, size), np.uint8, memoryview(span), 0, (self.stride, size, 1)
        )
        code_bytes = size - size % 16
        if HEADER_IS_LAST[self.format.name]:
            codes, headers = np.split(stored, [code_bytes], axis=2)
        else:
            headers, codes = np.split(stored, [size % 16], axis=2)
        rows = np.zeros((count, self.row_bytes), np.uint8)
        rows[:, : blocks * code_bytes].reshape(codes.shape)[...] = codes
        rows[:, blocks * code_bytes : blocks * size].reshape(headers.shape)[...] = headers
        return rows
