"""The gpu suite: the Q4_0 matvec on a GPU, beside its bandwidth and PyTorch's float16."""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from fastq4._backends import gpu as _gpu
from fastq4.testing import Reference
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary, format_number
from harness.request import Request, Suite
from harness.timing import Workload, time_interleaved
from harness.weights import COLS, ROWS, random_matrix

SUBMISSION_BYTES = 2_000_000_000  # so that a submission's fixed cost is small even at 3 TB/s


def _many_products(w: fastq4.QTensor, x: Any, backend: str, size: int) -> Workload:
    """One program that multiplies `x` by `size` bytes of copies of `w`.

    It returns only the last result, so that transfers to the host take no measurable time.
    """
    copies = [copy.deepcopy(w) for _ in range(max(1, size // w.nbytes))]
    program = fastq4.compile(lambda x: [each @ x for each in copies][-1], backend=backend)
    with fastq4.profile() as measured:
        y = program(x)
    np.testing.assert_allclose(y, Reference(rounds=False).q4_matvec(w, x), atol=1e-3)
    read = sum(k.bytes * k.calls for k in measured.kernels if k.name.startswith("matvec/"))
    assert read >= len(copies) * w.nbytes, "the program left out a product"
    return Workload(functools.partial(program, x), len(copies))


def _device_copy(backend: str, size: int) -> tuple[Workload, int]:
    """Returns the driver's copy within GPU memory, and the bytes that it reads and writes."""
    device = _gpu.open_device(backend)
    size = min(size // 2, device.properties.max_buffer_bytes) // 64 * 64
    source, target = (device.memory.allocate(0, size) for _ in range(2))
    # Some GPUs compress zeros, and would copy them faster than real data.
    noise = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    device.memory.upload(source, noise, 0, size)
    transfer = source[:2], target[:2], size
    copying = device.native.Recording(device.native.Commands(), [], transfer, None, False)
    return Workload(functools.partial(copying.run, device.handle)), 2 * size


def _torch_device() -> tuple[Any, Any, Callable[[], None]]:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ImportError("pip install torch") from None
    if not torch.accelerator.is_available():
        raise ImportError("this build of PyTorch finds no GPU")
    return torch, torch.accelerator.current_accelerator(), torch.accelerator.synchronize


def _torch_products(weights: Any, x: Any, size: int) -> Workload:
    torch, device, wait = _torch_device()
    w, vector = (torch.from_numpy(array).to(device, torch.float16) for array in (weights, x))
    np.testing.assert_allclose((w @ vector).float().cpu().numpy(), weights @ x, atol=0.05)
    copies = [w.clone() for _ in range(max(1, size // w.nbytes))]

    def multiply_all() -> None:
        for each in copies:
            each @ vector
        wait()

    return Workload(multiply_all, len(copies))


def run(request: Request) -> None:
    backends = [backend for backend in request.backends if backend in _gpu.BACKENDS]
    if not backends:
        raise SystemExit("the gpu suite needs a hardware GPU; see `fastq4 gpu-check`")
    request.report.reserve("case", ["PyTorch float16 matvec"])
    rng = np.random.default_rng(1)
    w = fastq4.quantize(random_matrix(ROWS, COLS))
    x, floats = rng.standard_normal(COLS, dtype=np.float32), fastq4.dequantize(w, backend="cpu")
    for backend in backends:
        properties = _gpu.open_device(backend).properties
        request.report.note(f"{backend} runs on {properties.name}.")
        size = min(SUBMISSION_BYTES, properties.working_set_bytes // 8)
        entries = {
            f"{each.format} matvec": (_many_products(each, x, backend, size), each.nbytes)
            for each in (w, fastq4.quantize(floats, "f32"))
        }
        if backend == "vulkan":  # The Metal back end has no copy command.
            entries["device copy"] = _device_copy(backend, size)
        try:
            entries["PyTorch float16 matvec"] = _torch_products(floats, x, size), floats.nbytes // 2
        except ImportError as remedy:
            request.report.note(f"PyTorch is left out: {remedy}.")

        times = time_interleaved({name: workload for name, (workload, _) in entries.items()})
        rates = {name: moved / times[name].seconds for name, (_, moved) in entries.items()}
        limit, peer = max(rates.values()), times.get("PyTorch float16 matvec")
        for name, (seconds, spread) in times.items():
            row: Row = {"case": name, "backend": backend, "us": seconds * 1e6, "spread": spread}
            row |= {"GB/s": rates[name] / 1e9, "of limit": rates[name] / limit}
            gain = peer.seconds / seconds if peer and name == "q4_0 matvec" else None
            request.report.add(row | {"vs PyTorch": gain})


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"The wall time of a {ROWS} x {COLS} matrix by one vector, averaged over many matrices "
            "in one submission."
        ),
        "Against": (
            "The highest GB/s that any row reached, so the fastest row shows 100%. The GPU's true "
            "bandwidth is at least that, and may be higher."
        ),
    }
    for row in (row for row in rows if row["case"] == "q4_0 matvec"):
        gain = row["vs PyTorch"]
        summary[row["backend"]] = (
            f"The Q4_0 product takes {format_number(row['us'])} microseconds and reads "
            f"{format_number(row['GB/s'])} GB/s, which is {row['of limit']:.0%} of that rate."
            + (f" It runs at {wording.ratio(gain)} PyTorch's speed in float16." if gain else "")
        )
    return summary | {"Columns": wording.TIMES}


SUITE = Suite(
    "the Q4_0 matvec on a GPU, beside its bandwidth and PyTorch's float16",
    run,
    summarize,
    Chart("GB/s", "GB/s on the GPU", ("case", "backend")),
)
