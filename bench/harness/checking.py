"""Checks a case's results against the float64 reference, on whichever back end ran it."""

import functools
from collections.abc import Callable
from typing import Any

import fastq4
from fastq4.testing import Case
from fastq4.testing._case import BoundCall


def compute_kernels(profile: Any) -> list[Any]:
    """A profile's kernels, without the transfers to and from a GPU."""
    return [kernel for kernel in profile.kernels if not kernel.name.startswith("transfer/")]


class Checker:
    def __init__(self, case: Case, call: BoundCall) -> None:
        self._case = case
        # The CPU rounds activations to int8 and GPUs do not, so there are two expected results.
        self.expected = functools.cache(lambda rounds: case.expected(call, rounds=rounds))

    def run(self, function: Callable[[], Any], **options: Any) -> list[Any]:
        """Checks that `function` gives the case's result, and returns the kernels that it ran."""
        with fastq4.options(**options), fastq4.profile() as measured:
            result = function()
        on_cpu = all(kernel.backend == "cpu" for kernel in measured.kernels)
        self._case.check(result, self.expected(on_cpu))
        return compute_kernels(measured)
