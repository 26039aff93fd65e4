"""Fuses recorded steps into fewer, without changing a bit of any result."""

from collections import Counter
from collections.abc import Collection

from .._core import _fastq4
from .._core.primitives import Dequantize, Geglu, Matvec, Operand, Scale, Step
from .traced import Buffer, Traced, buffers_in


def fuse(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    """Each buffer is written only once, so a step can move without changing what it reads."""
    return _merge_products(_fuse_chains(steps, results))


def identity(operand: Operand) -> object:
    """Equal for two operands that start at the same place."""
    if isinstance(operand, Traced):
        return (operand.buffer, operand.offset)
    return None if operand is None else operand.ctypes.data


def _input_of(step: Matvec) -> object:
    return (*map(identity, step.x), step.vectors, step.w[0].cols, step.rounding)


def _fuse_chains(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    """Fuses two products with the geglu that reads them, and a dequantize with its scale."""
    uses = Counter(buffer for step in steps for buffer in buffers_in(step))
    writers: dict[Buffer, int] = {}
    fused: list[Step | None] = []

    def producer_of(value: Operand) -> Step | None:
        """The step that wrote `value`, if `value` is all of its output and is read only here."""
        if not isinstance(value, Traced) or value.buffer not in writers:
            return None
        is_private = uses[value.buffer] == 2 and value.buffer not in results
        is_whole = value.nbytes == value.buffer.nbytes
        return fused[writers[value.buffer]] if is_private and is_whole else None

    for step in steps:
        if isinstance(step, Geglu):
            gate, up = producer_of(step.gate), producer_of(step.up)
            if (
                isinstance(gate, Matvec)
                and isinstance(up, Matvec)
                and _input_of(gate) == _input_of(up)
            ):
                fused[writers[step.gate.buffer]] = fused[writers[step.up.buffer]] = None
                fused.append(gate._replace(w=gate.w + up.w, y=(step.y,), gate=step.activation))
                continue
        if isinstance(step, Scale):
            source = producer_of(step.x)
            if isinstance(source, Dequantize) and source.scale == 1:
                fused[writers[step.x.buffer]] = None
                fused.append(source._replace(scale=step.factor, y=step.y))
                continue
        if isinstance(step, Matvec | Dequantize):
            written = step.y[0] if isinstance(step, Matvec) else step.y
            writers[written.buffer] = len(fused)
        fused.append(step)
    return [step for step in fused if step is not None]


def _merge_products(steps: list[Step]) -> list[Step]:
    """Merges products of the same input, so that it is quantized once and threads join once."""
    merged: list[Step] = []
    open_products: dict[object, int] = {}
    for step in steps:
        if isinstance(step, Matvec) and not step.gate:
            place = open_products.get(_input_of(step))
            has_weights = all(buffer.fetch for buffer in buffers_in(step.w))  # no step writes them
            first = None if place is None else merged[place]
            if has_weights and isinstance(first, Matvec) and len(first.w) < _fastq4.MAX_PRODUCTS:
                assert place is not None
                merged[place] = first._replace(w=first.w + step.w, y=first.y + step.y)
                continue
            open_products[_input_of(step)] = len(merged)
        merged.append(step)
    return merged
