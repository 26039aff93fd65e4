"""Finds consecutive steps that a GPU can run as one launch, since each launch costs it time."""

from collections import Counter
from collections.abc import Collection, Sequence

from .._backends.fused import Fused, GatedExperts, HeadChain, Heads, NormsAndAdd, ProductAndAdd
from .._core import _fastq4
from .._core.primitives import (
    F16,
    F32,
    Combine,
    Copy,
    ExpertMatvec,
    Geglu,
    Matvec,
    Operand,
    RmsNorm,
    Rope,
    Scale,
    Step,
)
from .fusion import identity
from .traced import Buffer, Traced, buffers_in

_CHAIN_ORDER = (Combine, RmsNorm, Rope, Scale, Copy)  # of the steps in a HeadChain
_MAX_CHAINS = 3
_MAX_STEPS = _MAX_CHAINS * len(_CHAIN_ORDER)

_Private = Collection[Buffer]  # those that one step writes, one step reads, and nothing else needs


def fuse_for_gpu(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    """Replaces each such group by a `Fused`. No step moves, so every order stays as it was."""
    uses = Counter(buffers_in(steps))
    private = {buffer for buffer, count in uses.items() if count == 2 and buffer not in results}
    fused: list[Step] = []
    first = 0
    while first < len(steps):
        ahead = steps[first : first + _MAX_STEPS]
        matchers = _norms_and_add, _product_and_add, _gated_experts, _heads
        found = next(filter(None, (match(ahead, private) for match in matchers)), None)
        fused.append(found or steps[first])
        first += len(found.steps) if found else 1
    return fused


def _is_all_of(operand: Operand, written: Operand) -> bool:
    """Whether `operand`, which is contiguous, is the whole of a value that is not empty."""
    return (
        isinstance(operand, Traced)
        and operand.buffer is written.buffer
        and 0 < operand.nbytes == written.nbytes == written.buffer.nbytes
    )


def _consumes(operand: Operand, written: Operand, private: _Private) -> bool:
    return _is_all_of(operand, written) and written.buffer in private


def _terms(step: Step, cols: int) -> list[tuple[Operand, Operand]]:
    """Each way to read the step as (x, addend), where the addend is one row or is as large as x."""
    if not isinstance(step, Combine) or step.multiply:
        return []
    sides = (step.a, step.a_is_broadcast), (step.b, step.b_is_broadcast)
    return [
        (x, addend)
        for (x, x_repeats), (addend, repeats) in (sides, sides[::-1])
        if not any(x_repeats) and (not any(repeats) or (repeats, addend.size) == ((1, 0), cols))
    ]


def _addend(step: Step, written: Operand, cols: int, private: _Private) -> Operand:
    """What `step` adds to the value `written`, or None if it does something else."""
    return next(
        (addend for x, addend in _terms(step, cols) if _consumes(x, written, private)), None
    )


def _norm_of(steps: Sequence[Step], written: Operand) -> RmsNorm | None:
    """The first step, if it normalizes the value `written`."""
    if steps and isinstance(norm := steps[0], RmsNorm) and _is_all_of(norm.x, written):
        return None if written.buffer in buffers_in([norm.weight]) else norm
    return None


def _norms_and_add(steps: Sequence[Step], private: _Private) -> Fused | None:
    match steps:
        case [RmsNorm() as norm, Combine() as add, *rest]:
            if (addend := _addend(add, norm.y, norm.cols, private)) is not None:
                then = _norm_of(rest, add.y)
                then = then if then and then.cols == norm.cols else None
                launch = NormsAndAdd(norm.x, norm, addend, add.y, then)
                return Fused(launch, tuple(steps[: 3 if then else 2]))
        case [Combine() as add, *rest] if then := _norm_of(rest, add.y):
            # If the sum is not needed again, it may be a bias that starts a chain of heads.
            is_in_chain = add.y.buffer in private and _heads(steps, private)
            if not is_in_chain and (terms := _terms(add, then.cols)):
                x, addend = terms[0]
                return Fused(NormsAndAdd(x, None, addend, add.y, then), (add, then))
    return None


def _product_and_add(steps: Sequence[Step], private: _Private) -> Fused | None:
    """An add that can join a norm does that instead, which also works for a large batch."""
    match steps:
        case [Matvec(w=[w], y=[y]) as product, Combine() as add, *_]:
            addend = _addend(add, y, w.rows, private)
            if addend is not None and not _norms_and_add(steps[1:], private):
                return Fused(ProductAndAdd(product, addend, add.y), (product, add))
    return None


def _gated_experts(steps: Sequence[Step], private: _Private) -> Fused | None:
    def choices(step: ExpertMatvec) -> object:
        sizes = step.experts, step.expert_step, step.slots, step.slots_per_vector, step.w.rows
        return *sizes, *map(identity, (step.ids, *step.x))

    match steps:
        case [ExpertMatvec() as gate, ExpertMatvec() as up, Geglu() as geglu, *_] if (
            choices(gate) == choices(up)
            and _consumes(geglu.gate, gate.y, private)
            and _consumes(geglu.up, up.y, private)
        ):
            return Fused(GatedExperts(gate, up, geglu), (gate, up, geglu))
    return None


def _heads(steps: Sequence[Step], private: _Private) -> Fused | None:
    """Sorts the steps into chains while it can, and takes the most that make a valid launch."""
    chains: list[tuple[HeadChain, int]] = []  # each with its last step's place in _CHAIN_ORDER
    written: set[Buffer] = set()
    found = None
    for count, step in enumerate(steps, start=1):
        if (x := _chain_input(step)) is None:
            break
        stage, y = _CHAIN_ORDER.index(type(step)), step.y  # type: ignore[attr-defined]
        extended = [i for i, (chain, _) in enumerate(chains) if _consumes(x, chain.y, private)]
        if sum(buffer in written for buffer in buffers_in(step)) > len(extended):
            break  # it needs another chain's result
        index = extended[0] if extended else len(chains)
        chain, last_stage = chains[index] if extended else (HeadChain(x, y), -1)
        is_lone_scale = isinstance(step, Scale) and not chain.rope
        if index == _MAX_CHAINS or stage <= last_stage or is_lone_scale:
            break
        chains[index : index + 1] = [(_with_step(chain, step)._replace(y=y), stage)]
        written.add(y.buffer)
        if count > 1 and (launch := _as_heads([chain for chain, _ in chains])):
            found = Fused(launch, tuple(steps[:count]))
    return found


def _chain_input(step: Step) -> Operand:
    """The step's main input, or None if it cannot be in a chain."""
    if isinstance(step, Combine):
        terms = _terms(step, step.shape[-1])
        return step.a if terms and not any(step.a_is_broadcast) else None
    if isinstance(step, Copy):
        is_append = step.position is not None and step.from_type == F32
        return step.x if is_append and step.to_type in (F32, F16) else None
    return step.x if isinstance(step, RmsNorm | Rope | Scale) else None


def _with_step(chain: HeadChain, step: Step) -> HeadChain:
    match step:
        case Combine():
            return chain._replace(bias=step.b)
        case RmsNorm():
            return chain._replace(norm=step)
        case Rope():
            return chain._replace(rope=step)
        case Scale():
            return chain._replace(amplitude=step.factor)
    assert isinstance(step, Copy)
    return chain._replace(append=step)


def _as_heads(chains: list[HeadChain]) -> Heads | None:
    """None unless the chains agree on all that the kernel has only once."""
    ropes = [chain.rope for chain in chains if chain.rope]
    norms = [chain.norm for chain in chains if chain.norm]
    dims = {rope.dim for rope in ropes} | {chain.y.shape[-1] for chain in chains if chain.append}
    settings = {
        (r.base, r.interleaved, r.one_for_each_row, identity(r.positions), identity(r.freq_factors))
        for r in ropes
    }
    if len(dims) != 1 or len(settings) > 1 or len({norm.eps for norm in norms}) > 1:
        return None
    [dim] = dims
    if dim % 4 or not 0 < dim <= _fastq4.MAX_HEAD_DIM or any(norm.cols != dim for norm in norms):
        return None
    for chain in chains:
        sizes = [array.size for array in (chain.x, chain.bias) if array is not None]
        if any(size == 0 or size % dim for size in sizes):
            return None
        if chain.rope and chain.append and chain.rope.heads != chain.y.shape[1]:
            return None
    return Heads(tuple(chains), dim)
