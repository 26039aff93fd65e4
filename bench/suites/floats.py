"""The floats suite: the products that do not round activations, beside the int8 one and BLAS."""

import copy
import functools
import itertools
from typing import Any

import numpy as np

import fastq4
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import Workload, in_sequence, time_interleaved, with_options
from harness.weights import COLS, ROWS, copies_to_overflow_cache, random_matrix
from peers.numpy_float32 import BLAS_PAUSE, blas_threads

_FORMATS = ("q4_0", "q4_k", "q6_k", "iq4_xs")
_BATCHES = (6, 128)
_DISTINCT_ROWS = 64  # The other rows repeat these, since encoding K-quants takes seconds.
_ZEROS = 0.8
_ROUNDS = 5


def _weights(format: str, layout: str) -> fastq4.QTensor:
    some = fastq4.quantize(random_matrix(_DISTINCT_ROWS), format)
    data = np.tile(some.data, (ROWS // _DISTINCT_ROWS, 1))
    w = fastq4.QTensor.from_buffer(data, format, (ROWS, COLS))
    return w.pack() if layout == "packed" else w


def _normal(*shape: int) -> Any:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _check(result: Any, expected: Any, tolerance: float = 1e-4) -> None:
    np.testing.assert_allclose(result, expected, atol=tolerance * np.abs(expected).max())


def _one_vector(w: fastq4.QTensor, threads: int) -> dict[str, tuple[float, str, float]]:
    """For each product: its seconds, what it is compared with, and that one's seconds."""
    x, a, floats = _normal(COLS), _normal(ROWS), fastq4.dequantize(w)
    sparse = np.where(np.random.default_rng(2).random(ROWS) < _ZEROS, 0, a).astype(np.float32)
    products = {
        "int8": (functools.partial(fastq4.q4_matvec, x=x), floats @ x, 0.03),
        "w @ x": (functools.partial(fastq4.q4_matvec, x=x, precision="float32"), floats @ x, 1e-4),
        "a @ w": (functools.partial(fastq4.q4_vecmat, a), a @ floats, 1e-4),
        "a @ w, 80% zeros": (functools.partial(fastq4.q4_vecmat, sparse), sparse @ floats, 1e-4),
    }
    copies = [copy.deepcopy(w) for _ in range(copies_to_overflow_cache(w.nbytes))]
    workloads = {}
    for name, (product, expected, tolerance) in products.items():
        _check(product(w, backend="cpu"), expected, tolerance)
        calls = [functools.partial(product, each) for each in copies]
        run = fastq4.options(backend="cpu", threads=threads)(in_sequence(calls).run)
        workloads[name] = Workload(run, len(calls))
    times = time_interleaved(workloads, _ROUNDS)
    against = {"w @ x": "int8", "a @ w": "int8", "a @ w, 80% zeros": "a @ w"}
    return {
        name: (times[name].seconds, base, times[base].seconds) for name, base in against.items()
    }


def _batch(w: Any, vectors: int, threads: int) -> dict[str, tuple[float, str, float]]:
    """Like `_one_vector`. `w` may be a float32 array."""
    x, a = _normal(vectors, COLS), _normal(vectors, ROWS)
    if isinstance(w, fastq4.QTensor):
        floats = fastq4.dequantize(w)
        forward = functools.partial(fastq4.q4_matvec, w, x, precision="float32")
        backward = functools.partial(fastq4.q4_vecmat, a, w)
    else:
        floats = w
        forward = functools.partial(fastq4.matmul_transb, x, w)
        backward = functools.partial(fastq4.matmul, a, w)
    results = {}
    for name, ours, theirs in (
        ("x @ w.T", forward, functools.partial(np.matmul, x, floats.T)),
        ("a @ w", backward, functools.partial(np.matmul, a, floats)),
    ):
        _check(ours(backend="cpu"), theirs())
        workloads = {
            "ours": with_options(Workload(ours), backend="cpu", threads=threads),
            "BLAS": Workload(theirs, pause=BLAS_PAUSE),
        }
        with blas_threads(threads):
            times = time_interleaved(workloads, _ROUNDS)
        results[name] = times["ours"].seconds, "BLAS", times["BLAS"].seconds
    return results


def run(request: Request) -> None:
    request.report.reserve("case", ["a @ w, 80% zeros"])
    request.report.reserve("weights", ["iq4_xs in-place"])
    cases = [
        *itertools.product(_FORMATS, ("in-place", "packed"), [1]),
        *itertools.product(_FORMATS[:2], ["packed"], _BATCHES),
        *itertools.product(["f32"], ["in-place"], _BATCHES),
    ]
    for done, (format, layout, vectors) in enumerate(cases):
        if not request.wants(f"{format} {layout} {vectors}"):
            continue
        request.report.progress(done, len(cases), format)
        w = random_matrix() if format == "f32" else _weights(format, layout)
        for threads in request.threads:
            results = _one_vector(w, threads) if vectors == 1 else _batch(w, vectors, threads)
            for name, (seconds, base, base_seconds) in results.items():
                row: Row = {"case": name, "weights": f"{format} {layout}", "vectors": vectors}
                row |= {"threads": threads, "ms": seconds * 1e3, "against": base}
                request.report.add(row | {"speed-up": base_seconds / seconds})


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"Products with a {ROWS} x {COLS} matrix on the CPU, with float32 activations. "
            "a @ w is the gradient of a linear layer's input. One vector reads the weights from "
            "memory, and a batch reuses one matrix. Each result was checked first."
        )
    }
    for base, heading, what in (
        ("int8", "One vector", 'the speed of q4_matvec with precision="fast"'),
        ("a @ w", "Sparse", f"the speed of the dense product, when {_ZEROS:.0%} of a is zero"),
        ("BLAS", "Batches", "the speed of NumPy's BLAS on float32 weights"),
    ):
        if own := [row["speed-up"] for row in rows if row["against"] == base]:
            summary[heading] = f"{wording.span(own)} {what}."
    return summary | {"Columns": wording.LAYOUTS}


SUITE = Suite(
    "float32 products and gradients, beside the int8 product and BLAS",
    run,
    summarize,
    Chart("speed-up", "speed-up", ("case", "weights", "vectors")),
)
