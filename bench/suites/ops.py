"""The ops suite: every operation in every format, layout and activation type."""

from collections.abc import Iterator

import fastq4
from fastq4 import testing
from fastq4.testing._case import ACTIVATION_DTYPES, BoundCall
from harness import wording
from harness.checking import Checker
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite, describe_weights
from harness.timing import Workload, kernel_seconds, time_interleaved, with_options
from harness.weights import with_copied_weights

_ROUNDS = 5


def _cpu_row(call: BoundCall, checker: Checker, options: Row) -> Row:
    kernels = checker.run(call, **options)
    workload = with_options(Workload(call), **options)
    seconds, spread = time_interleaved({"call": workload}, _ROUNDS)["call"]
    in_kernels = kernel_seconds(workload)
    return options | {
        "wall ms": seconds * 1e3,
        "spread": spread,
        "kernel ms": in_kernels * 1e3,
        "GB/s": sum(kernel.bytes * kernel.calls for kernel in kernels) / in_kernels / 1e9,
        "main kernel": kernels[0].name,
    }


def _gpu_rows(call: BoundCall, checker: Checker, backend: str) -> Iterator[Row]:
    """A row for each shader and transfer, with weights already on the GPU and with new ones."""
    with fastq4.options(backend=backend):
        checker.run(call)
        with fastq4.profile() as resident:
            for _ in range(_ROUNDS):
                call()
        with fastq4.profile() as first_call:
            for _ in range(_ROUNDS):
                with_copied_weights(call, 2)[1]()
    resident_us = {kernel.name: kernel.median_ns / 1e3 for kernel in resident.kernels}
    for kernel in sorted(first_call.kernels, key=lambda k: k.name.startswith("transfer/")):
        ns = 1e3 * resident_us.get(kernel.name, 0) or kernel.median_ns
        yield {
            "backend": backend,
            "kernel": kernel.name,
            "calls": kernel.calls // _ROUNDS,
            "resident us": resident_us.get(kernel.name),
            "first call us": kernel.median_ns / 1e3,
            "GB/s": kernel.bytes / max(ns, 1),
        }


def run(request: Request) -> None:
    request.report.reserve("activations", ["activations"])
    request.report.reserve("kernel", ["matvec/affine4/small-batch"])
    variants = []
    for case in testing.cases("ops"):
        has_activations = case.operation != "dequantize"
        variants += case.variants(dtypes=ACTIVATION_DTYPES if has_activations else ["float32"])
    for case in request.select(variants):
        call = case.call()
        checker = Checker(case, call)
        row = {"case": case.name, "weights": describe_weights(case), "activations": case.dtype}
        for options in request.options():
            if options["backend"] in ("cpu", "auto"):
                request.report.add(row | _cpu_row(call, checker, options))
            else:
                for shader in _gpu_rows(call, checker, options["backend"]):
                    request.report.add(row | shader)


def summarize(rows: list[Row]) -> Summary:
    variants = {(row["case"], row["weights"], row["activations"]) for row in rows}
    summary = {
        "Measured": (
            f"{wording.counted(len(variants), 'combination')} of an operation, its weights and its "
            "activation type, each checked against a float64 reference. Nothing else was timed "
            "beside them. There is one copy of the weights, so those that fit in a cache are read "
            "from it, and GB/s can exceed the memory's bandwidth."
        )
    }
    if any("wall ms" in row for row in rows):
        summary["CPU rows"] = (
            "'wall ms' is the whole call from Python. 'kernel ms' is the sum of the profiler's "
            f"medians, and GB/s is based on it. {wording.TIMES}"
        )
    if any("kernel" in row for row in rows):
        summary["GPU rows"] = (
            "There is a row for each shader and transfer. 'resident us' is its median time with "
            "the weights already on the GPU, and 'first call us' with weights that are new to it."
        )
    return summary


SUITE = Suite(
    "every operation in every format, layout and activation type (long: use --filter)",
    run,
    summarize,
    Chart("GB/s", "GB/s inside the kernels", ("case", "weights", "activations")),
)
