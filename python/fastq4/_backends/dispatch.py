"""Sends steps to the CPU or a GPU, and turns what goes wrong there into the call's errors."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _fastq4
from .._core.arrays import Array
from .._core.imports import late_import
from .._core.primitives import CODES, Attention, ExpertMatvec, Matvec, Step, Vecmat
from .._core.settings import Settings, state, unavailable

if TYPE_CHECKING:
    from .gpu import Device
    from .gpu.plan import Locate

# "auto" leaves less than this on the CPU, which does it in about the time of a few submissions.
GPU_MULTIPLY_ADDS = 2**29


def multiply_adds(step: Step) -> int:
    if isinstance(step, Matvec):
        return step.vectors * sum(w.rows * w.cols for w in step.w)
    if isinstance(step, ExpertMatvec):
        return step.slots * step.w.rows * step.w.cols
    if isinstance(step, Vecmat):
        return step.vectors * step.w.rows * step.w.cols
    if isinstance(step, Attention):
        return step.queries * step.heads * step.dim * min(max(step.keys, step.queries), step.window)
    return 0


def device_for(function: str, backend: str, work: int) -> "Device | None":
    """The GPU that is to do so many multiply-adds, or None for the CPU."""
    if backend == "cpu" or (backend == "auto" and work < GPU_MULTIPLY_ADDS):
        return None
    with late_import():
        from .._info import gpu_check
        from . import gpu as _gpu

    try:
        return gpu_check.choose_device() if backend == "auto" else _gpu.open_device(backend)
    except _gpu.Unusable as fault:
        raise unavailable(function, backend, fault) from fault


class Program:
    """Steps that any back end can run. `locate` gives each operand's slot and offset."""

    def __init__(self, steps: Sequence[Step], locate: "Locate", arena_bytes: int) -> None:
        self._parts = steps, locate, arena_bytes
        self._native = _fastq4.Program([(CODES[type(s)], s) for s in steps], locate, arena_bytes)
        self._work = sum(map(multiply_adds, steps))

    @functools.cached_property
    def _on_gpu(self) -> Any:
        from . import gpu as _gpu

        return _gpu.Program(*self._parts)

    def run(self, function: str, settings: Settings, arrays: Sequence[Array]) -> None:
        device = device_for(function, settings.backend, self._work)
        if not (device and _run_on_gpu(function, settings, device, self._on_gpu, arrays)):
            _run_on_cpu(function, settings, self._native.run, tuple(arrays))


def run_step(function: str, settings: Settings, step: Step) -> None:
    """On the CPU it is a direct call, and on a GPU a program of one step."""
    if settings.backend != "cpu":
        device = device_for(function, settings.backend, multiply_adds(step))
        if device:
            from .gpu import single_step

            if _run_on_gpu(function, settings, device, *single_step(device, step)):
                return
    _run_on_cpu(function, settings, _fastq4.run, CODES[type(step)], step)


def _bad_index(function: str, fault: IndexError) -> ValueError:
    name, index, limit = fault.args
    return ValueError(f"{function}: {name} holds {index}, but must be in range({limit})")


def _run_on_cpu(function: str, settings: Settings, native: Any, *arguments: object) -> None:
    profiles = state.profiles
    try:
        timings = native(*arguments, settings, bool(profiles))
    except IndexError as fault:
        raise _bad_index(function, fault) from None
    for profile in profiles:
        profile._record("cpu", timings)


def _run_on_gpu(
    function: str, settings: Settings, device: "Device", program: Any, arrays: Sequence[Array]
) -> bool:
    """False if it could not, and "auto" may go on to the CPU. A named back end raises."""
    from .gpu import Unusable

    profiles = state.profiles
    try:
        timings = program.run(device, arrays, bool(profiles))
    except IndexError as fault:
        raise _bad_index(function, fault) from None
    except (Unusable, MemoryError, RuntimeError) as fault:
        if settings.backend == "auto":
            if isinstance(fault, Unusable):  # or every call would wait for the same failed compile
                device.passed_self_check = False
            return False
        if isinstance(fault, Unusable):
            raise unavailable(function, device.backend, fault) from fault
        raise type(fault)(f"{function}: on {device.backend!r}, {fault}") from None
    for profile in profiles:
        profile._record(device.backend, timings)
    return True
