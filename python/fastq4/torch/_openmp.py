"""Stops PyTorch's idle OpenMP threads before a long product.

After each parallel operator they spin for milliseconds, on the cores that our threads need.
OpenMP 5's `omp_pause_resource_all` ends them, and the next operator starts them again.
"""

import ctypes
import os
import sys
from typing import Any

import torch

_SOFT = 1  # omp_pause_soft, which keeps OpenMP's settings
_MEMORY_BOUND_VECTORS = 8  # fewer vectors take about as long as this many would by arithmetic
# Restarting takes longer with more threads, and the product less. At this many multiplications,
# times the square of the thread count, the product takes about four times as long as the restart.
_MIN_WORK = 14_000_000

_pause: Any = None


def _never_pause() -> None:
    """In a forked child, libgomp would wait forever for threads that only the parent has."""
    global _pause
    _pause = None


if sys.platform == "linux":  # dlsym also searches the libraries that PyTorch links to
    _pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    os.register_at_fork(after_in_child=_never_pause)


def make_room(weights: int, vectors: int) -> None:
    """Call it before multiplying `vectors` vectors by a matrix with that many weights."""
    work = weights * (vectors if vectors > _MEMORY_BOUND_VECTORS else _MEMORY_BOUND_VECTORS)
    if work >= 4 * _MIN_WORK and _pause is not None:
        threads = torch.get_num_threads()
        if threads > 1 and work >= threads**2 * _MIN_WORK:
            _pause(_SOFT)
