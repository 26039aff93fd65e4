"""A plan: a program's launches, and how they use each array."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._core.arrays import Array
from ..._core.primitives import Matrix, Operand
from .. import Locate
from .device import Device
from .memory import too_large
from .shaders import Pipeline

# What gets a place on the device: a slot's array, or if that is too large, a range of its bytes.
Part = tuple[int, tuple[int, int] | None]
SCRATCH: Part = (0, None)


class Layout(NamedTuple):
    """What a plan needs to know about where the arrays are."""

    shifts: tuple[tuple[Part, int], ...] = ()  # first elements that are not at a multiple of 16
    copies_caches: bool = False  # the device has its own, so the CPU's need what it appends
    has_aliases: bool = False  # an array is a view of a cache that is appended to


class Ref(NamedTuple):
    """`span` bytes that a launch binds, from an aligned offset. The data is `start` farther on."""

    part: Part
    offset: int
    start: int = 0
    span: int = 0
    nbytes: int = 0  # that the launch moves
    writes: bool = False

    def cut(self, first: int, size: int) -> "Ref":
        """Some bytes of a contiguous array, from a multiple of 4."""
        span = self.start + size if size else 0
        return self._replace(offset=self.offset + first, span=span, nbytes=size)

    def as_input(self) -> "Ref":
        return self._replace(writes=False)

    def conflicts_with(self, other: "Ref") -> bool:
        """Sharing a cache line counts."""
        if self.part != other.part or not (self.writes or other.writes):
            return False
        end = min(self.offset + self.span, other.offset + other.span)
        return max(self.offset, other.offset) < aligned(end)


UNUSED = Ref(SCRATCH, 0)


@dataclass
class Use:
    """What a plan does with the bytes from `low` to `high` of a slot's array."""

    low: int
    high: int
    needs_contents: bool
    is_written: bool = False
    stays_in_place: bool = False
    is_constant: bool = False
    is_appended: bool = False

    @property
    def is_lasting(self) -> bool:
        """Weights or a cache, unlike a result that a later step reads as such."""
        return self.is_appended or (self.stays_in_place and not self.is_written)


class IndexCheck(NamedTuple):
    name: str
    slot: int
    offset: int
    size: int
    limit: int


class Append(NamedTuple):
    """Rows that go into a cache that the device has its own copy of."""

    slot: int
    position: tuple[int, int]  # a slot and an offset
    row_bytes: int
    size: int
    echo: Part  # a result that gets their bytes too


def aligned(size: int) -> int:
    return -(-size // 64) * 64


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def runs(count: int, most: int) -> list[tuple[int, int]]:
    """The first and the number in each of the fewest runs of up to `most`; at least one run."""
    most = max(most, 1)
    return [(first, min(most, count - first)) for first in range(0, max(count, 1), most)]


def bounds(operand: Operand) -> tuple[int, int]:
    """The bytes that an array covers, from its first element."""
    if operand.size == 0:
        return 0, 0
    reaches = [(n - 1) * step for n, step in zip(operand.shape, operand.strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return low, high + operand.dtype.itemsize


class Plan:
    """The arrays that the plan owns have the slots -1, -2 and so on."""

    def __init__(self, device: Device, locate: Locate, arena_bytes: int, layout: Layout) -> None:
        self.shaders, self.layout = device.shaders, layout
        self.operand_bytes = device.memory.operand_bytes
        self.commands = device.native.Commands()
        self.launches: list[tuple[str, int]] = []  # each one's name, and the bytes that it moves
        self.parts: dict[Part, int] = {SCRATCH: 0}  # as `commands` numbers them
        self.uses: dict[Part, Use] = {}
        self.packed: dict[tuple[int, ...], Matrix] = {}  # by the slots of the matrix's arrays
        self.checks: list[IndexCheck] = []
        self.appends: list[Append] = []
        self.own: list[Array | None] = []
        self.scratch_bytes = aligned(max(arena_bytes, 1))
        self._locate_given, self._shifts = locate, dict(layout.shifts)
        self._own_slots: dict[int, int] = {}
        self._tables: dict[Any, Array] = {}
        self._temporaries: list[Ref] = []
        self._taken = 0
        self._in_flight: list[Ref] = []  # since the last launch that waited

    def refer(
        self,
        operand: Operand,
        extent: tuple[int, int] | None = None,
        *,
        writes: bool = False,
        in_place: bool = False,
        constant: bool = False,
    ) -> Ref:
        """`start` leads to the operand's first element. Without `in_place`, it may be copied."""
        if operand is None:
            return UNUSED
        least, most = bounds(operand)
        low, high = extent or (least, most)
        if low >= high:
            return UNUSED
        slot, offset = self._locate(operand)
        is_apart = slot and extent and most - least > self.operand_bytes
        part = slot, (offset + low, offset + high) if is_apart else None
        if slot:
            use = self.uses.setdefault(part, Use(offset + low, offset + high, not writes))
            use.low, use.high = min(use.low, offset + low), max(use.high, offset + high)
            use.is_written |= writes
            use.stays_in_place |= in_place
            use.is_constant |= constant
            use.is_appended |= writes and in_place
        self.parts.setdefault(part, len(self.parts))
        lead = (self._shifts.get(part, 0) + offset + low) % 4
        return Ref(part, offset + low - lead, lead - low, lead + high - low, high - low, writes)

    def result(self, operand: Operand) -> Ref:
        return self.refer(operand, writes=True)

    def alignment(self, ref: Ref) -> int:
        """Of the data, up to 16."""
        return math.gcd(16, self._shifts.get(ref.part, 0) + ref.offset + ref.start)

    def fitting(self, count: int, bytes_each: int) -> list[tuple[int, int]]:
        """Runs of `count` things, such that a launch can bind each run."""
        return runs(count, (self.operand_bytes - 4) // max(bytes_each, 1))

    def indices(self, name: str, operand: Operand, limit: int) -> Ref:
        """Checked before each run. No step computes integers, so they are known by then."""
        if operand is not None and operand.size:
            self.checks.append(IndexCheck(name, *self._locate(operand), operand.size, limit))
        return self.refer(operand)

    def note_packed(self, w: Matrix) -> None:
        planes = (w.data,) if w.biases is None else (w.data, w.scales, w.biases)
        slots = tuple(self._locate(plane)[0] for plane in planes)
        self.packed[slots] = w._replace(data=None, scales=None, biases=None)

    def note_append(self, storage: Operand, position: Operand, size: int) -> Ref:
        """Where to write the `size` bytes a second time, for the CPU's cache."""
        self.own.append(None)
        echo = -len(self.own), None
        self.uses[echo], self.parts[echo] = Use(0, size, False, is_written=True), len(self.parts)
        slot, row_bytes = self._locate(storage)[0], storage.strides[0]
        self.appends.append(Append(slot, self._locate(position), row_bytes, size, echo))
        return Ref(echo, 0, 0, size, size, writes=True)

    def table(self, key: Any, make: Callable[[], Array]) -> Ref:
        if key not in self._tables:
            self._tables[key] = values = make()
            self.own.append(values)
            self._own_slots[id(values)] = -len(self.own)
        return self.refer(self._tables[key])

    def temporary(self, floats: int) -> Ref:
        """Until `end_step`."""
        free = self._temporaries[self._taken :]
        found = next((ref for ref in free if ref.nbytes >= 4 * floats), None)
        if found:
            self._temporaries.remove(found)
        else:
            found = Ref(SCRATCH, self.scratch_bytes, nbytes=4 * floats, writes=True)
            self.scratch_bytes += aligned(4 * floats + 1)
        self._temporaries.insert(self._taken, found)
        self._taken += 1
        return found.cut(0, 4 * floats)

    def end_step(self) -> None:
        self._taken = 0

    def launch(
        self,
        name: str,
        pipeline: Pipeline,
        items: int,
        arguments: tuple[Any, ...],
        operands: Sequence[Ref],
    ) -> None:
        """`arguments` are a `struct` format and its values, which follow `items`.

        In the format, "q" stands for the back end's type of offset.
        """
        if items == 0:
            return
        if (largest := max(ref.span for ref in operands)) > self.operand_bytes + 3:
            raise too_large(largest, self.operand_bytes)
        groups = ceil_div(items * pipeline.item_threads, pipeline.group_threads)
        fields = "<I" + arguments[0].replace("q", self.shaders.offset_type)
        try:
            struct.pack("<i", groups * pipeline.group_threads)
            packed = struct.pack(fields, items, *arguments[1:])
        except struct.error:
            raise MemoryError(f"{name} is too large for the GPU's 32-bit grid; split it") from None

        used = [ref for ref in operands if ref.span]
        waits = self.layout.has_aliases or any(
            ref.conflicts_with(other) for ref in used for other in self._in_flight
        )
        self._in_flight = used if waits else self._in_flight + used
        bound = [(self.parts[ref.part], ref.offset, ref.span) for ref in operands]
        self.commands.add(pipeline.handle, groups, pipeline.group_threads, waits, packed, bound)
        self.launches.append((name, sum(ref.nbytes for ref in operands)))

    @functools.cached_property
    def lasting_slots(self) -> list[int]:
        """Those whose arrays a recording depends on. For when the plan is complete."""
        return sorted({slot for (slot, _), use in self.uses.items() if use.is_lasting})

    def _locate(self, operand: Operand) -> tuple[int, int]:
        slot = self._own_slots.get(id(operand))
        return (slot, 0) if slot else self._locate_given(operand)
