"""The loading suite: how fast `load` converts other libraries' layers, and in how much memory."""

import functools
import json
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastq4
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import Workload, time_interleaved
from harness.weights import COLS, ROWS, random_matrix
from suites.downloads import product_workload

_GROUP = 128
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

Parts = dict[str, NDArray[Any]]
Layer = tuple[dict[str, Any], Parts, NDArray[Any]]  # settings, tensors, and the values of row 0


def _random(*shape: int, dtype: type = np.uint32, low: int = 0, high: int = 0) -> NDArray[Any]:
    rng = np.random.default_rng(shape)
    return rng.integers(low, high or np.iinfo(dtype).max, shape, dtype)


def _nibbles(array: NDArray[Any]) -> NDArray[np.int64]:
    data = np.ascontiguousarray(array).view(np.uint8).astype(np.int64)
    return np.stack([data & 15, data >> 4], axis=-1).ravel()


def _scales(*shape: int) -> NDArray[np.float16]:
    return (_random(*shape, low=100, high=999) / 1e5).astype(np.float16)


def _integers(method: str, desc_act: bool = False) -> Layer:
    groups, g_idx = COLS // _GROUP, np.arange(COLS, dtype=np.int32) // _GROUP
    parts: Parts = {"qzeros": _random(groups, ROWS // 8), "scales": _scales(groups, ROWS)}
    settings = {"quant_method": method, "bits": 4, "group_size": _GROUP}
    if method == "awq":
        parts["qweight"] = _random(COLS, ROWS // 8)
        codes = (parts["qweight"][:, 0] & 15).astype(np.int64)
    else:
        parts["g_idx"] = g_idx = np.random.default_rng(0).permutation(g_idx) if desc_act else g_idx
        parts["qweight"], settings["format"] = _random(COLS // 8, ROWS), "gptq_v2"
        codes = _nibbles(parts["qweight"][:, 0])
    return settings, parts, parts["scales"][g_idx, 0] * (codes - (parts["qzeros"][g_idx, 0] & 15))


def _compressed_integers() -> Layer:
    codes, scales = _random(ROWS, COLS // 8).view(np.int32), _scales(ROWS, COLS // _GROUP)
    parts: Parts = {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_shape": np.array([ROWS, COLS]),
    }
    values = scales[0].repeat(_GROUP) * (_nibbles(codes[0]) - 8)
    return {"quant_method": "compressed-tensors"}, parts, values


def _mxfp4() -> Layer:
    codes = _random(ROWS, COLS // 2, dtype=np.uint8)
    scales = _random(ROWS, COLS // 32, dtype=np.uint8, low=120, high=128)
    values = _E2M1[_nibbles(codes[0])] * 2.0 ** (scales[0].repeat(32) - 127.0)
    parts = {"weight_packed": codes, "weight_scale": scales}
    return {"quant_method": "compressed-tensors"}, parts, values


def _nvfp4() -> Layer:
    codes = _random(ROWS, COLS // 2, dtype=np.uint8)
    scales = _random(ROWS, COLS // 16, dtype=np.uint8, low=8, high=127)
    floats = (1 + scales[0] % 8 / 8) * 2.0 ** (scales[0] // 8 - 7.0)
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": np.array(0.25, np.float32)}
    values = _E2M1[_nibbles(codes[0])] * floats.repeat(16) / 4
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, parts, values


def _bitsandbytes() -> Layer:
    codes, blocks = _random(ROWS * COLS // 2, 1, dtype=np.uint8), ROWS * COLS // 64
    levels = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / 12
    state = {"shape": [ROWS, COLS], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 1}
    parts: Parts = {
        "weight": codes,
        "weight.absmax": _random(blocks, dtype=np.uint8),
        "weight.quant_map": levels.astype(np.float32),
        "weight.nested_quant_map": np.arange(256, dtype=np.float32),
        "weight.nested_absmax": np.full(blocks // 256, 0.5, np.float32),
        "weight.quant_state.bitsandbytes__fp4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }
    values = levels[_nibbles(codes[: COLS // 2]).reshape(-1, 2)[:, ::-1].ravel()]
    absmax = parts["weight.absmax"][: COLS // 64] / 2 + 1
    return {"quant_method": "bitsandbytes"}, parts, values * absmax.repeat(64)


_LAYERS: dict[str, Callable[[], Layer]] = {
    "GPTQ": functools.partial(_integers, "gptq"),
    "GPTQ desc_act": functools.partial(_integers, "gptq", desc_act=True),
    "AWQ": functools.partial(_integers, "awq"),
    "compressed-tensors int4": _compressed_integers,
    "compressed-tensors MXFP4": _mxfp4,
    "ModelOpt NVFP4": _nvfp4,
    "bitsandbytes nested": _bitsandbytes,
}


def _write(folder: Path, settings: dict[str, Any], parts: Parts) -> int:
    """Writes one layer as a folder, and returns the size of its tensors."""
    header, size = {}, 0
    for name, array in parts.items():
        is_fp8 = name == "weight_scale" and "weight_scale_2" in parts
        dtype = "F8_E4M3" if is_fp8 else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [size, size := size + array.nbytes]
        header[f"up.{name}"] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    pieces = [len(text).to_bytes(8, "little"), text, *(array.tobytes() for array in parts.values())]
    (folder / "model.safetensors").write_bytes(b"".join(pieces))
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return size


def run(request: Request) -> None:
    request.report.note(f"Each folder holds one {ROWS} x {COLS} layer, in the page cache.")
    request.report.reserve("layout", list(_LAYERS))
    q4_0 = fastq4.quantize(random_matrix()).pack()
    for name in filter(request.wants, _LAYERS):
        settings, parts, first_row = _LAYERS[name]()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            size = _write(Path(folder), settings, parts)
            for threads in request.threads:
                row = _measure(folder, size, first_row, threads)
                row |= _race(_layer(folder).pack(), q4_0, threads)
                request.report.add({"layout": name, "threads": threads, **row})


def _layer(folder: str) -> Any:
    return fastq4.load(folder)["up.weight"]


def _measure(folder: str, size: int, first_row: NDArray[Any], threads: int) -> Row:
    @fastq4.options(threads=threads)
    def load() -> Any:
        return _layer(folder)

    np.testing.assert_allclose(fastq4.dequantize(load(), 0, backend="cpu"), first_row, rtol=1e-6)
    tracemalloc.start()
    format, peak = load().format, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    timing = time_interleaved({"load": Workload(load)})["load"]
    return {
        "format": format,
        "ms": timing.seconds * 1e3,
        "spread": timing.spread,
        "GB/s": size / timing.seconds / 1e9,
        "memory / file": peak / size,
    }


def _race(w: fastq4.QTensor, q4_0: fastq4.QTensor, threads: int) -> Row:
    row = {}
    for vectors, size in ((1, w.nbytes / q4_0.nbytes), (128, 1)):
        x = np.random.default_rng(1).standard_normal((vectors, COLS), dtype=np.float32)
        both = {"w": product_workload(w, x, threads), "q4_0": product_workload(q4_0, x, threads)}
        times = time_interleaved(both, 9)
        row[f"x{vectors}, of Q4_0"] = size * times["q4_0"].seconds / times["w"].seconds
    return row


def summarize(rows: list[Row]) -> Summary:
    speeds = [row["GB/s"] for row in rows]
    return {
        "Measured": "Opening a folder and getting its quantized layer as a QTensor.",
        "Result": (
            f"Layers load at {min(speeds):.1f} to {max(speeds):.1f} GB/s, and allocate "
            f"{wording.span(row['memory / file'] for row in rows)} their size in the file."
        ),
        "Columns": (
            "'GB/s' counts the layer's bytes in the file. Where 'memory / file' is well under 1, "
            "the codes are used in place, and only the scales are converted. 'of Q4_0' compares "
            "the packed layer's products with Q4_0's: in bytes a second for 1 vector, and in "
            f"products a second for 128. {wording.TIMES}"
        ),
    }


SUITE = Suite(
    "converting GPTQ, AWQ and other libraries' layers as they load",
    run,
    summarize,
    Chart("GB/s", "GB/s of the file", ("layout", "threads")),
)
