"""Turns a list of recorded steps into a program: fuses them, and lays out their buffers."""

from collections import Counter
from collections.abc import Collection, Iterator

from .. import _fastq4
from .._core.primitives import Dequantize, Geglu, Matvec, Operand, Scale, Step
from .traced import Buffer, Traced

_ALIGNMENT = 64


def buffers_in(step: Step) -> Iterator[Buffer]:
    for field in step:
        if isinstance(field, Traced):
            yield field.buffer
        elif isinstance(field, tuple):
            yield from buffers_in(field)


def fuse(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    """No fusion changes a bit of any result. Each buffer is written once, so steps can move."""
    return _share_inputs(_absorb_consumers(steps, results))


def _identity(operand: Operand) -> object:
    if isinstance(operand, Traced):
        return (operand.buffer, operand.offset)
    return None if operand is None else operand.ctypes.data


def _input_of(step: Matvec) -> object:
    return (*map(_identity, step.x), step.vectors, step.w[0].cols, step.round)


def _absorb_consumers(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    """Gate, up and activation become one step, and so do dequantize and scale."""
    uses = Counter(buffer for step in steps for buffer in buffers_in(step))
    writers: dict[Buffer, int] = {}
    fused: list[Step | None] = []

    def only_source(value: Operand) -> Step | None:
        """The step that wrote `value`, if this is the one use of the whole of it."""
        if not isinstance(value, Traced) or value.buffer not in writers:
            return None
        is_private = uses[value.buffer] == 2 and value.buffer not in results
        is_whole = value.nbytes == value.buffer.nbytes
        return fused[writers[value.buffer]] if is_private and is_whole else None

    for step in steps:
        if isinstance(step, Geglu):
            gate, up = only_source(step.gate), only_source(step.up)
            if (
                isinstance(gate, Matvec)
                and isinstance(up, Matvec)
                and _input_of(gate) == _input_of(up)
            ):
                fused[writers[step.gate.buffer]] = fused[writers[step.up.buffer]] = None
                fused.append(gate._replace(w=gate.w + up.w, y=(step.y,), gate=step.activation))
                continue
        if isinstance(step, Scale):
            source = only_source(step.x)
            if isinstance(source, Dequantize) and source.scale == 1:
                fused[writers[step.x.buffer]] = None
                fused.append(source._replace(scale=step.factor, y=step.y))
                continue
        if isinstance(step, Matvec | Dequantize):
            written = step.y[0] if isinstance(step, Matvec) else step.y
            writers[written.buffer] = len(fused)
        fused.append(step)
    return [step for step in fused if step is not None]


def _share_inputs(steps: list[Step]) -> list[Step]:
    """Products of one input quantize it once and run as one parallel phase."""
    merged: list[Step] = []
    open_products: dict[object, int] = {}
    for step in steps:
        if isinstance(step, Matvec) and not step.gate:
            place = open_products.get(_input_of(step))
            is_ready = all(buffer.fetch for buffer in buffers_in(step.w))  # no step computes it
            first = None if place is None else merged[place]
            if is_ready and isinstance(first, Matvec) and len(first.w) < _fastq4.MAX_PRODUCTS:
                assert place is not None
                merged[place] = first._replace(w=first.w + step.w, y=first.y + step.y)
                continue
            open_products[_input_of(step)] = len(merged)
        merged.append(step)
    return merged


def plan_arena(steps: list[Step], results: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each intermediate value, and the total size. A value gives up its place
    after its last use, so no step's output overlaps its inputs."""
    temporaries = [
        [b for b in buffers_in(step) if b.fetch is None and b not in results] for step in steps
    ]
    last_use = {buffer: index for index, used in enumerate(temporaries) for buffer in used}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []  # in order of offset
    total = 0
    for index, used in enumerate(temporaries):
        live = [buffer for buffer in live if last_use[buffer] >= index]
        for buffer in used:
            if buffer in offsets:
                continue
            start = place = 0
            for neighbour in live:
                if start + buffer.nbytes <= offsets[neighbour]:
                    break
                start = -(-(offsets[neighbour] + neighbour.nbytes) // _ALIGNMENT) * _ALIGNMENT
                place += 1
            offsets[buffer] = start
            live.insert(place, buffer)
            total = max(total, start + buffer.nbytes)
    return offsets, total
