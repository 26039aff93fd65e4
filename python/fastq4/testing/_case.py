"""`Case`: one operation at one size, with the code to make its inputs and check its result."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import fastq4

from .._core.arrays import Array
from .._core.formats import Scaling, find_format
from ._reference import Reference
from ._weights import weights_like

ACTIVATION_DTYPES = ("float32", "float16", "float64") + (
    ("bfloat16",) if importlib.util.find_spec("ml_dtypes") else ()
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Builder = Callable[..., Arguments]


class BoundCall(functools.partial[Any]):
    """An operation bound to its arguments. Calling it runs the operation."""

    @classmethod
    def of(cls, operation: str, *args: Any, **keywords: Any) -> BoundCall:
        return cls(getattr(fastq4, operation), *args, **keywords)


class Inputs:
    """Makes a case's seeded random inputs, scaled so that the results have a magnitude near 1."""

    def __init__(self, case: Case, seed: int) -> None:
        self.case, self.rng = case, np.random.default_rng(seed)

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, dtype=np.float32)

    def activations(self, *shape: int) -> Array:
        if self.case.dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # registers the name "bfloat16" with NumPy
        return self.normal(*shape).astype(self.case.dtype, copy=False)

    def norm(self, length: int) -> Array:
        """The weights of a normalization, which are positive and near 1."""
        return self.rng.uniform(0.5, 1.5, length).astype(np.float32)

    def dense(self, *shape: int, summed: int = -1) -> Array:
        """Float weights. `summed` is the axis that the product reduces over."""
        values = self.normal(*shape)
        values *= max(shape[summed], 1) ** -0.5
        return values

    def weights(self, *shape: int, summed: int = -1) -> fastq4.QTensor:
        """Quantized weights, in the case's format and layout."""
        assert self.case.format is not None
        values = self.dense(*shape, summed=summed)
        if self.case.format.startswith("affine"):
            values = values.astype(np.float16)  # so the scales are float16, as in checkpoints
        tensor = weights_like(values, self.case.format)
        return tensor.pack() if self.case.packed else tensor

    def columns(self, least: int) -> int:
        """Rounds `least` up to a number of columns that the case's format can store."""
        assert self.case.format is not None
        format = find_format("Case", self.case.format)
        multiple = 64 if format.scaling is Scaling.GROUP else format.block_weights
        return -(-least // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Case:
    """One operation at one size. Get cases from `cases()`.

    `operation` names a function of fastq4, and `size` holds its shapes and settings. `format` and
    `packed` describe the quantized weights; `format` is None if there are none. `dtype` is the type
    of the activations. `multiply_adds` counts the arithmetic, for benchmarks.
    """

    operation: str
    size: Mapping[str, Any]
    build: Builder  # build(inputs, **size) returns the operation's (args, keywords)
    label: str = ""
    multiply_adds: int = 0
    format: str | None = None
    packed: bool = False
    dtype: str = "float32"
    tolerance: float = 2e-5  # allows a few hundred float32 roundings of values near 1

    @property
    def name(self) -> str:
        """The operation and its size. `str(case)` adds the format, the layout and the type."""
        label = self.label or " ".join(f"{key}={value}" for key, value in self.size.items())
        return f"{self.operation} {label}"

    def __str__(self) -> str:
        weights = f" {self.format} {'packed' if self.packed else 'in-place'}" if self.format else ""
        return f"{self.name}{weights} {self.dtype}"

    def variants(
        self,
        formats: Iterable[str] | None = None,
        layouts: Iterable[bool] = (False, True),
        dtypes: Iterable[str] = ("float32",),
    ) -> list[Case]:
        """Returns a copy of this case for each combination of format, layout and activation type.

        `formats` defaults to all of them. `layouts` holds values of `packed`.
        """
        weights: Iterable[tuple[str | None, bool]] = [(None, False)]
        if self.format is not None:
            weights = itertools.product(formats or fastq4.formats(readable=True), layouts)
        return [
            dataclasses.replace(self, format=format, packed=packed, dtype=dtype)
            for (format, packed), dtype in itertools.product(weights, dtypes)
        ]

    def call(self, seed: int = 0) -> BoundCall:
        """Makes random inputs, and returns a `functools.partial` of the operation on them."""
        args, keywords = self.build(Inputs(self, seed), **self.size)
        return BoundCall.of(self.operation, *args, **keywords)

    def expected(self, call: BoundCall, *, rounds: bool = True) -> Any:
        """Computes the result of `call` in float64. `rounds` is that of `Reference`."""
        return getattr(Reference(rounds=rounds), self.operation)(*call.args, **call.keywords)

    def verify(self, call: BoundCall) -> None:
        """Runs `call`, and checks the result against the reference for the back end that ran it."""
        with fastq4.profile() as measured:
            result = call()
        on_cpu = all(kernel.backend == "cpu" for kernel in measured.kernels)
        self.check(result, self.expected(call, rounds=on_cpu))

    def check(self, result: Any, expected: Any) -> None:
        """Raises AssertionError unless `result` has the shape of `expected`, and is close to it.

        Each element's error is divided by the largest of its expected magnitude, the root mean
        square of `expected`, and 1. That must not exceed `tolerance`.
        """
        if isinstance(expected, tuple):
            for part, wanted in zip(result, expected, strict=True):
                self.check(part, wanted)
            return
        dtype = expected.dtype if expected.dtype.kind == "i" else np.float32
        if result.shape != expected.shape or result.dtype != dtype:
            raise AssertionError(
                f"{self}: the result is {result.dtype} of shape {result.shape}, "
                f"but should be {np.dtype(dtype)} of shape {expected.shape}"
            )
        typical = max(
            1.0, math.sqrt(np.square(expected, dtype=float).sum() / max(expected.size, 1))
        )
        difference = np.abs(np.subtract(result, expected, dtype=float))
        error = np.max(difference / np.maximum(np.abs(expected), typical), initial=0)
        if not error <= self.tolerance:
            raise AssertionError(
                f"{self}: the relative error is {error:.2g}, "
                f"but the tolerance is {self.tolerance:.2g}"
            )
