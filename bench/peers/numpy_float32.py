"""The baseline of the main suite: the same call in plain NumPy, on float32 weights."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

import fastq4
from fastq4.testing import Reference
from fastq4.testing._case import BoundCall

BLAS_PAUSE = 0.1  # seconds for which OpenBLAS's idle threads keep spinning


def numpy_call(call: BoundCall) -> BoundCall:
    def to_float32(value: Any) -> Any:
        if isinstance(value, fastq4.QTensor):
            return fastq4.dequantize(value)
        if isinstance(value, fastq4.Layer):
            return dataclasses.replace(value, **{k: to_float32(v) for k, v in vars(value).items()})
        if isinstance(value, list):
            # All the layers hold the same values, and one float32 layer already overflows the
            # cache, so one is converted and used for all.
            return [tuple(map(to_float32, value[0]))] * len(value)
        return value

    operation = getattr(Reference(np.float32), call.func.__name__)
    return BoundCall(operation, *map(to_float32, call.args), **call.keywords)


@contextlib.contextmanager
def blas_threads(threads: int) -> Iterator[None]:
    """Gives NumPy's BLAS this many threads, if threadpoolctl is installed."""
    if importlib.util.find_spec("threadpoolctl") is None:
        yield
        return
    with importlib.import_module("threadpoolctl").threadpool_limits(threads, "blas"):
        yield
