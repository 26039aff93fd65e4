"""Runs a list of steps on a GPU. It plans them once, and records once for each set of weights."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core import primitives as steps
from ..._core.arrays import Array
from ..._core.primitives import Matrix, Step
from ..._tensor.matrix import relayout
from .. import Locate
from ..fused import Fused, GatedExperts, Heads, NormsAndAdd, ProductAndAdd
from ..profiler import Timing
from ..single_step import locate, separate_arrays
from . import attention, elementwise, heads, products, rows
from .device import Device
from .memory import Memory, address_of
from .oversize import split_step, with_views
from .plan import IndexCheck, Placement, Plan, ceil_div
from .recording import Recording, read_int64
from .shaders import KernelVariant

_MAX_PLANS, _MAX_SINGLE_STEP_PROGRAMS = 16, 512

_PLANNERS: dict[type, Callable[[Plan, Any], None]] = {
    steps.Matvec: products.matvec,
    steps.ExpertMatvec: products.expert_matvec,
    steps.Vecmat: products.vecmat,
    steps.Dequantize: products.dequantize,
    steps.GatherColumns: elementwise.gather_columns,
    steps.QuantizeQ8: elementwise.quantize_q8,
    steps.Geglu: elementwise.geglu,
    steps.Combine: elementwise.combine,
    steps.Scale: elementwise.scale,
    steps.RmsNorm: heads.rms_norm,
    steps.Softmax: rows.softmax,
    steps.TopK: rows.top_k,
    steps.WeightedSum: rows.weighted_sum,
    steps.Concatenate: rows.concatenate,
    steps.Rope: heads.rope,
    steps.Attention: attention.attention,
    steps.Copy: elementwise.copy,
}
if _unplanned := [step.__name__ for step in steps.CODES if step not in _PLANNERS]:
    raise ImportError(
        f"the primitive {', '.join(_unplanned)} has no GPU planner: add a function that launches "
        f"its kernels to _PLANNERS in {__name__}"
    )

# Each adds one launch and returns True, or returns False if the steps must run one by one.
_FUSED_PLANNERS: dict[type, Callable[[Plan, Any], bool]] = {
    ProductAndAdd: products.product_and_add,
    GatedExperts: products.gated_experts,
    NormsAndAdd: heads.norms_and_add,
    Heads: heads.prepare_heads,
}


class Unchecked(Exception):
    """A program did not run, because its kernels have not all passed the self-check."""

    def __init__(self, variants: list[KernelVariant]) -> None:
        self.variants = variants


class GpuProgram:
    """A list of steps, made from the same arguments as the CPU's `NativeProgram`."""

    def __init__(self, steps: Sequence[Step], locate: Locate, arena_bytes: int) -> None:
        self._steps, self._locate, self._arena_bytes = steps, locate, arena_bytes
        self._plans: dict[tuple[Device, Placement], Plan] = {}

    def run(
        self, device: Device, arrays: Sequence[Array], timed: bool, only_checked: bool = False
    ) -> list[Timing]:
        """Runs the steps with `arrays[i - 1]` in slot `i`.

        An index out of range raises `IndexError(name, index, limit)` before anything is written.
        """
        with device.lock:
            plan, memory = self._plan(device, Placement()), device.memory
            slots: list[Any] = [None, *arrays]
            for check in plan.index_checks:
                _check_indices(check, slots[check.slot])
            bytes_before, ns_before = memory.uploaded_bytes, memory.upload_ns
            for matrix_slots, w in plan.packed.items():
                _unpack(memory, w, matrix_slots, arrays, slots)

            resident = [slots[slot] for slot in plan.resident_slots]
            parts = _attention_parts(plan, slots)
            key = id(self), timed, parts, *map(id, resident)
            timings: list[Timing] = []
            recording = memory.find_recording(key)
            if recording is None:
                plan_for = functools.partial(self._plan, device)
                recording = Recording(device, plan_for, slots, timed, parts)
                memory.cache_recording(key, recording, recording.scratch_bytes, [self, *resident])
                if timed and (ns := memory.upload_ns - ns_before):
                    timings.append(("transfer/weights", ns, memory.uploaded_bytes - bytes_before))
            if only_checked and not all(map(device.shaders.is_right.get, recording.variants)):
                raise Unchecked(recording.variants)
            return timings + recording.run(device, slots)

    def _plan(self, device: Device, placement: Placement) -> Plan:
        if (device, placement) not in self._plans:
            plan = Plan(device, with_views(self._locate), self._arena_bytes, placement)
            for step in self._steps:
                _add_launches(plan, step)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[device, placement] = plan
        return self._plans[device, placement]


def _add_launches(plan: Plan, whole: Step) -> None:
    if not isinstance(whole, Fused):
        for step in split_step(whole, plan.max_binding_bytes):
            _PLANNERS[type(step)](plan, step)
            plan.end_step()
    elif _FUSED_PLANNERS[type(whole.launch)](plan, whole.launch):
        plan.end_step()
    else:
        for step in whole.steps:
            _add_launches(plan, step)


def _attention_parts(plan: Plan, slots: list[Any]) -> int:
    """Enough for the keys held. It is a power of two, so that a growing cache needs few plans."""
    spans = (
        min(ceil_div(read_int64(slots, *count.position) + count.keys, count.span), count.max_parts)
        for count in plan.key_counts
    )
    return 1 << (max(spans, default=1) - 1).bit_length()


def single_step(device: Device, step: Step) -> tuple[GpuProgram, list[Array]]:
    """The program for a direct call, and its arrays. Calls with the same shapes share a program."""
    pattern, arrays = separate_arrays(step)
    key = type(step), pattern, *(f.hex() for f in step if isinstance(f, float))  # -0.0 is not 0.0
    with device.lock:
        programs = device.single_step_programs
        if key not in programs:
            if len(programs) >= _MAX_SINGLE_STEP_PROGRAMS:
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
    w: Matrix,
    matrix_slots: tuple[int, ...],
    arrays: Sequence[Array],
    slots: list[Any],
) -> None:
    """Replaces a packed matrix's arrays in `slots` by cached copies in the in-place layout.

    All the panels are unpacked, not only `w`'s rows, so that the plan's row offsets stay right.
    """
    names = ("data", "scales", "biases")[: len(matrix_slots)]
    packed = {name: arrays[slot - 1] for name, slot in zip(names, matrix_slots, strict=True)}

    def unpack() -> Matrix:
        whole = w._replace(first_row=0, rows=len(packed["data"]), **packed)  # type: ignore[arg-type]
        start = time.perf_counter_ns()
        in_place = relayout(whole, packed=False)
        memory.upload_ns += time.perf_counter_ns() - start
        return in_place

    # `data` is often a view that lives for one call, such as w[e], so the cache follows its base.
    data = packed["data"]
    owner = data.base if isinstance(data.base, np.ndarray) else data
    unpacked = memory.cached_for(owner, ("unpacked", address_of(data), len(data)), unpack)
    for name, slot in zip(names, matrix_slots, strict=True):
        slots[slot] = getattr(unpacked, name)
