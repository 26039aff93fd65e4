"""The peers suite: products and attention beside ggml, ONNX Runtime, PyTorch and MLX."""

import dataclasses

from fastq4 import testing
from fastq4.testing import Case
from harness import wording
from harness.checking import Checker
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import in_sequence, time_interleaved, with_options
from harness.weights import copies_to_overflow_cache, with_copied_weights
from peers.libraries import CPU_PEERS, METAL_PEERS
from suites.pytorch import IN_PLACE, PACKED, add_comparison, add_pytorch_rows

_PEER_TOLERANCE = 0.05  # Each library rounds activations in its own way.
_MEMORY_BOUND_VECTORS = 6


def _measure(request: Request, case: Case, left_out: set[str]) -> None:
    call = case.call()
    checker = Checker(case, call)
    copies = 1
    if (case.size.get("batch") or case.size["queries"]) <= _MEMORY_BOUND_VECTORS:
        copies = copies_to_overflow_cache(sum(argument.nbytes for argument in call.args))
    ours = {IN_PLACE: with_copied_weights(call, copies)}
    if case.format:
        ours[PACKED] = with_copied_weights(dataclasses.replace(case, packed=True).call(), copies)
    peer_case = dataclasses.replace(case, tolerance=_PEER_TOLERANCE)

    for options in request.options():
        workloads = {}
        for name, calls in ours.items():
            checker.run(calls[-1], **options)
            workloads[name] = with_options(in_sequence(calls), **options)
        peers = METAL_PEERS if options["backend"] == "metal" else CPU_PEERS
        for name, peer in peers[case.operation].items():
            try:
                workloads[name], result = peer(call, copies, options["threads"])
            except ImportError as remedy:
                if name not in left_out:
                    request.report.note(f"{name} is left out: {remedy}.")
                left_out.add(name)
                continue
            peer_case.check(result, checker.expected(True))
        add_comparison(request, case.name, options, time_interleaved(workloads))


def add_kernel_rows(request: Request) -> None:
    request.report.reserve("peer", [name for peers in CPU_PEERS.values() for name in peers])
    left_out: set[str] = set()
    for case in request.select(testing.cases("peers")):
        _measure(request, case, left_out)


def run(request: Request) -> None:
    add_kernel_rows(request)
    add_pytorch_rows(request)


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            "fastq4 and each other library on the same inputs, with each result checked first. "
            f"Products of up to {_MEMORY_BOUND_VECTORS} vectors, and attention with one query, "
            "read from memory and not from a cache."
        )
    }
    compared = [row for row in rows if row["speed-up"] is not None]
    for peer in dict.fromkeys(row["peer"] for row in compared):
        own = [row for row in compared if row["peer"] == peer]
        column, layout = "speed-up", ""
        if all(row["packed speed-up"] for row in own):
            column, layout = "packed speed-up", " with packed weights"
        summary[peer] = (
            f"fastq4{layout} runs at {wording.span(row[column] for row in own)} this peer's speed."
            + wording.slower_rows(own, column, lambda row: row["case"])
        )
    if not compared:
        summary["Against"] = "Nothing: no peer could run. The lines above say what to install."
    summary["Columns"] = (
        "On a peer's row, 'speed-up' is its time divided by fastq4's with weights in place, and "
        f"'packed speed-up' with packed weights. {wording.LAYOUTS} {wording.TIMES}"
    )
    return summary


SUITE = Suite(
    "products, attention and PyTorch layers, beside each other library that is installed",
    run,
    summarize,
    Chart("speed-up", "fastq4's speed-up, in place", ("case", "peer")),
    takes_model=True,
)
