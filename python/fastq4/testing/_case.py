"""A case: one operation at one size, which can make its own inputs and check a result."""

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
from .._core.formats import find_format
from ._reference import Reference

ACTIVATION_DTYPES = ("float32", "float16", "float64") + (
    ("bfloat16",) if importlib.util.find_spec("ml_dtypes") else ()
)


class BoundCall(functools.partial[Any]):
    """An operation with its arguments; call it to run it."""

    @classmethod
    def of(cls, operation: str, *args: Any, **keywords: Any) -> BoundCall:
        return cls(getattr(fastq4, operation), *args, **keywords)


class Inputs:
    """Seeded random inputs, scaled so that results are near 1."""

    def __init__(self, case: Case, seed: int) -> None:
        self.case, self.rng = case, np.random.default_rng(seed)

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, dtype=np.float32)

    def activations(self, *shape: int) -> Array:
        if self.case.dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return self.normal(*shape).astype(self.case.dtype, copy=False)

    def norm(self, length: int) -> Array:
        return self.rng.uniform(0.5, 1.5, length).astype(np.float32)

    def dense(self, *shape: int, summed: int = -1) -> Array:
        """`summed` is the axis that a product adds along."""
        values = self.normal(*shape)
        values *= max(shape[summed], 1) ** -0.5
        return values

    def weights(self, *shape: int, summed: int = -1) -> fastq4.QTensor:
        assert self.case.format is not None
        values = self.dense(*shape, summed=summed)
        if self.case.format.startswith("affine"):
            values = values.astype(np.float16)  # for the float16 scales that checkpoints have
        tensor = fastq4.quantize(values, self.case.format)
        return tensor.pack() if self.case.packed else tensor

    def columns(self, least: int) -> int:
        """The first width from `least` up that the case's format can have."""
        assert self.case.format is not None
        format = find_format("Case", self.case.format)
        multiple = 64 if format.name.startswith("affine") else format.block_weights
        return -(-least // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Case:
    operation: str
    size: Mapping[str, Any]
    build: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]  # (inputs, **size) to arguments
    label: str = ""
    multiply_adds: int = 0
    format: str | None = None  # of the quantized weights, if it has any
    packed: bool = False
    dtype: str = "float32"  # of the activations
    tolerance: float = 2e-5  # some hundred float32 roundings of terms near 1

    @property
    def name(self) -> str:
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
        """This case over formats (all, by default), `packed` or not, and activation types."""
        weights: Iterable[tuple[str | None, bool]] = [(None, False)]
        if self.format is not None:
            weights = itertools.product(formats or fastq4.formats(), layouts)
        return [
            dataclasses.replace(self, format=format, packed=packed, dtype=dtype)
            for (format, packed), dtype in itertools.product(weights, dtypes)
        ]

    def call(self, seed: int = 0) -> BoundCall:
        args, keywords = self.build(Inputs(self, seed), **self.size)
        return BoundCall.of(self.operation, *args, **keywords)

    def expected(self, call: BoundCall, *, rounds: bool = True) -> Any:
        return getattr(Reference(rounds=rounds), self.operation)(*call.args, **call.keywords)

    def verify(self, call: BoundCall) -> None:
        """Runs the call and checks its result, whichever back end takes it."""
        with fastq4.profile() as measured:
            result = call()
        on_cpu = all(kernel.backend == "cpu" for kernel in measured.kernels)
        self.check(result, self.expected(call, rounds=on_cpu))

    def check(self, result: Any, expected: Any) -> None:
        """Raises AssertionError unless `result` is within this case's tolerance of `expected`."""
        if isinstance(expected, tuple):
            for part, wanted in zip(result, expected, strict=True):
                self.check(part, wanted)
            return
        dtype = np.int8 if expected.dtype == np.int8 else np.float32
        if result.shape != expected.shape or result.dtype != dtype:
            raise AssertionError(f"{self}: got {result.dtype} {result.shape}, not {expected.shape}")
        typical = max(
            1.0, math.sqrt(np.square(expected, dtype=float).sum() / max(expected.size, 1))
        )
        difference = np.abs(np.subtract(result, expected, dtype=float))
        error = np.max(difference / np.maximum(np.abs(expected), typical), initial=0)
        if not error <= self.tolerance:
            raise AssertionError(f"{self}: the error is {error:.2g}, over {self.tolerance:.2g}")
