"""Plans the element-wise steps and copies. The argument layouts must match the shaders."""

import math
from collections.abc import Sequence
from typing import Any

from ..._core import _fastq4
from ..._core import primitives as steps
from ..._core.primitives import F16, GROUP, Q8_HEAD, Activations
from ..._tensor.q8_heads import head_bytes
from .plan import UNUSED, Binding, Plan, split_range
from .shaders import NO_VARIANT, Variant

_MAX_COMBINE_AXES = 20  # as many as Vulkan's 128 bytes of push constants have room for


def launch_kernel(
    plan: Plan,
    kernel: str,
    items: int,
    arguments: Any,
    *operands: Binding,
    variant: Variant = NO_VARIANT,
) -> None:
    """Adds a launch that the profiler shows under the kernel's name."""
    if items:
        plan.launch(kernel, plan.shaders.pipeline(kernel, variant), items, arguments, operands)


def launch_by_rows(
    plan: Plan,
    kernel: str,
    shape: tuple[int, int],
    arguments: Any,
    *operands: Binding,
    shared: int | None = None,
    variant: Variant = NO_VARIANT,
) -> None:
    """Launches a kernel over `shape`, which is (rows, work items in each row).

    The rows are split over several launches if an operand is too large to bind. Every operand has
    that many rows, except number `shared`, which each launch gets whole.
    """
    rows, items = shape
    sizes = [0 if i == shared else b.moved_bytes // max(rows, 1) for i, b in enumerate(operands)]
    for first, count in plan.split_to_fit(rows, max(sizes)):
        slices = (
            binding.slice(first * size, count * size) if size else binding
            for binding, size in zip(operands, sizes, strict=True)
        )
        launch_kernel(plan, kernel, count * items, arguments, *slices, variant=variant)


def as_floats(plan: Plan, x: Activations) -> Binding:
    """The kernels take only floats, so int8 activations are first converted into a temporary."""
    if x.floats is not None:
        return plan.bind(x.floats)
    values, floats = plan.bind(x.values), plan.temporary(x.values.size)
    shape, arguments = (x.values.size // GROUP, GROUP), ("I", values.start)
    launch_by_rows(plan, "dequantize_q8", shape, arguments, values, plan.bind(x.scales), floats)
    return floats.as_input()


def launch_geglu(plan: Plan, size: int, activation: int, *operands: Binding) -> None:
    launch_by_rows(plan, "geglu", (size, 1), ("I", activation), *operands)


def geglu(plan: Plan, step: steps.Geglu) -> None:
    operands = plan.bind(step.gate), plan.bind(step.up), plan.bind_result(step.y)
    launch_geglu(plan, step.size, step.activation, *operands)


def gather_columns(plan: Plan, step: steps.GatherColumns) -> None:
    operands = plan.bind(step.x), plan.bind(step.columns), plan.bind_result(step.y)
    shape, arguments = (step.rows, step.y_cols), ("II", step.x_cols, step.y_cols)
    launch_by_rows(plan, "gather_columns", shape, arguments, *operands, shared=1)


def quantize_q8(plan: Plan, step: steps.QuantizeQ8) -> None:
    operands = plan.bind(step.x), plan.bind_result(step.values), plan.bind_result(step.scales)
    shape = step.x.size // GROUP, 1
    launch_by_rows(plan, "quantize_q8", shape, ("I", operands[1].start), *operands)


def combine(plan: Plan, step: steps.Combine) -> None:
    if 0 not in step.shape:
        operands = plan.bind(step.a), plan.bind(step.b), plan.bind_result(step.y)
        axes = zip(step.shape, step.a_is_broadcast, step.b_is_broadcast, strict=True)
        _launch_combine(plan, step.multiply, list(axes), operands)


def _launch_combine(
    plan: Plan, multiplies: bool, axes: list[tuple[int, bool, bool]], operands: Sequence[Binding]
) -> None:
    """Each of `axes` is (length, whether a is broadcast along it, the same for b).

    The first axis is split if y is too large to bind, or if there are too many axes.
    """
    (length, *is_broadcast), inner = axes[0], axes[1:]
    row_items = math.prod(axis[0] for axis in inner)
    rows_fit = 4 * row_items + 4 <= plan.max_binding_bytes and len(axes) <= _MAX_COMBINE_AXES
    parts = plan.split_to_fit(length, 4 * row_items) if rows_fit else split_range(length, 1)
    for first, count in parts:
        slices = []
        for binding, is_shared in zip(operands, (*is_broadcast, False), strict=True):
            size = binding.moved_bytes // length
            slices.append(binding if is_shared else binding.slice(first * size, count * size))
        if not rows_fit:
            _launch_combine(plan, multiplies, inner, slices)
            continue
        lengths, *flags = zip(*axes[::-1], strict=True)
        masks = (sum(flag << axis for axis, flag in enumerate(each)) for each in flags)
        shape = *lengths, *[1] * (_MAX_COMBINE_AXES - len(axes))
        arguments = f"4I{_MAX_COMBINE_AXES}I", multiplies, len(axes), *masks, *shape
        launch_kernel(plan, "combine", count * row_items, arguments, *slices)


def scale(plan: Plan, step: steps.Scale) -> None:
    operands = plan.bind(step.x), plan.bind_result(step.y)
    launch_by_rows(plan, "scale", (step.size, 1), ("f", step.factor), *operands)


def copy(plan: Plan, step: steps.Copy) -> None:
    x, is_append = plan.bind(step.x), step.position is not None
    spare, size = _fastq4.MAX_AXES - len(step.shape), math.prod(step.shape)
    axes = *step.shape[::-1], *[1] * spare, *step.strides[::-1], *[0] * spare
    types, is_q8 = (step.from_type == F16, step.to_type == F16), step.to_type == Q8_HEAD
    nbytes = head_bytes(size) if is_q8 else size * step.y.dtype.itemsize

    overflowed = plan.bind_flag(step.overflowed)

    def copy_to(y: Binding, position: Binding) -> None:
        destination = y.start, position is not UNUSED, step.position_stride
        y = y._replace(moved_bytes=nbytes)
        if is_q8:
            fields = "4I", *destination, step.shape[1]
            launch_kernel(plan, "append_q8", size // GROUP, fields, x, position, y)
            return
        arguments = "5Iq8I8q", *types, *destination, x.start, *axes
        launch_kernel(plan, "copy", size, arguments, x, position, y, overflowed)

    copy_to(plan.bind(step.y, writes=True, in_place=is_append), plan.bind(step.position))
    if is_append and plan.placement.reads_back_appends:
        copy_to(plan.bind_readback(step.y, step.position, nbytes), UNUSED)
