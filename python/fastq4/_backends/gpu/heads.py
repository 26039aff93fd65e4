"""Plans RMS norm and RoPE, alone and fused. The argument layouts must match the shaders."""

import math
from typing import Any

import numpy as np

from ..._core import _fastq4
from ..._core.primitives import F16, RmsNorm, Rope
from ..fused import HeadChain, Heads, NormsAndAdd
from .elementwise import launch_by_rows, launch_kernel
from .plan import UNUSED, Binding, Plan, in_sets
from .shaders import Variant

_ROTATES, _APPENDS, _TO_HALF, _READS_BACK = 1, 2, 4, 8  # the flags of a HeadSet


def _norm_code(norm: RmsNorm | None) -> int:
    """NO_NORM, PLAIN_NORM or WEIGHTED_NORM."""
    return 0 if norm is None else 1 if norm.weight is None else 2


def _sqrt_eps(norm: RmsNorm | None) -> float:
    return math.sqrt(norm.eps) if norm else 0


def _bind_weight(plan: Plan, norm: RmsNorm | None) -> Binding:
    return plan.bind(norm.weight) if norm else UNUSED


def _norm_arguments(
    cols: int, norm: RmsNorm | None, next_norm: RmsNorm | None = None, addend_rows: int = 0
) -> tuple[Any, ...]:
    norms = norm, next_norm
    return "4Iff", cols, *map(_norm_code, norms), addend_rows, *map(_sqrt_eps, norms)


def _norm_variant(cols: int) -> Variant:
    """A row that could be a head gets as many threads as in `prepare_heads`, and so its bits."""
    return Variant(has_short_rows=cols <= _fastq4.MAX_HEAD_DIM)


def rms_norm(plan: Plan, step: RmsNorm) -> None:
    x, y = plan.bind(step.x), plan.bind_result(step.y)
    operands = x, plan.bind(step.weight), UNUSED, UNUSED, y, UNUSED
    shape = step.rows, min(step.cols, 1)  # one work item for each row, unless the rows are empty
    arguments, variant = _norm_arguments(step.cols, step), _norm_variant(step.cols)
    launch_by_rows(plan, "rms_norm", shape, arguments, *operands, shared=1, variant=variant)


def norms_and_add(plan: Plan, step: NormsAndAdd) -> bool:
    if not plan.fits(step.y.size):
        return False
    norms = step.norm, step.next_norm
    cols = next(norm.cols for norm in norms if norm)
    weight, next_weight = (_bind_weight(plan, norm) for norm in norms)
    inputs = plan.bind(step.x), weight, plan.bind(step.addend), next_weight
    results = plan.bind_result(step.y), plan.bind_result(step.next_norm and step.next_norm.y)
    name = "_".join(["rms_norm"] * bool(step.norm) + ["add"] + ["rms_norm"] * bool(step.next_norm))
    pipeline = plan.shaders.pipeline("rms_norm", _norm_variant(cols))
    arguments = _norm_arguments(cols, *norms, step.addend.size // cols)
    plan.launch(name, pipeline, step.y.size // cols, arguments, (*inputs, *results))
    return True


def _rotation(step: Rope) -> tuple[int, int, int, int]:
    return step.dim // 2, step.one_for_each_row, step.freq_factors is not None, step.interleaved


def _bind_angles(plan: Plan, step: Rope) -> list[Binding]:
    """The positions, the frequencies and their factors."""

    def frequencies() -> Any:
        """In turns per position, each as two floats whose sum has almost double precision."""
        turns = step.base ** (-np.arange(0, step.dim, 2) / step.dim) / (2 * np.pi)
        high = turns.astype(np.float32)
        return np.stack([high, (turns - high).astype(np.float32)], axis=1)

    table = plan.bind_table((step.base, step.dim), frequencies)
    return [plan.bind(step.positions), table, plan.bind(step.freq_factors)]


def rope(plan: Plan, step: Rope) -> None:
    x, angles, y = plan.bind(step.x), _bind_angles(plan, step), plan.bind_result(step.y)
    row_bytes = 4 * step.heads * step.dim
    for first, count in plan.split_to_fit(step.rows, row_bytes):
        x_rows, y_rows = (each.slice(first * row_bytes, count * row_bytes) for each in (x, y))
        pairs, arguments = count * row_bytes // 8, ("6I", step.heads, first, *_rotation(step))
        launch_kernel(plan, "rope", pairs, arguments, x_rows, *angles, y_rows)


def _bind_chain(plan: Plan, chain: HeadChain) -> list[Binding]:
    inputs = [plan.bind(chain.x), plan.bind(chain.bias), _bind_weight(plan, chain.norm)]
    if not (append := chain.append):
        return [*inputs, UNUSED, plan.bind_result(chain.y), UNUSED, UNUSED]
    size, readback = chain.x.size * chain.y.dtype.itemsize, UNUSED
    cache = plan.bind(chain.y, writes=True, in_place=True)._replace(moved_bytes=size)
    if plan.placement.reads_back_appends:
        readback = plan.bind_readback(chain.y, append.position, size)
    return [*inputs, plan.bind(append.position), cache, plan.bind_flag(append.overflowed), readback]


def _head_set(plan: Plan, chain: HeadChain, dim: int, first_item: int) -> tuple[float, ...]:
    heads, flags = (chain.rope.heads, _ROTATES) if chain.rope else (1, 0)
    if chain.append:
        heads = chain.y.shape[1]
        flags |= _APPENDS | _TO_HALF * (chain.append.to_type == F16)
        flags |= _READS_BACK * plan.placement.reads_back_appends
    bias_heads = 0 if chain.bias is None else chain.bias.size // dim
    amplitude = 1 if chain.amplitude is None else chain.amplitude
    return first_item, heads, bias_heads, _norm_code(chain.norm), flags, amplitude


def prepare_heads(plan: Plan, step: Heads) -> bool:
    chains, dim = step
    # With aliases, one chain's input may be a view of the cache that another appends to.
    if plan.placement.has_aliases or not all(plan.fits(chain.x.size) for chain in chains):
        return False
    items, fields = 0, list[float]()
    for chain in chains:
        fields += _head_set(plan, chain, dim, items)
        items += chain.x.size // dim
    fields += [items, 0, 0, 0, 0, 0] * (3 - len(chains))
    operands, rotation = (
        in_sets(*(_bind_chain(plan, chain) for chain in chains)),
        (dim // 2, 0, 0, 0),
    )
    if ropes := [chain.rope for chain in chains if chain.rope]:
        longest = max(ropes, key=lambda rope: rope.rows)
        operands[7::8], rotation = _bind_angles(plan, longest), _rotation(longest)
    sqrt_eps = max(_sqrt_eps(chain.norm) for chain in chains)
    arguments = "4If" + "5If" * 3, *rotation, sqrt_eps, *fields
    launch_kernel(plan, "prepare_heads", items, arguments, *operands)
    return True
