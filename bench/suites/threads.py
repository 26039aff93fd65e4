"""The threads suite: what it costs to ask for more threads than there are cores."""

from fastq4 import testing
from harness import wording
from harness.checking import Checker
from harness.plot import Chart
from harness.report import Row, Summary, cores
from harness.request import Request, Suite, describe_weights
from harness.timing import Workload, time_interleaved, with_options


def run(request: Request) -> None:
    variants = [v for case in testing.cases("main") for v in case.variants(["q4_0"], [False])]
    for case in request.select(variants):
        call = case.call()
        checker, workloads = Checker(case, call), {}
        for threads in (cores(), *request.threads):
            checker.run(call, backend="cpu", threads=threads)
            workloads[str(threads)] = with_options(Workload(call), backend="cpu", threads=threads)
        times = time_interleaved(workloads, 15)
        for threads in request.threads:
            seconds, spread = times[str(threads)]
            request.report.add({
                "case": case.name,
                "weights": describe_weights(case),
                "threads": threads,
                "ms": seconds * 1e3,
                "spread": spread,
                "slowdown": seconds / times[str(cores())].seconds,
            })  # fmt: skip


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            "The main suite's operations on the CPU, against the same calls with one thread for "
            f"each core ({cores()})."
        )
    }
    for threads in dict.fromkeys(row["threads"] for row in rows):
        own = [row for row in rows if row["threads"] == threads]
        worst = max(own, key=lambda row: row["slowdown"])
        slowdowns = wording.span((row["slowdown"] for row in own), "{:.2f}x".format)
        summary[wording.counted(threads, "thread")] = (
            f"A call takes {slowdowns} as long. The worst case is {worst['case']}."
        )
    return summary | {"Columns": wording.TIMES}


SUITE = Suite(
    "16 threads (or --threads), beside one thread for each core",
    run,
    summarize,
    Chart("slowdown", "time, relative to one thread for each core", ("case", "threads")),
    default_threads=[16],
)
