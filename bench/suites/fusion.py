"""The fusion suite: each fused operation beside separate calls that give the same result."""

import statistics
from collections.abc import Callable
from typing import Any

import fastq4
from fastq4 import testing
from fastq4.testing._case import BoundCall
from harness import wording
from harness.checking import Checker
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import Workload, kernel_seconds, time_interleaved, with_options


def _unfused(call: BoundCall) -> Callable[[], Any]:
    """A function that gets the call's result with one call for each primitive."""
    if call.func is fastq4.dequantize:
        return lambda: fastq4.scale(fastq4.dequantize(*call.args), call.keywords["scale"])
    if call.func is fastq4.q4_matvec_pair:
        w1, w2, x = call.args
        return lambda: (fastq4.q4_matvec(w1, x), fastq4.q4_matvec(w2, x))
    [(gate, up, down, norm)], x = call.args

    def ffn() -> Any:
        h = fastq4.rms_norm(x, norm)
        h = fastq4.geglu(fastq4.q4_matvec(gate, h), fastq4.q4_matvec(up, h), "silu")
        return fastq4.q4_matvec(down, h)

    return ffn


def run(request: Request) -> None:
    for case in request.select(testing.cases("fusion")):
        call = case.call()
        checker = Checker(case, call)
        functions: dict[str, Callable[[], Any]] = {"separate": _unfused(call), "fused": call}
        for options in request.options():
            workloads = {}
            for name, function in functions.items():
                checker.run(function, **options)
                workloads[name] = with_options(Workload(function), **options)
            times = time_interleaved(workloads, 31)
            row: Row = {"case": case.name, **options}
            for name, (seconds, spread) in times.items():
                row |= {f"{name} us": seconds * 1e6, f"{name} spread": spread}
            wall = times["separate"].seconds / times["fused"].seconds
            kernel = statistics.median(
                kernel_seconds(workloads["separate"]) / kernel_seconds(workloads["fused"])
                for _ in range(15)
            )
            slower = " and ".join(n for n, gain in (("wall", wall), ("kernel", kernel)) if gain < 1)
            verdict = f"fused is slower ({slower} time)" if slower else "fused is faster"
            request.report.add(
                row | {"speed-up": wall, "kernel speed-up": kernel, "verdict": verdict}
            )


def summarize(rows: list[Row]) -> Summary:
    return {
        "Measured": "Each fused operation, against separate calls that give the same result.",
        "Result": (
            f"The fused call runs at {wording.span(row['speed-up'] for row in rows)} their speed."
            + wording.slower_rows(rows, "speed-up", lambda row: row["case"])
        ),
        "Columns": (
            "'speed-up' includes the time in Python. 'kernel speed-up' leaves it out, so it is "
            f"what fusion gains inside a compiled program. {wording.TIMES}"
        ),
    }


SUITE = Suite(
    "fused operations, beside separate calls",
    run,
    summarize,
    Chart("speed-up", "speed-up of the fused call over separate calls", ("case",)),
)
