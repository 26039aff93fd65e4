"""Greedy decoding in C, on fastq4's kernels and thread pool."""

import numpy as np
from numpy.typing import ArrayLike

import fastq4  # must come first: it loads libfastq4, which the extension links to

from ._greedy import best_row  # type: ignore[import-not-found]


def next_token(head: fastq4.QTensor, hidden: ArrayLike) -> int:
    """`(head @ hidden).argmax()`, for a head in one of ggml's formats."""
    return best_row(head.format, head.data, *head.shape, np.ascontiguousarray(hidden, np.float32))
