"""The same call in plain NumPy, on float32 weights."""

import dataclasses
from typing import Any

import numpy as np

import fastq4
from fastq4.testing import Reference
from fastq4.testing._case import BoundCall


def numpy_call(call: BoundCall) -> BoundCall:
    def widen(value: Any) -> Any:
        if isinstance(value, fastq4.QTensor):
            return fastq4.dequantize(value)
        if isinstance(value, fastq4.Layer):
            return dataclasses.replace(value, **{k: widen(v) for k, v in vars(value).items()})
        if isinstance(value, list):
            # The layers are copies of one. In float32 that one alone overflows any cache.
            return [tuple(map(widen, value[0]))] * len(value)
        return value

    operation = getattr(Reference(np.float32), call.func.__name__)
    return BoundCall(operation, *map(widen, call.args), **call.keywords)
