"""Runs a list of steps on a GPU: plans them once, and records once for each set of weights."""

import ctypes
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core import primitives as steps
from ..._core.arrays import Array
from ..._core.primitives import Matrix, Step
from ..._tensor.matrix import relayout
from .. import Locate
from ..profiler import Timing
from ..single_step import locate, separate_arrays
from . import elementwise, products
from .attention import attention
from .device import Device
from .memory import Memory, address_of
from .plan import IndexCheck, Layout, Plan
from .recording import Recording

_MOST_PLANS, _MOST_SINGLE_STEPS = 16, 512

_PLANNERS: dict[type, Any] = {
    steps.Matvec: products.matvec,
    steps.ExpertMatvec: products.expert_matvec,
    steps.Vecmat: products.vecmat,
    steps.Dequantize: products.dequantize,
    steps.QuantizeQ8: elementwise.quantize_q8,
    steps.Geglu: elementwise.geglu_step,
    steps.Combine: elementwise.combine,
    steps.Scale: elementwise.scale,
    steps.RmsNorm: elementwise.rms_norm,
    steps.Rope: elementwise.rope,
    steps.Attention: attention,
    steps.Copy: elementwise.copy,
}


class GpuProgram:
    """Takes what the CPU's program does. Slot `i` of a run is `arrays[i - 1]`."""

    def __init__(self, steps: Sequence[Step], locate: Locate, arena_bytes: int) -> None:
        self._steps, self._locate, self._arena_bytes = steps, locate, arena_bytes
        self._plans: dict[tuple[Device, Layout], Plan] = {}

    def run(self, device: Device, arrays: Sequence[Array], timed: bool) -> list[Timing]:
        """A bad index raises `IndexError(name, index, limit)` before anything is written."""
        with device.lock:
            plan, memory = self._plan(device, Layout()), device.memory
            slots: list[Any] = [None, *arrays]
            for check in plan.checks:
                _check_indices(check, slots[check.slot])
            before = memory.uploaded_bytes, memory.upload_ns
            for planes, layout in plan.packed.items():
                _unpack(memory, layout, planes, arrays, slots)

            lasting = [slots[slot] for slot in plan.lasting_slots]
            key, first_time = (id(self), timed, *map(id, lasting)), []
            recording = memory.recorded(key)
            if recording is None:
                recording = Recording(device, functools.partial(self._plan, device), slots, timed)
                memory.keep_recorded(key, recording, recording.scratch_bytes, [self, *lasting])
                size, ns = memory.uploaded_bytes - before[0], memory.upload_ns - before[1]
                first_time = [("transfer/weights", ns, size)] * (timed and ns > 0)
            return first_time + recording.run(device, slots)

    def _plan(self, device: Device, layout: Layout) -> Plan:
        """Weights that are aligned otherwise need other kernels, and so a plan of their own."""
        if (device, layout) not in self._plans:
            plan = Plan(device, self._locate, self._arena_bytes, layout)
            for step in self._steps:
                _PLANNERS[type(step)](plan, step)
                plan.end_step()
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[device, layout] = plan
        return self._plans[device, layout]


def single_step(device: Device, step: Step) -> tuple[GpuProgram, list[Array]]:
    """A direct call's program, which serves every call like it, and the arrays of this one."""
    pattern, arrays = separate_arrays(step)
    key = type(step), pattern, *(f.hex() for f in step if isinstance(f, float))  # -0.0 is not 0.0
    with device.lock:
        programs = device.single_steps
        if key not in programs:
            if len(programs) >= _MOST_SINGLE_STEPS:
                del programs[next(iter(programs))]
            programs[key] = GpuProgram([pattern], locate, 0)
        return programs[key], arrays


def _check_indices(check: IndexCheck, array: Array) -> None:
    memory = (ctypes.c_int64 * check.size).from_address(address_of(array) + check.offset)
    indices = np.ctypeslib.as_array(memory)
    outside = indices[(indices < 0) | (indices >= check.limit)]
    if outside.size:
        raise IndexError(check.name, int(outside[0]), check.limit)


def _unpack(
    memory: Memory,
    layout: Matrix,
    planes: tuple[int, ...],
    arrays: Sequence[Array],
    slots: list[Any],
) -> None:
    """Swaps in the standard layout of every stored panel, in which each row has the same offset."""
    packed = dict(
        zip(("data", "scales", "biases"), (arrays[slot - 1] for slot in planes), strict=False)
    )

    def unpack() -> Matrix:
        whole = layout._replace(first_row=0, rows=len(packed["data"]), **packed)  # type: ignore[arg-type]
        start = time.perf_counter_ns()
        standard = relayout(whole, packed=False)
        memory.upload_ns += time.perf_counter_ns() - start
        return standard

    data = packed["data"]  # often a view that lasts for one call, such as w[e]
    owner = data.base if isinstance(data.base, np.ndarray) else data
    standard = memory.kept_with(owner, ("unpacked", address_of(data), len(data)), unpack)
    for slot, name in zip(planes, packed, strict=True):
        slots[slot] = getattr(standard, name)
