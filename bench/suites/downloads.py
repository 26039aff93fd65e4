"""The downloads suite: bitsandbytes', NVIDIA's and MLX's formats, beside Q4_0 and their owners."""

import itertools
from typing import Any

import numpy as np

import fastq4
from fastq4.testing._case import BoundCall
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import PEER_PAUSE, Workload, in_sequence, time_interleaved, with_options
from harness.weights import COLS, ROWS, copies_to_overflow_cache, random_matrix, with_copied_weights
from peers.owners import OWNERS

_DEFAULT_VECTORS = [1, 128]
_MEMORY_BOUND_VECTORS = 16
_OWNER_ROWS = 512
_TOLERANCE = 0.1  # Results are about 1, and x is rounded to int8 or bfloat16.


def product_workload(w: fastq4.QTensor, x: Any, threads: int) -> Workload:
    copies = copies_to_overflow_cache(w.nbytes) if len(x) <= _MEMORY_BOUND_VECTORS else 1
    calls = with_copied_weights(BoundCall(fastq4.q4_matvec, w, x), copies)
    return with_options(in_sequence(calls), backend="cpu", threads=threads)


def _owner_seconds(w: fastq4.QTensor, x: Any, threads: int, expected: Any) -> float:
    """An owner would take seconds for a call, so it multiplies only the first rows."""
    product = OWNERS[w.format](w[:_OWNER_ROWS], x, threads)
    np.testing.assert_allclose(product(), expected[:, :_OWNER_ROWS], atol=_TOLERANCE)
    times = time_interleaved({"owner": Workload(product, 1, PEER_PAUSE)}, 3)
    return times["owner"].seconds * len(w) / _OWNER_ROWS


def _measure(w: fastq4.QTensor, q4_0: fastq4.QTensor, x: Any, threads: int) -> Row:
    expected = x @ fastq4.dequantize(w, backend="cpu").T
    layouts = {"in place": w, "packed": w.pack()}
    for weights in layouts.values():
        result = fastq4.q4_matvec(weights, x, backend="cpu")
        np.testing.assert_allclose(result, expected, atol=_TOLERANCE)
    timed = layouts | {"q4_0": q4_0}
    times = time_interleaved(
        {name: product_workload(t, x, threads) for name, t in timed.items()}, 9
    )
    packed = times["packed"].seconds
    size = w.nbytes / q4_0.nbytes if len(x) <= _MEMORY_BOUND_VECTORS else 1
    try:
        theirs = _owner_seconds(w, x, threads, expected)
    except ImportError:
        theirs = None
    return {
        "ms": times["in place"].seconds * 1e3,
        "packed ms": packed * 1e3,
        "spread": times["packed"].spread,
        "packed, of Q4_0": size * times["q4_0"].seconds / packed,
        "owner": OWNERS[w.format].__name__,
        "owner ms": theirs and theirs * 1e3,
        "packed speed-up": theirs and theirs / packed,
    }


def run(request: Request) -> None:
    floats, rng = random_matrix(), np.random.default_rng(1)
    q4_0 = fastq4.quantize(floats).pack()
    for done, format in enumerate(OWNERS):
        batches = [n for n in request.vectors or _DEFAULT_VECTORS if request.wants(f"{format} {n}")]
        if not batches:
            continue
        w = fastq4.quantize(floats.astype(np.float16), format)  # so affine scales are float16
        for vectors, threads in itertools.product(batches, request.threads):
            request.report.progress(done, len(OWNERS), format)
            x = rng.standard_normal((vectors, COLS), dtype=np.float32)
            row = {"weights": format, "vectors": vectors, "threads": threads}
            request.report.add(row | _measure(w, q4_0, x, threads))


def _result(rows: list[Row]) -> str:
    shares = wording.span((row["packed, of Q4_0"] for row in rows), "{:.0%}".format)
    text = f"Packed, these formats reach {shares} of Q4_0."
    if ratios := [row["packed speed-up"] for row in rows if row["owner ms"]]:
        text += f" They run at {wording.span(ratios)} their owners' speed."
    return text


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"A {ROWS} x {COLS} matrix in each format, multiplied on the CPU. Up to "
            f"{_MEMORY_BOUND_VECTORS} vectors read the weights from memory, and 'of Q4_0' then "
            "compares bytes a second. For more vectors it compares products a second."
        ),
        "Against": (
            "Packed Q4_0, and the CPU product of the library that writes the format. It is timed "
            f"on {_OWNER_ROWS} rows, which stay in a cache, and scaled to the whole matrix. An "
            "owner without a time is not installed: pip install bitsandbytes 'mlx[cpu]'."
        ),
    }
    for vectors in dict.fromkeys(row["vectors"] for row in rows):
        heading = wording.counted(vectors, "vector")
        summary[heading] = _result([row for row in rows if row["vectors"] == vectors])
    summary["Columns"] = f"'ms' is for weights in place. {wording.LAYOUTS} {wording.TIMES}"
    return summary


SUITE = Suite(
    "the formats of other libraries' downloads, beside Q4_0, bitsandbytes and MLX",
    run,
    summarize,
    Chart("packed, of Q4_0", "share of Q4_0's rate", ("weights", "vectors")),
)
