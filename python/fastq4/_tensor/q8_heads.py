"""The rows of a "q8_0" KV cache.

They are stored as an int8 array of shape `(positions, kv_heads, bytes)`. A head's bytes are its
int8 values, and then a float32 scale for each 32 of them. That is FQ_Q8_HEAD in the native code.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from .._core.arrays import INT8, Array, Shape
from .._core.primitives import GROUP, Operand

_GROUP_BYTES = GROUP + 4


def head_bytes(head_dim: int) -> int:
    return head_dim // GROUP * _GROUP_BYTES


def head_dim_of(stored: Operand) -> int:
    """The head size of a cache's keys or values, of any type."""
    size = int(stored.shape[-1])
    return size // _GROUP_BYTES * GROUP if stored.dtype == INT8 else size


@dataclass(frozen=True, eq=False, repr=False)
class Q8Heads:
    """Cached keys or values, which `causal_attention` reads as they are stored.

    `np.asarray` decodes them to float32. Slicing the positions gives a view.
    """

    stored: Operand

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], head_dim_of(self.stored))

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, positions: slice) -> Q8Heads:
        if not isinstance(positions, slice):
            raise TypeError(
                "the rows of a q8_0 cache can only be sliced by position; "
                "np.asarray gives their values"
            )
        return Q8Heads(self.stored[positions])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("the rows of a q8_0 cache cannot be decoded without a copy")
        stored, dim = np.ascontiguousarray(self.stored), self.shape[-1]
        scales = stored[..., dim:].view(np.float32).repeat(GROUP, axis=-1)
        with np.errstate(invalid="ignore"):  # a group that held an infinity is 0 * inf
            return np.asarray(stored[..., :dim] * scales, dtype)

    def __repr__(self) -> str:
        return f"<q8_0 cache rows of shape {self.shape}>"
