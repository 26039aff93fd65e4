"""The encoders suite: the speed and the error of `fastq4.quantize`, beside ggml's quantizers."""

import functools
from typing import Any

import numpy as np

import fastq4
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import Workload, time_interleaved
from harness.weights import COLS, random_matrix
from peers import ggml

_MAX_ROWS = 256  # ggml's slowest quantizers take about 0.1 s for this many
_MAX_ERROR_RATIO = 1.5  # between the two encoders; beyond it, one of them is broken


def _model_matrix(source: str) -> tuple[str, Any]:
    """The name and values of the model's first float matrix that every format can hold."""
    try:
        tensors = fastq4.load(source)
        for name in tensors:
            w = tensors[name]
            is_float = not isinstance(w, fastq4.QTensor) or w.format in ("f32", "f16", "bf16")
            if is_float and w.ndim == 2 and w.shape[1] % 256 == 0:
                rows = w[:_MAX_ROWS]
                if isinstance(rows, fastq4.QTensor):
                    return name, fastq4.dequantize(rows)
                return name, rows.astype(np.float32)
    except (ValueError, OSError) as error:
        raise SystemExit(f"cannot load {source}: {error}") from None
    raise SystemExit(f"{source} has no float matrix whose width is a multiple of 256")


def run(request: Request) -> None:
    ggml.require("encoders")
    name, floats = "random normal values", random_matrix(_MAX_ROWS, COLS)
    if request.model:
        name, floats = _model_matrix(request.model)
    request.report.note(f"The matrix is {len(floats)} x {floats.shape[1]}, from {name}.")
    for format in filter(request.wants, (name for name in fastq4.formats() if name in ggml.TYPES)):
        encoders = {
            "fastq4": fastq4.options(threads=1)(functools.partial(fastq4.quantize, floats, format)),
            "ggml": functools.partial(ggml.quantize, floats, format),
        }
        errors = {}
        for library, encode in encoders.items():
            decoded = fastq4.dequantize(encode(), backend="cpu")
            errors[library] = float(np.linalg.norm(decoded - floats) / np.linalg.norm(floats))
        # No fixed limit suits all formats: a ternary one loses most of a float matrix.
        if not all(error <= _MAX_ERROR_RATIO * min(errors.values()) for error in errors.values()):
            raise AssertionError(f"the encoders of {format} disagree: their errors are {errors}")
        times = time_interleaved({library: Workload(f) for library, f in encoders.items()})
        request.report.add({
            "weights": format,
            "ms": times["fastq4"].seconds * 1e3,
            "spread": times["fastq4"].spread,
            "ggml ms": times["ggml"].seconds * 1e3,
            "speed-up": times["ggml"].seconds / times["fastq4"].seconds,
            "error": errors["fastq4"],
            "error / ggml's": errors["fastq4"] / errors["ggml"],
        })  # fmt: skip


def summarize(rows: list[Row]) -> Summary:
    errors = wording.span(row["error / ggml's"] for row in rows)
    return {
        "Measured": "Quantizing one float32 matrix to each format, on one thread.",
        "Against": "ggml's quantizers, which llama.cpp uses, with no importance matrix.",
        "Result": (
            f"fastq4 runs at {wording.span(row['speed-up'] for row in rows)} ggml's speed, with "
            f"{errors} its error." + wording.slower_rows(rows, "speed-up", lambda r: r["weights"])
        ),
        "Columns": (
            "'error' is the root mean square of the rounding errors, divided by that of the "
            f"weights. {wording.TIMES}"
        ),
    }


SUITE = Suite(
    "quantizing to each format, beside llama.cpp's quantizers (needs llama-cpp-python)",
    run,
    summarize,
    Chart("speed-up", "speed-up over ggml's quantizer", ("weights",)),
    takes_model=True,
)
