"""The launches of the steps that work on each element or row. The structs are the shaders' own."""

import math
from typing import Any

import numpy as np

from ..._core import primitives as steps
from ..._core.primitives import F16, GROUP, Activations
from .plan import UNUSED, Plan, Ref

_MAX_AXES = 8


def simple(plan: Plan, kernel: str, items: int, arguments: Any, *operands: Ref) -> None:
    if items:
        plan.launch(kernel, plan.shaders.pipeline(kernel), items, arguments, operands)


def _by_rows(
    plan: Plan,
    kernel: str,
    shape: tuple[int, int],
    arguments: Any,
    *operands: Ref,
    shared: int | None = None,
) -> None:
    """`shape` is (rows, items in each). Each operand but number `shared` has as many rows."""
    rows, items = shape
    sizes = [ref.nbytes // max(rows, 1) * (i != shared) for i, ref in enumerate(operands)]
    for first, count in plan.fitting(rows, max(sizes)):
        some = (
            ref.cut(first * size, count * size) if size else ref
            for ref, size in zip(operands, sizes, strict=True)
        )
        simple(plan, kernel, count * items, arguments, *some)


def as_floats(plan: Plan, x: Activations) -> Ref:
    """The kernels take floats, so a Q8 is widened first."""
    if x.floats is not None:
        return plan.refer(x.floats)
    values, floats = plan.refer(x.values), plan.temporary(x.values.size)
    shape, arguments = (x.values.size // GROUP, GROUP), ("I", values.start)
    _by_rows(plan, "dequantize_q8", shape, arguments, values, plan.refer(x.scales), floats)
    return floats.as_input()


def geglu(plan: Plan, size: int, activation: int, *operands: Ref) -> None:
    _by_rows(plan, "geglu", (size, 1), ("I", activation), *operands)


def geglu_step(plan: Plan, step: steps.Geglu) -> None:
    operands = plan.refer(step.gate), plan.refer(step.up), plan.result(step.y)
    geglu(plan, step.size, step.activation, *operands)


def quantize_q8(plan: Plan, step: steps.QuantizeQ8) -> None:
    x, values, scales = plan.refer(step.x), plan.result(step.values), plan.result(step.scales)
    shape = step.x.size // GROUP, 1
    _by_rows(plan, "quantize_q8", shape, ("I", values.start), x, values, scales)


def combine(plan: Plan, step: steps.Combine) -> None:
    operands = plan.refer(step.a), plan.refer(step.b), plan.result(step.y)
    arguments = "II", step.cols, step.multiply
    if step.rows == 1:  # two arrays of one shape, which can be cut anywhere
        _by_rows(plan, "combine", (step.cols, 1), arguments, *operands)
    else:
        _by_rows(plan, "combine", (step.rows, step.cols), arguments, *operands, shared=1)


def scale(plan: Plan, step: steps.Scale) -> None:
    operands = plan.refer(step.x), plan.result(step.y)
    _by_rows(plan, "scale", (step.size, 1), ("f", step.factor), *operands)


def rms_norm(plan: Plan, step: steps.RmsNorm) -> None:
    operands = plan.refer(step.x), plan.refer(step.weight), plan.result(step.y)
    arguments = "IIf", step.cols, step.weight is not None, math.sqrt(step.eps)
    _by_rows(plan, "rms_norm", (step.rows, min(step.cols, 1)), arguments, *operands, shared=1)


def rope(plan: Plan, step: steps.Rope) -> None:
    def frequencies() -> Any:
        turns = step.base ** (-np.arange(0, step.dim, 2) / step.dim) / (2 * np.pi)
        high = turns.astype(np.float32)
        return np.stack([high, (turns - high).astype(np.float32)], axis=1)

    pairs, has_factors = step.dim // 2, step.freq_factors is not None
    simple(
        plan,
        "rope",
        step.rows * step.heads * pairs,
        ("5I", step.heads, pairs, step.one_for_each_row, has_factors, step.interleaved),
        plan.refer(step.x),
        plan.refer(step.positions),
        plan.table((step.base, step.dim), frequencies),
        plan.refer(step.freq_factors),
        plan.result(step.y),
    )


def copy(plan: Plan, step: steps.Copy) -> None:
    x, is_append = plan.refer(step.x), step.position is not None
    spare, size = _MAX_AXES - len(step.shape), math.prod(step.shape)
    axes = *step.shape[::-1], *[1] * spare, *step.strides[::-1], *[0] * spare
    types, nbytes = (step.from_type == F16, step.to_type == F16), size * step.y.dtype.itemsize

    def copy_to(y: Ref, position: Ref) -> None:
        destination = y.start, position is not UNUSED, step.position_stride
        arguments = "5Iq8I8q", *types, *destination, x.start, *axes
        simple(plan, "copy", size, arguments, x, position, y._replace(nbytes=nbytes))

    copy_to(plan.refer(step.y, writes=True, in_place=is_append), plan.refer(step.position))
    if is_append and plan.layout.copies_caches:
        copy_to(plan.note_append(step.y, step.position, nbytes), UNUSED)
