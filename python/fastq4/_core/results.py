"""Allocates the arrays that operations return."""

import contextvars
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _fastq4
from .arrays import Array, Shape

# NumPy keeps its allocator in a context variable, so this leaves other arrays alone.
_recycling = contextvars.Context()
_recycling.run(_fastq4.use_recycling_allocator)


def recycled_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """`np.empty`, in the memory of a recently freed result if one had the same size."""
    return _recycling.copy().run(np.empty, shape, dtype)  # a context admits one thread at a time


# Other systems' allocators reuse large blocks by themselves.
new_result: Callable[[Shape, np.dtype[Any]], Array] = (
    recycled_empty if sys.platform == "win32" else np.empty
)
