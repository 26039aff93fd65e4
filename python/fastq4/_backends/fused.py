"""The groups of steps that a GPU can run as one launch. `_compiler/gpu_fusion.py` finds them."""

from typing import NamedTuple

from .._core.primitives import Copy, ExpertMatvec, Geglu, Matvec, Operand, RmsNorm, Rope, Step


class ProductAndAdd(NamedTuple):
    """`y = product + addend`. Here and below, an addend is one row, or has the size of `y`."""

    product: Matvec
    addend: Operand
    y: Operand


class GatedExperts(NamedTuple):
    gate: ExpertMatvec
    up: ExpertMatvec
    geglu: Geglu


class NormsAndAdd(NamedTuple):
    """`y = norm(x) + addend`, and then `next_norm(y)`. One of the norms may be missing."""

    x: Operand
    norm: RmsNorm | None
    addend: Operand
    y: Operand
    next_norm: RmsNorm | None


class HeadChain(NamedTuple):
    """`y = amplitude * rope(norm(x + bias))`. If there is an `append`, `y` is its cache."""

    x: Operand
    y: Operand
    bias: Operand = None
    norm: RmsNorm | None = None
    rope: Rope | None = None
    amplitude: float | None = None
    append: Copy | None = None


class Heads(NamedTuple):
    """Up to three independent chains, with the same head size, RoPE settings and `eps`."""

    chains: tuple[HeadChain, ...]
    dim: int


class Fused(NamedTuple):
    """Consecutive `steps`, and the same work as one `launch`. A planner may take either."""

    launch: ProductAndAdd | GatedExperts | NormsAndAdd | Heads
    steps: tuple[Step, ...]
