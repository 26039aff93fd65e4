"""Copies a call's weights, so that timing it reads main memory as a large model would."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

import fastq4
from fastq4.testing._case import BoundCall

ROWS, COLS = 10240, 2560  # an FFN matrix of a model with about 4 billion parameters
UNCACHED_BYTES = 400_000_000  # more than the last-level cache of all but the largest CPUs


def random_matrix(rows: int = ROWS, cols: int = COLS, seed: int = 0) -> Any:
    """Normal float32 values, scaled so that a product with a normal vector is about 1."""
    return np.random.default_rng(seed).standard_normal((rows, cols), dtype=np.float32) / cols**0.5


def is_weight(value: object) -> bool:
    return isinstance(value, fastq4.QTensor) or (
        isinstance(value, np.ndarray) and value.nbytes > 1 << 20
    )


def copies_to_overflow_cache(weight_bytes: int) -> int:
    return max(1, round(UNCACHED_BYTES / weight_bytes))


def with_copied_weights(call: BoundCall, count: int) -> list[BoundCall]:
    """`count` calls like this one, each with its own copy of the weights."""

    def duplicate(value: Any) -> Any:
        is_layers = isinstance(value, fastq4.Layer | list)
        return copy.deepcopy(value) if is_layers or is_weight(value) else value

    copies = (
        BoundCall(call.func, *map(duplicate, call.args), **call.keywords) for _ in range(count - 1)
    )
    return [call, *copies]


def weight_buffers(value: Any) -> Iterator[Any]:
    """Yields the memory of the weights in an argument, or in a list of them, as uint8 views."""
    if isinstance(value, fastq4.QTensor):
        matrix = value._matrix  # `value.data` would be a copy if the tensor is packed
        for array in (matrix.data, matrix.scales, matrix.biases):
            if array is not None:
                yield array.reshape(-1).view(np.uint8)
    elif is_weight(value):
        yield value.reshape(-1).view(np.uint8)
    elif isinstance(value, fastq4.Layer):
        yield from weight_buffers(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from weight_buffers(item)
