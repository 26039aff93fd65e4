"""Checks a case's results against the reference, on whichever back end ran it."""

import functools
from collections.abc import Callable
from typing import Any

import fastq4
from fastq4.testing import Case
from fastq4.testing._case import BoundCall


def kernels_of(profile: Any) -> list[Any]:
    return [kernel for kernel in profile.kernels if not kernel.name.startswith("transfer/")]


class Checker:
    def __init__(self, case: Case, call: BoundCall) -> None:
        self._case = case
        self.expected = functools.cache(lambda rounds: case.expected(call, rounds=rounds))

    def run(self, way: Callable[[], Any], **options: Any) -> list[Any]:
        """Checks one way to get the call's result, and returns the kernels that it took."""
        with fastq4.options(**options), fastq4.profile() as measured:
            result = way()
        on_cpu = all(kernel.backend == "cpu" for kernel in measured.kernels)
        self._case.check(result, self.expected(on_cpu))
        return kernels_of(measured)
