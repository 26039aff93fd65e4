"""The formats suite: each of ggml's formats beside the faster of ggml's two layouts."""

import copy
import functools

import numpy as np

import fastq4
import ggml
from fastq4.testing import Reference
from plan import Plan
from report import Row
from timing import STREAM_BYTES, Contestant, copies_to_stream, in_turn, memory_reader, race, under

ROWS, COLS = 10240, 2560
_TOLERANCE = 0.1  # results are about 1, and both libraries round x to int8
_GGML_SPINS_FOR = 0.03


def _row(w: fastq4.QTensor, vectors: int, threads: int) -> Row:
    x = np.random.default_rng(1).standard_normal((vectors, COLS), dtype=np.float32)
    copies = copies_to_stream(w.nbytes) if vectors == 1 else 1
    contestants, results = {"read": memory_reader(threads)}, []
    for repack in {False, ggml.can_repack(w.format)}:
        product = ggml.Product(w, x, copies=copies, threads=threads, repack=repack)
        contestants[f"ggml {repack}"] = Contestant(product.run, copies, _GGML_SPINS_FOR)
        results.append(product.result())
    for layout, ours in {"": w, "packed ": w.pack()}.items():
        calls = [functools.partial(fastq4.q4_matvec, copy.deepcopy(ours), x) for _ in range(copies)]
        contestants[layout] = under(in_turn(calls), backend="cpu", threads=threads)
        results.append(calls[0](backend="cpu"))
    expected = Reference(rounds=False).q4_matvec(w, x)
    for result in results:
        np.testing.assert_allclose(result, expected, atol=_TOLERANCE)

    times = {name: timing.seconds for name, timing in race(contestants, 15).items()}
    theirs = min(seconds for name, seconds in times.items() if name.startswith("ggml"))
    limit = times["read"] * w.nbytes / STREAM_BYTES
    return {
        "ggml ms": theirs * 1e3,
        "speed-up": theirs / times[""],
        "packed speed-up": theirs / times["packed "],
        "packed, of limit": limit / times["packed "] if vectors == 1 else None,
    }


def formats_suite(plan: Plan) -> None:
    plan.report.note(f"{ROWS} x {COLS} on the CPU. One vector reads its weights from memory.")
    floats = np.random.default_rng(0).standard_normal((ROWS, COLS), dtype=np.float32) / COLS**0.5
    for format in ggml.TYPES:
        for vectors in (count for count in (1, 128) if plan.wants(f"{format} {count}")):
            w = fastq4.quantize(floats, format)
            for threads in plan.threads:
                try:
                    row = _row(w, vectors, threads)
                except ImportError as remedy:
                    raise SystemExit(f"the formats suite needs ggml: {remedy}") from None
                plan.report.add({"weights": format, "vectors": vectors, "threads": threads} | row)
