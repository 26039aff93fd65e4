"""The gpu suite: checks a GPU, races it against MLX, llama.cpp and PyTorch, and saves a report."""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import importlib.util
import platform
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastq4
from fastq4._backends import gpu as _gpu
from fastq4._info import gpu_check
from fastq4.testing import Reference
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary, format_number
from harness.request import Request, Suite
from harness.timing import Workload, time_interleaved
from harness.weights import COLS, ROWS, random_matrix
from peers import libraries
from peers.llama_cpp_model import random_gguf
from suites import model, peers

SUBMISSION_BYTES = 2_000_000_000  # so that a submission's fixed cost is small even at 3 TB/s
LAYERS = 8  # of the random model: 430 MB, which no cache holds
_PEERS = {"MLX": "MLX 4-bit matvec", "PyTorch": "PyTorch float16 matvec"}  # each with its row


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


def _mlx_products(w: fastq4.QTensor, x: Any, size: int) -> tuple[Workload, int]:
    """Also returns the bytes of one matrix. MLX stores a bias beside each scale."""
    workload, y = libraries.mlx_products_at_once(w, x[None], max(1, size // w.nbytes))
    np.testing.assert_allclose(y[0], Reference(rounds=False).q4_matvec(w, x), atol=0.1)
    return workload, w.nbytes // 18 * 20


def _bandwidth(request: Request) -> None:
    request.report.reserve("case", [_PEERS["PyTorch"]])
    [backend], rng = request.backends, np.random.default_rng(1)
    w = fastq4.quantize(random_matrix(ROWS, COLS))
    x, floats = rng.standard_normal(COLS, dtype=np.float32), fastq4.dequantize(w, backend="cpu")
    size = min(SUBMISSION_BYTES, _gpu.open_device(backend).properties.working_set_bytes // 8)
    entries = {
        f"{each.format} matvec": (_many_products(each, x, backend, size), each.nbytes)
        for each in (w, fastq4.quantize(floats, "f32"))
    }
    makers: dict[str, Callable[[], tuple[Workload, int]]] = {
        "PyTorch": lambda: (_torch_products(floats, x, size), floats.nbytes // 2)
    }
    if backend == "metal":  # which has no copy command
        makers["MLX"] = lambda: _mlx_products(w, x, size)
    else:
        entries["device copy"] = _device_copy(backend, size)
    for peer, make in makers.items():
        try:
            entries[_PEERS[peer]] = make()
        except (ImportError, RuntimeError) as reason:
            request.report.note(f"{peer} is left out: {reason}.")

    times = time_interleaved({name: workload for name, (workload, _) in entries.items()})
    rates = {name: moved / times[name].seconds for name, (_, moved) in entries.items()}
    for name, (seconds, spread) in times.items():
        row: Row = {"case": name, "backend": backend, "us": seconds * 1e6, "spread": spread}
        row |= {"GB/s": rates[name] / 1e9, "of limit": rates[name] / max(rates.values())}
        for peer, case in _PEERS.items():
            is_compared = case in times and name == "q4_0 matvec"
            row[f"vs {peer}"] = times[case].seconds / seconds if is_compared else None
        request.report.add(row)


def _kernels(request: Request) -> None:
    if request.backends == ["metal"] and importlib.util.find_spec("mlx"):
        peers.add_kernel_rows(request)


def _model(request: Request) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source = request.model or random_gguf(Path(folder), LAYERS, COLS, ROWS)
        model.run(dataclasses.replace(request, model=str(source)))


def _software_versions() -> dict[str, str]:
    versions = {"system": platform.platform()}
    for package in ("mlx", "llama-cpp-python", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def run(request: Request) -> None:
    """A part that fails does not stop the others, since the report should show all there is."""
    report = request.report
    backend = next((name for name in request.backends if name in _gpu.BACKENDS), None)
    report.note(f"The report, which you can attach to a bug, is {report.json_path}.")
    report.attach("versions", _software_versions())
    report.attach("gpu-check", checked := gpu_check.check(backend, None))
    if checked["verdict"] != "PASS" and not (checked["probes"] and backend):
        report.fail(f"The gpu suite needs a working GPU, but {checked['reason']}.")
        return
    report.note(f"{backend} runs on {checked['device']['name']}.")
    if not all(probe["matches_cpu"] for probe in checked["probes"].values()):
        report.fail(f"gpu-check fails: {checked['reason']}.")
    for name, part in {"bandwidth": _bandwidth, "kernels": _kernels, "model": _model}.items():
        try:
            if request.wants(name):
                part(dataclasses.replace(request, backends=[checked["backend"]], filter=""))
        except Exception as fault:
            report.attach(f"{name} failure", traceback.format_exc())
            report.fail(f"The part '{name}' failed: {fault}")


def summarize(rows: list[Row]) -> Summary:
    summary = {}
    for row in (row for row in rows if "GB/s" in row and row["case"] == "q4_0 matvec"):
        summary["Bandwidth"] = (
            f"A {ROWS} x {COLS} Q4_0 matrix by one vector, averaged over many matrices in one "
            f"submission, takes {format_number(row['us'])} microseconds and reads "
            f"{format_number(row['GB/s'])} GB/s. That is {row['of limit']:.0%} of the highest rate "
            "of any row; the GPU's true bandwidth may be higher still."
        )
        for peer, case in _PEERS.items():
            if gain := row[f"vs {peer}"]:
                summary["Bandwidth"] += (
                    f" It runs at {wording.ratio(gain)} the speed of the {case}."
                )
    for suite, column in ((peers, "peer"), (model, "run by")):
        if own := [row for row in rows if column in row]:
            general = ("Measured", "Against", "Columns")
            summary |= {k: text for k, text in suite.summarize(own).items() if k not in general}
    return summary | {"Columns": wording.TIMES}


SUITE = Suite(
    "a GPU's bandwidth, kernels and a whole model, beside MLX and llama.cpp, saved as a report",
    run,
    summarize,
    Chart("GB/s", "GB/s on the GPU", ("case", "backend")),
    takes_model=True,
    always_saves=True,
)
