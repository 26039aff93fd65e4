"""What only a GPU has: each shader's own time, transfers, and the share of its bandwidth."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastq4
from checking import Checker
from fastq4._backends import gpu as _gpu
from fastq4.testing import Reference
from fastq4.testing._case import BoundCall
from plan import Plan
from report import Row
from timing import Contestant, race, with_copied_weights

ROWS, COLS = 10240, 2560
STREAM_BYTES = 2_000_000_000  # so that a submission's fixed cost is small even at 3 TB/s
_ROUNDS = 5


def shader_rows(call: BoundCall, checker: Checker, backend: str) -> Iterator[Row]:
    """A row for each shader and transfer, with resident weights and with new ones."""
    with fastq4.options(backend=backend):
        checker.run(call)
        with fastq4.profile() as resident:
            for _ in range(_ROUNDS):
                call()
        with fastq4.profile() as first:
            for _ in range(_ROUNDS):
                with_copied_weights(call, 2)[1]()
    medians = {kernel.name: kernel.median_ns / 1e3 for kernel in resident.kernels}
    for kernel in sorted(first.kernels, key=lambda kernel: kernel.name.startswith("transfer/")):
        ns = 1e3 * medians.get(kernel.name, 0) or kernel.median_ns
        yield {
            "backend": backend,
            "kernel": kernel.name,
            "calls": kernel.calls // _ROUNDS,
            "resident us": medians.get(kernel.name),
            "first call us": kernel.median_ns / 1e3,
            "GB/s": kernel.bytes / max(ns, 1),
        }


def _many_products(w: fastq4.QTensor, x: Any, backend: str, size: int) -> Contestant:
    """One program. Only the last result comes back, so that the bus is not what is timed."""
    copies = [copy.deepcopy(w) for _ in range(max(1, size // w.nbytes))]
    program = fastq4.compile(lambda x: [each @ x for each in copies][-1], backend=backend)
    with fastq4.profile() as measured:
        y = program(x)
    np.testing.assert_allclose(y, Reference(rounds=False).q4_matvec(w, x), atol=1e-3)
    read = sum(k.bytes * k.calls for k in measured.kernels if k.name.startswith("matvec/"))
    assert read >= len(copies) * w.nbytes, "the program left out a product"
    return Contestant(functools.partial(program, x), len(copies))


def _device_copy(backend: str, size: int) -> tuple[Contestant, int]:
    """The driver's own copy within the device's memory, and the bytes that it reads and writes."""
    device = _gpu.open_device(backend)
    size = min(size // 2, device.properties.max_buffer_bytes) // 64 * 64
    source, to = (device.memory.allocate(0, size) for _ in range(2))
    noise = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)  # zeros may compress
    device.memory.upload(source, noise, 0, size)
    transfer = source[:2], to[:2], size
    copying = device.native.Recording(device.native.Commands(), [], transfer, None, False)
    return Contestant(functools.partial(copying.run, device.handle)), 2 * size


def _torch_device() -> tuple[Any, Any, Callable[[], None]]:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ImportError("pip install torch") from None
    if not torch.accelerator.is_available():
        raise ImportError("this build of PyTorch finds no GPU")
    return torch, torch.accelerator.current_accelerator(), torch.accelerator.synchronize


def _torch_products(weights: Any, x: Any, size: int) -> Contestant:
    torch, device, wait = _torch_device()
    w, vector = (torch.from_numpy(array).to(device, torch.float16) for array in (weights, x))
    np.testing.assert_allclose((w @ vector).float().cpu().numpy(), weights @ x, atol=0.05)
    copies = [w.clone() for _ in range(max(1, size // w.nbytes))]

    def run() -> None:
        for each in copies:
            each @ vector
        wait()

    return Contestant(run, len(copies))


def gpu_suite(plan: Plan) -> None:
    backends = [backend for backend in plan.backends if backend in _gpu.BACKENDS]
    if not backends:
        raise SystemExit("the gpu suite needs a hardware GPU; see `fastq4 gpu-check`")
    plan.report.note("Wall time for one matrix. The limit is the most GB/s that any row reached.")
    plan.report.reserve("case", ["PyTorch float16 matvec"])
    rng = np.random.default_rng(0)
    w = fastq4.quantize(rng.standard_normal((ROWS, COLS), dtype=np.float32) / COLS**0.5)
    x, floats = rng.standard_normal(COLS, dtype=np.float32), fastq4.dequantize(w, backend="cpu")
    for backend in backends:
        properties = _gpu.open_device(backend).properties
        plan.report.note(f"{backend} runs on {properties.name}.")
        size = min(STREAM_BYTES, properties.working_set_bytes // 8)
        entries = {
            f"{each.format} matvec": (_many_products(each, x, backend, size), each.nbytes)
            for each in (w, fastq4.quantize(floats, "f32"))
        }
        if backend == "vulkan":  # Metal's host makes no transfers
            entries["device copy"] = _device_copy(backend, size)
        try:
            entries["PyTorch float16 matvec"] = _torch_products(floats, x, size), floats.nbytes // 2
        except ImportError as remedy:
            plan.report.note(f"PyTorch is left out: {remedy}.")

        times = race({name: contestant for name, (contestant, _) in entries.items()})
        rates = {name: moved / times[name].seconds for name, (_, moved) in entries.items()}
        limit, peer = max(rates.values()), times.get("PyTorch float16 matvec")
        for name, (seconds, spread) in times.items():
            row: Row = {"case": name, "backend": backend, "us": seconds * 1e6, "spread": spread}
            row |= {"GB/s": rates[name] / 1e9, "of limit": rates[name] / limit}
            gain = peer.seconds / seconds if peer and name == "q4_0 matvec" else None
            plan.report.add(row | {"vs PyTorch": gain})
