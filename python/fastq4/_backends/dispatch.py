"""Chooses the back end for a step or a program, runs it there, and translates its errors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._core import _fastq4
from .._core.arrays import Array
from .._core.imports import lazy_import
from .._core.primitives import CODES, Attention, ExpertMatvec, Matvec, Step, Vecmat
from .._core.settings import Settings
from . import Locate, profiler

if TYPE_CHECKING:  # at run time it is imported on first use, so that CPU users never load it
    from .gpu import Device, GpuProgram, Unusable
    from .gpu.shaders import KernelVariant

# Functions that say whether a GPU gives the CPU's results: the device in general if they get None,
# or else a list of its kernel variants. They call the public operations, which are above this
# layer, so `_info` supplies them.
self_checks: list[Callable[[Device, list[KernelVariant] | None], bool]] = []


Definition = tuple[Sequence[Step], Locate, int]  # steps, where their operands are, and arena bytes


class BackendUnavailable(RuntimeError):
    """The requested back end cannot run here. fastq4 never falls back from one that was named."""


class Program:
    """A list of steps that any back end can run. GPUs fuse more of them, so they have their own."""

    def __init__(self, for_cpu: Definition, for_gpu: Callable[[], Definition]) -> None:
        (steps, locate, arena_bytes), self._for_gpu = for_cpu, for_gpu
        coded_steps = [(CODES[type(step)], step) for step in steps]
        self.native = _fastq4.NativeProgram(coded_steps, locate, arena_bytes)
        self._multiply_adds = sum(map(multiply_adds, steps))

    @functools.cached_property
    def _gpu_program(self) -> GpuProgram:
        from . import gpu

        return gpu.GpuProgram(*self._for_gpu())

    def run(self, function: str, settings: Settings, arrays: Sequence[Array]) -> None:
        device = device_for(function, settings.backend, self._multiply_adds)
        if not (device and _run_on_gpu(function, settings, device, self._gpu_program, arrays)):
            _run_on_cpu(function, settings, self.native.run, tuple(arrays))


def run_step(function: str, settings: Settings, step: Step) -> None:
    """The CPU runs a step directly. A GPU runs it as a program of one step."""
    if settings.backend != "cpu":
        device = device_for(function, settings.backend, multiply_adds(step))
        if device:
            from . import gpu

            if _run_on_gpu(function, settings, device, *gpu.single_step(device, step)):
                return
    _run_on_cpu(function, settings, _fastq4.run, CODES[type(step)], step)


def multiply_adds(step: Step) -> int:
    """An estimate of the step's work. Element-wise steps count as none."""
    if isinstance(step, Matvec):
        return step.vectors * sum(w.rows * w.cols for w in step.w)
    if isinstance(step, ExpertMatvec):
        return step.slots * step.w.rows * step.w.cols
    if isinstance(step, Vecmat):
        return step.vectors * step.w.rows * step.w.cols
    if isinstance(step, Attention):
        return step.queries * step.heads * step.dim * min(max(step.keys, step.queries), step.window)
    return 0


def device_for(function: str, backend: str, work: int) -> Device | None:
    """The GPU that should run `work` multiply-adds, or None for the CPU."""
    if backend == "cpu":
        return None
    with lazy_import():
        from . import gpu

    if backend == "auto" and work < gpu.least_auto_work():
        return None
    try:
        return _auto_device(work) if backend == "auto" else gpu.open_device(backend)
    except gpu.Unusable as fault:
        raise _unavailable(function, backend, fault) from fault


def _auto_device(work: int) -> Device | None:
    """The first hardware GPU that is faster for this much work, and passes the self-check."""
    from . import gpu

    for backend in gpu.BACKENDS:
        try:
            properties = gpu.find_device(backend).properties
            # Such a GPU would read the weights in host memory over the bus, on every call.
            reads_over_a_bus = properties.page_bytes and not properties.shares_memory
            if reads_over_a_bus or not properties.is_hardware:
                continue
            if work < gpu.tuning_for(backend).auto_multiply_adds:
                continue
            device = gpu.open_device(backend)
        except gpu.Unusable:
            continue
        if device.passed_self_check is None:
            device.passed_self_check = _passes(device, None)
        if device.passed_self_check:
            return device
    return None


def _passes(device: Device, variants: list[KernelVariant] | None) -> bool:
    with profiler.paused():
        return all(check(device, variants) for check in self_checks)


def _unavailable(function: str, backend: str, fault: Unusable) -> BackendUnavailable:
    return BackendUnavailable(
        f"{function}: cannot run on {backend!r}: {fault.reason} ({fault.remedy})"
    )


def _bad_index(function: str, fault: IndexError) -> ValueError:
    name, index, limit = fault.args
    return ValueError(f"{function}: {name} holds {index}, but must be in range({limit})")


def _run_on_cpu(function: str, settings: Settings, native: Any, *arguments: object) -> None:
    try:
        timings = native(*arguments, settings, bool(profiler.active.profiles))
    except IndexError as fault:
        raise _bad_index(function, fault) from None
    if timings:
        profiler.record("cpu", timings)


def _run_on_gpu(
    function: str, settings: Settings, device: Device, program: GpuProgram, arrays: Sequence[Array]
) -> bool:
    """If the GPU fails, "auto" gets False and falls back to the CPU. A named back end raises."""
    from . import gpu

    is_timed = bool(profiler.active.profiles)
    try:
        try:
            timings = program.run(device, arrays, is_timed, settings.backend == "auto")
        except gpu.Unchecked as unchecked:
            if not _passes(device, unchecked.variants):
                return False
            timings = program.run(device, arrays, is_timed)
    except IndexError as fault:
        raise _bad_index(function, fault) from None
    except (gpu.Unusable, MemoryError, RuntimeError) as fault:
        if settings.backend == "auto":
            if isinstance(fault, gpu.Unusable):  # so that no call repeats the failed compile
                device.passed_self_check = False
            return False
        if isinstance(fault, gpu.Unusable):
            raise _unavailable(function, device.backend, fault) from fault
        raise type(fault)(f"{function}: on {device.backend!r}, {fault}") from None
    profiler.record(device.backend, timings)
    return True
