"""The main suite: each operation at the size of a real model, beside NumPy and the CPU's limits."""

import importlib.util

import fastq4
from fastq4 import testing
from fastq4.testing import Case
from harness import wording
from harness.checking import Checker
from harness.limits import Probes, can_measure_int8_peak
from harness.plot import Chart
from harness.report import Row, Summary, format_number
from harness.request import Request, Suite, describe_weights
from harness.timing import in_sequence, time_interleaved, with_options
from harness.weights import COLS, ROWS, copies_to_overflow_cache, is_weight, with_copied_weights
from peers.numpy_float32 import BLAS_PAUSE, blas_threads, numpy_call

_MAX_COPIES = 48  # A sparse product reads little of each copy, and would need gigabytes of them.
_ONE_VECTOR = f"q4_matvec {ROWS} x {COLS}"
_HEADLINES = {
    "One vector": (_ONE_VECTOR, "by one vector, as in generating a token"),
    "128 vectors": (f"{_ONE_VECTOR}, 128 vectors", "by 128 vectors, as in reading a prompt"),
}


def _layouts(case: Case) -> tuple[bool, ...]:
    """The values of `packed` to run: both where users choose, else the one that a model uses."""
    if case.operation == "q4_matvec" and "precision" not in case.size:
        return (False, True)
    if case.operation == "q4_vecmat" and "batch" in case.size:  # the gradient of a Linear layer
        return (False, True)
    return (case.operation in ("q4_matvec_pair", "multi_layer_ffn", "full_layer"),)


def _is_memory_bound(case: Case, moved_bytes: int) -> bool:
    """Whether the case reads large weights and does little arithmetic with each byte."""
    return (
        moved_bytes > 2 << 20
        and 0 < case.multiply_adds < 16 * moved_bytes
        and "attention" not in case.operation
    )


def _multiplies_in_int8(case: Case) -> bool:
    is_product = case.operation in ("q4_matvec", "q4_matvec_pair", "multi_layer_ffn")
    return is_product and case.size.get("precision") != "float32"


def _measure(request: Request, case: Case) -> None:
    call = case.call()
    checker, baseline = Checker(case, call), numpy_call(call)
    kernels, *_ = [checker.run(call, backend=backend) for backend in request.backends]
    moved = sum(kernel.bytes * kernel.calls for kernel in kernels)
    from_memory = _is_memory_bound(case, moved)
    ours = with_copied_weights(
        call, min(copies_to_overflow_cache(moved), _MAX_COPIES) if from_memory else 1
    )
    float_bytes = sum(array.nbytes for array in baseline.args if is_weight(array))
    theirs = with_copied_weights(
        baseline, copies_to_overflow_cache(float_bytes) if from_memory and float_bytes else 1
    )

    for threads in request.threads:
        probes = Probes(threads)
        if "cpu" in request.backends:
            if from_memory:
                probes.add_memory(ours, at_most_bytes=moved)
            if _multiplies_in_int8(case):
                probes.add_int8(case.multiply_adds)
        workloads = {
            backend: with_options(in_sequence(ours), backend=backend, threads=threads)
            for backend in request.backends
        }
        workloads |= probes.workloads
        workloads["numpy"] = in_sequence(theirs, BLAS_PAUSE if case.multiply_adds > 1e6 else 0)
        with blas_threads(threads):
            times = time_interleaved(workloads)

        row: Row = {"case": case.name, "weights": describe_weights(case), "threads": threads}
        for backend in request.backends:
            row[f"{backend} ms"] = times[backend].seconds * 1e3
            row[f"{backend} spread"] = times[backend].spread
        fastest = min(request.backends, key=lambda backend: times[backend].seconds)
        seconds, limit = times[fastest].seconds, probes.limit(times)
        row["GB/s"] = moved / seconds / 1e9
        row["GOP/s"] = 2 * case.multiply_adds / seconds / 1e9 or None
        row["of limit"] = limit.seconds / times["cpu"].seconds if limit else None
        row["limit"] = limit.kind if limit else "-"
        row["vs NumPy"] = times["numpy"].seconds / seconds
        details = {"fastest backend": fastest, "limit rate": limit.rate if limit else None}
        request.report.add(row, details)


def run(request: Request) -> None:
    request.report.note("Timing each operation. A summary at the end explains the columns.")
    cases = testing.cases("main")
    for case in request.select([v for c in cases for v in c.variants(["q4_0"], _layouts(c))]):
        _measure(request, case)


def _headline(row: Row, what: str) -> str:
    backend = row["fastest backend"]
    text = (
        f"Multiplying a {ROWS} x {COLS} matrix ({row['weights']}) {what}, takes "
        f"{format_number(row[f'{backend} ms'])} ms on {'the CPU' if backend == 'cpu' else backend}"
        f": {wording.ratio(row['vs NumPy'])} NumPy's speed."
    )
    if row["of limit"] is None:
        return text
    share = f" The CPU reaches {row['of limit']:.0%} of this machine's limit, which is"
    rate = format_number(row["limit rate"])
    if row["limit"] == "memory":
        return f"{text}{share} the time to only read the weights from memory ({rate} GB/s)."
    return f"{text}{share} the time to only do the int8 multiply-adds in registers ({rate} GOP/s)."


def summarize(rows: list[Row]) -> Summary:
    threads = max(row["threads"] for row in rows)
    summary = {
        "Measured": (
            f"{wording.counted(len({row['case'] for row in rows}), 'case')} at the sizes of a "
            "language model with about 4 billion parameters. 'q4_0' weights have 4 bits each, as "
            "in a GGUF file, and 'packed' ones were rearranged once by w.pack(). Every result was "
            "first checked against a float64 reference. The figures below are for "
            f"{wording.counted(threads, 'thread')} and the {fastq4.info()['isa']} kernels."
        ),
        "Against": "NumPy doing the same work on float32 weights, and this machine's limits.",
    }
    if importlib.util.find_spec("threadpoolctl") is None:
        summary["Against"] += (
            " NumPy chose its own thread count, as threadpoolctl is not installed."
        )
    chosen = [row for row in rows if row["threads"] == threads]
    for heading, (case, what) in _HEADLINES.items():
        if matches := [row for row in chosen if row["case"] == case]:
            summary[heading] = _headline(matches[-1], what)  # The packed row comes last.
    summary["All rows"] = (
        f"fastq4 runs at {wording.span(row['vs NumPy'] for row in chosen)} NumPy's speed."
        + wording.slower_rows(chosen, "vs NumPy", lambda row: f"{row['case']}, {row['weights']}")
        + wording.above_limit(row["of limit"] for row in rows)
    )
    if not can_measure_int8_peak():
        summary["All rows"] += (
            f" The int8 limit was not measured: the {fastq4.info()['isa']} kernels have no "
            "dot-product instruction to time."
        )
    summary["Columns"] = (
        f"{wording.TIMES} GB/s counts the bytes read and written, and GOP/s two operations for "
        "each multiply-add. 'of limit' is the share of the CPU's limit that was reached, and "
        "'limit' says whether memory or int8 arithmetic sets it. Both are '-' where a case is "
        "small, or is bound by float32 arithmetic, whose peak is not measured."
    )
    commands = ["python bench/run.py formats"]
    if importlib.util.find_spec("llama_cpp") is None:
        commands.insert(0, wording.INSTALL_LLAMA_CPP)
    summary["llama.cpp"] = "\n".join([
        "To compare with llama.cpp's kernels, and then on a whole model:",
        *(f"  {command}" for command in (*commands, "python bench/run.py model FILE.gguf")),
    ])  # fmt: skip
    return summary


SUITE = Suite(
    "each operation, beside NumPy and this machine's limits",
    run,
    summarize,
    Chart("vs NumPy", "speed-up over NumPy float32", ("case", "weights")),
)
