"""Compares a GPU's results with the CPU's, for `fastq4 gpu-check` and before "auto" uses it."""

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backends.dispatch import BackendUnavailable
from .._backends.gpu import tuning_file
from .._backends.gpu.device import BACKENDS, Device, find_device, open_device
from .._backends.gpu.properties import Unusable
from .._backends.gpu.shaders import KernelVariant, Variant
from .._backends.gpu.tuning import DEFAULTS
from .._core.arrays import Floats
from .._core.formats import BY_CODE
from .._core.settings import options
from .._core.system import total_memory_bytes
from .._ops.attention import causal_attention
from .._ops.dense import matmul
from .._ops.elementwise import rms_norm, rope
from .._ops.products import q4_matvec
from .._ops.quantize import round_to_nearest
from .gpu_probes import all_variants, probe_for

TOLERANCE = 1e-3  # relative to the largest result; a different order of summation changes far less
HARDWARE_SIZE, _SOFTWARE_SIZE = 1024, 64  # the default sizes of the probes
_SELF_CHECK_SIZE = 96

_Probe = Callable[..., Floats]  # takes `backend`
Progress = Callable[[int, int, str], None]  # gets the number done, the total, and what is next


def _probes(size: int, is_quick: bool) -> dict[str, _Probe]:
    """With `is_quick`, each probe launches one kernel: compiling them is most of the time."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Floats:
        return rng.standard_normal(shape, dtype=np.float32)

    width = -(-size // 32) * 32
    w, x = round_to_nearest(normal(size, width)), normal(6, width)

    def quantized(backend: str) -> Floats:
        batches = [x[:1]] if is_quick else [x[:1], x, np.tile(x, (6, 1))]  # one for each kernel
        return np.vstack([q4_matvec(w, b, precision="float32", backend=backend) for b in batches])

    q, k, v = normal(3, 40, 2, 64)

    def attention(backend: str) -> Floats:
        batches = [q[-1:]]
        if not is_quick:
            batches.insert(0, rope(rms_norm(q, backend=backend), backend=backend))
        return np.vstack([causal_attention(b, k, v, backend=backend) for b in batches])

    dense = functools.partial(matmul, normal(size, size), normal(size, size))
    # Its float16 scales are subnormal, which a driver may flush to zero.
    faint = round_to_nearest(normal(size, width) * np.float32(1e-5))
    subnormal = functools.partial(q4_matvec, faint, x[:1], precision="float32")
    return {"matmul": dense, "quantized": quantized, "subnormal": subnormal, "attention": attention}


def _relative_error(result: Any, expected: Any) -> float:
    with np.errstate(all="ignore"):
        difference = np.subtract(result, expected, dtype=np.float64)
        return float(np.abs(difference).max() / np.abs(expected).max())


def _kernel_error(device: Device, variant: KernelVariant) -> float:
    """The largest error among the results of the variant's probe, which may be NaN."""
    probe = probe_for(device.shaders, *variant)
    results, expected = (options(backend=backend)(probe)() for backend in (device.backend, "cpu"))
    return float(np.max(list(map(_relative_error, results, expected))))


def _describe(kernel: str, variant: Variant) -> str:
    """Such as "matvec(q4_0, alignment=2)"."""
    fields = [BY_CODE[variant.format].name] if variant.alignment else []
    for name, value in variant._asdict().items():
        if value and name != "format":
            fields.append(name if value is True else f"{name}={value}")
    return f"{kernel}({', '.join(fields)})" if fields else kernel


def check_kernels(
    device: Device, variants: list[KernelVariant], progress: Progress
) -> dict[str, str | None]:
    """Runs the variants that the device supports. Returns each one's fault by name, or None."""
    faults: dict[str, str | None] = {}
    for done, (kernel, variant) in enumerate(variants):
        progress(done, len(variants), name := _describe(kernel, variant))
        try:
            with device.lock:
                if not device.shaders.tiled_pipeline(kernel, variant):
                    continue
            error = _kernel_error(device, (kernel, variant))
            faults[name] = None if error <= TOLERANCE else f"differs from the CPU by {error:.2g}"
        except Unusable as fault:
            faults[name] = fault.reason
        except (MemoryError, RuntimeError) as fault:
            faults[name] = str(fault)
    return faults


def _run_probe(device: Device, probe: _Probe) -> dict[str, Any]:
    before, times, results = device.allocated_bytes(), [], []
    for _ in range(2):
        start = time.perf_counter()
        results.append(probe(backend=device.backend))
        times.append((time.perf_counter() - start) * 1e3)
    expected = probe(backend="cpu")
    error = _relative_error(results, expected)
    with np.errstate(all="ignore"):
        checksum = float(results[-1].sum(dtype=np.float64))
    return {
        "cold_ms": times[0],
        "warm_ms": times[1],
        "memory_growth_bytes": device.allocated_bytes() - before,
        "checksum": checksum if np.isfinite(checksum) else None,
        "cpu_checksum": float(expected.sum(dtype=np.float64)),
        "error": error if np.isfinite(error) else None,
        "matches_cpu": error <= TOLERANCE,
    }


def _check_device(
    backend: str, size: int | None, progress: Progress | None, report: dict[str, Any]
) -> None:
    """Fills in the report as it goes, and raises `Unusable` at the first reason to fail."""
    if backend not in BACKENDS:
        raise Unusable(f"{backend} is not a GPU back end", "leave out --backend")
    report["devices"] = [properties.name for properties in find_device(backend).devices]
    device = open_device(backend)
    properties = device.properties
    report["device"] = dataclasses.asdict(properties)
    report["tuning"] = dataclasses.asdict(device.shaders.tuning)
    if device.shaders.tuning != DEFAULTS[backend]:
        report["tuning_file"] = str(tuning_file.path())
    is_quick = size is None and not properties.is_hardware  # it fails whatever the probes show
    if is_quick:
        report["probe_size"] = _SOFTWARE_SIZE
    try:
        for name, probe in _probes(report["probe_size"], is_quick).items():
            report["probes"][name] = _run_probe(device, probe)
        if progress:
            report["kernels"] = check_kernels(device, all_variants(device), progress)
    except BackendUnavailable as error:
        report["shaders"]["state"] = "failed"
        raise error.__cause__ or error from None
    except MemoryError as error:
        raise Unusable(str(error), "free some memory, or use a smaller --probe") from None
    except RuntimeError as error:
        raise Unusable(str(error), "close other GPU work, or restart, and try again") from None
    finally:
        so_far = report["shaders"]["state"]
        report["shaders"] = {
            "state": "compiled" if device.shaders.libraries and so_far != "failed" else so_far,
            "libraries": len(device.shaders.libraries),
            "compile_ms": device.shaders.compile_seconds * 1e3,
        }

    wrong = [name for name, result in report["probes"].items() if not result["matches_cpu"]]
    if wrong:
        reason = f"the GPU's numbers differ from the CPU's in: {', '.join(wrong)}"
        raise Unusable(reason, 'use backend="cpu", and report this output')
    if wrong := [name for name, fault in report["kernels"].items() if fault]:
        reason = f"{len(wrong)} of {len(report['kernels'])} kernel variants fail, first {wrong[0]}"
        raise Unusable(reason, 'use backend="auto", which avoids them, and report this output')
    if not properties.is_hardware:
        raise Unusable(
            f"{properties.name} is emulated or software, not a GPU", "run it on a real GPU"
        )


def check(
    backend: str | None, size: int | None, progress: Progress | None = None
) -> dict[str, Any]:
    """The report of `fastq4 gpu-check`.

    The default back end is the first that has a device, and the default size suits that device.
    With `progress`, it also runs every kernel variant, which may take minutes.
    """
    for candidate in () if backend else BACKENDS:
        with contextlib.suppress(Unusable):
            find_device(candidate)
            backend = backend or candidate
    report: dict[str, Any] = {
        "verdict": "PASS",
        "reason": None,
        "remedy": None,
        "backend": backend or ("metal" if sys.platform == "darwin" else "vulkan"),
        "devices": [],
        "device": None,
        "total_memory_bytes": total_memory_bytes(),
        "shaders": {"state": "not compiled", "libraries": 0, "compile_ms": 0.0},
        "probe_size": size or HARDWARE_SIZE,
        "probes": {},
        "kernels": {},
        "tuning": None,
        "tuning_file": None,
    }
    try:
        _check_device(report["backend"], size, progress, report)
    except Unusable as fault:
        report |= {"verdict": "FAIL", "reason": fault.reason, "remedy": fault.remedy}
    return report


def passes_self_check(device: Device, variants: list[KernelVariant] | None) -> bool:
    """What "auto" asks before it first uses a GPU, and before it first uses each kernel variant."""
    if variants is None:
        return check(device.backend, _SELF_CHECK_SIZE)["verdict"] == "PASS"
    is_right = device.shaders.is_right
    for variant in variants:
        if variant not in is_right:
            is_right[variant] = _kernel_error(device, variant) <= TOLERANCE
        if not is_right[variant]:
            return False
    return True
