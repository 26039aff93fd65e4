"""The formats suite: each weight format beside ggml, the library of llama.cpp's kernels."""

import itertools
from typing import Any

import numpy as np

import fastq4
from fastq4.testing import Reference, weights_like
from fastq4.testing._case import BoundCall
from harness import wording
from harness.limits import Probes
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import PEER_PAUSE, Workload, in_sequence, time_interleaved, with_options
from harness.weights import COLS, ROWS, copies_to_overflow_cache, random_matrix, with_copied_weights
from peers import ggml

_FORMATS = (*ggml.TYPES, "i2_s")  # ggml lacks i2_s, so that row has only fastq4's times
_DEFAULT_VECTORS = [1, 128]
_MEMORY_BOUND_VECTORS = 16
_TOLERANCE = 0.1  # Results are about 1, and both libraries round x to int8.


def _measure(w: fastq4.QTensor, x: Any, threads: int) -> tuple[Row, Row]:
    """Returns the columns to print, and those that are only saved."""
    from_memory = len(x) <= _MEMORY_BOUND_VECTORS
    copies = copies_to_overflow_cache(w.nbytes) if from_memory else 1
    workloads, results = {}, []
    if w.format in ggml.TYPES:
        for repack in {False, ggml.can_repack(w.format)}:
            product = ggml.Product(w, x, copies=copies, threads=threads, repack=repack)
            workloads[f"ggml, repack={repack}"] = Workload(product.run, copies, PEER_PAUSE)
            results.append(product.result())
    calls = {
        layout: with_copied_weights(BoundCall(fastq4.q4_matvec, weights, x), copies)
        for layout, weights in {"in place": w, "packed": w.pack()}.items()
    }
    for layout, copied in calls.items():
        workloads[layout] = with_options(in_sequence(copied), backend="cpu", threads=threads)
        results.append(copied[-1](backend="cpu"))
    fastest = [BoundCall(call.func, *call.args, precision="fastest") for call in calls["packed"]]
    results.append(fastest[-1](backend="cpu"))
    if not np.array_equal(results[-1], results[-2]):  # else it runs the same kernel
        workloads["fastest"] = with_options(in_sequence(fastest), backend="cpu", threads=threads)
    expected = Reference(rounds=False).q4_matvec(w, x)
    for result in results:
        np.testing.assert_allclose(result, expected, atol=_TOLERANCE)

    probes = Probes(threads)
    probes.add_int8(ROWS * COLS * len(x))
    if from_memory:
        probes.add_memory(calls["packed"])
    times = time_interleaved(workloads | probes.workloads, 15)
    in_place, packed, limit = times["in place"], times["packed"], probes.limit(times)
    coarse = times.get("fastest")
    theirs = min((t.seconds for name, t in times.items() if name.startswith("ggml")), default=None)
    return {
        "ggml ms": theirs and theirs * 1e3,
        "ms": in_place.seconds * 1e3,
        "packed ms": packed.seconds * 1e3,
        "spread": packed.spread,
        "speed-up": theirs and theirs / in_place.seconds,
        "packed speed-up": theirs and theirs / packed.seconds,
        "fastest speed-up": theirs and coarse and theirs / coarse.seconds,
        "packed, of limit": limit.seconds / packed.seconds if limit else None,
        "limit": limit.kind if limit else "-",
    }, {"limit rate": limit.rate if limit else None}


def run(request: Request) -> None:
    ggml.require("formats")
    floats, rng = random_matrix(), np.random.default_rng(1)
    for done, format in enumerate(_FORMATS):
        batches = [n for n in request.vectors or _DEFAULT_VECTORS if request.wants(f"{format} {n}")]
        if not batches:
            continue
        w = weights_like(floats, format)
        for vectors, threads in itertools.product(batches, request.threads):
            request.report.progress(done, len(_FORMATS), format)
            x = rng.standard_normal((vectors, COLS), dtype=np.float32)
            row = {"weights": format, "vectors": vectors, "threads": threads}
            figures, details = _measure(w, x, threads)
            request.report.add(row | figures, details)


def _result(rows: list[Row]) -> str:
    sentences = []
    if compared := [row for row in rows if row["ggml ms"]]:
        for layout, column in (("in place", "speed-up"), ("packed", "packed speed-up")):
            sentences.append(
                f"{layout.capitalize()}, fastq4 runs at "
                f"{wording.span(row[column] for row in compared)} ggml's speed."
                + wording.slower_rows(compared, column, lambda row: row["weights"])
            )
    if shares := [row["packed, of limit"] for row in rows if row["packed, of limit"]]:
        sentences.append(
            f"Packed, it reaches {wording.span(shares, '{:.0%}'.format)} of this machine's limit."
            + wording.above_limit(shares)
        )
    else:
        sentences.append("The int8 limit was not measured on this instruction set.")
    return " ".join(sentences)


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"A {ROWS} x {COLS} matrix in each format, multiplied on the CPU. Up to "
            f"{_MEMORY_BOUND_VECTORS} vectors read the weights from memory and not from a cache."
        ),
        "Against": (
            "ggml, the library of llama.cpp's kernels, in the faster of its two weight layouts. "
            "The limit is the time to only read the weights ('memory') or to only do the "
            "multiply-adds in registers ('int8'), whichever is longer."
        ),
    }
    for vectors in dict.fromkeys(row["vectors"] for row in rows):
        heading = wording.counted(vectors, "vector")
        summary[heading] = _result([row for row in rows if row["vectors"] == vectors])
    summary["Columns"] = (
        f"'ms' and 'speed-up' are for weights in place. 'fastest speed-up' is for packed "
        f"weights with precision='fastest', where that differs. {wording.LAYOUTS} {wording.TIMES}"
    )
    return summary


SUITE = Suite(
    "each weight format, beside llama.cpp's kernels (needs llama-cpp-python)",
    run,
    summarize,
    Chart("packed speed-up", "speed-up over ggml", ("weights", "vectors")),
)
