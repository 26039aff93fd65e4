"""Builds a plan: the kernel launches of a GPU program, and a record of how they use each array."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._core.arrays import Array
from ..._core.primitives import Matrix, Operand
from ..._tensor.matrix import row_planes
from .. import Locate
from .device import Device
from .memory import too_large
from .schedule import Access, Order, Schedule
from .shaders import Pipeline
from .split_rows import SplitRows

# What a recording must supply a buffer for: (slot, None) for the array in a slot,
# (slot, (low, high)) for one range of the bytes of an array that is too large to bind whole, or
# (slot, SplitRows) for rows that are uploaded in another layout.
Resource = tuple[int, tuple[int, int] | SplitRows | None]
SCRATCH: Resource = (0, None)


class Placement(NamedTuple):
    """The facts about a run's actual arrays that change its launches. Each has its own plan."""

    misalignments: tuple[tuple[Resource, int], ...] = ()  # offsets modulo 16 that are not zero
    reads_back_appends: bool = False  # the device appends to its own copy of a cache
    has_aliases: bool = False  # an array is a view of a cache that the program appends to
    parts: int = 1  # the most that decoding attention can use, for the keys that the caches hold


class Binding(NamedTuple):
    """The range of a resource that a launch binds as one operand."""

    resource: Resource
    offset: int  # of the range; aligned to 4 bytes in the buffer
    start: int = 0  # from `offset` to the operand's first element; kernels take it as an argument
    size: int = 0  # of the range
    moved_bytes: int = 0  # what the launch reads or writes, for the profiler
    writes: bool = False

    def slice(self, first: int, size: int) -> "Binding":
        """`size` bytes of a contiguous array, from byte `first`, which is a multiple of 4."""
        bound_size = self.start + size if size else 0
        return self._replace(offset=self.offset + first, size=bound_size, moved_bytes=size)

    def as_input(self) -> "Binding":
        return self._replace(writes=False)


UNUSED = Binding(SCRATCH, 0)


def in_sets(*sets: Sequence[Binding]) -> list[Binding]:
    """The operands of a fused launch, which has a set of 8 for each of up to three arrays."""
    return [b for operands in (*sets, (), ())[:3] for b in (*operands, *[UNUSED] * 8)[:8]]


class Launch(NamedTuple):
    name: str  # what the profiler shows
    pipeline: Pipeline
    workgroups: int
    arguments: bytes
    operands: Sequence[Binding]
    order: Order

    @property
    def moved_bytes(self) -> int:
        return sum(binding.moved_bytes for binding in self.operands)

    def add_to(self, commands: Any, ranges: list[tuple[int, int, int]]) -> None:
        """`ranges` has the index of each operand's buffer, and its offset and size there."""
        handle, size = self.pipeline.handle, self.pipeline.workgroup_size
        commands.add(handle, self.workgroups, size, self.order, self.arguments, ranges)


@dataclass
class Usage:
    """How a plan uses a resource. It touches only the bytes from `low` to `high`."""

    low: int
    high: int
    is_input: bool  # it is read before it is written
    is_written: bool = False
    prefers_in_place: bool = False  # weights or a cache, too large to copy on each run
    is_constant: bool = False  # part of a QTensor, so it can be uploaded once
    is_appended: bool = False

    @property
    def is_resident(self) -> bool:
        """Whether it has its own buffer between runs. A result that later steps read does not."""
        return self.is_appended or (self.prefers_in_place and not self.is_written)


class IndexCheck(NamedTuple):
    """`size` int64 indices, which must be in range(limit) for a run to start."""

    name: str
    slot: int
    offset: int
    size: int
    limit: int


class KeyCount(NamedTuple):
    """The keys of a decoding attention: `keys`, plus the int64 at `position` (slot and offset)."""

    position: tuple[int, int]
    keys: int
    span: int  # the keys that one part takes at a time
    max_parts: int


class Readback(NamedTuple):
    """Rows that are appended to the device's copy of a cache, and must reach the CPU's too."""

    slot: int
    position: tuple[int, int]  # the slot and offset of the int64 that holds the first row's index
    row_bytes: int
    size: int
    readback: Resource  # a result that receives a second copy of the rows


def round_up_to_64(size: int) -> int:
    return ceil_div(size, 64) * 64


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def split_range(count: int, max_size: int) -> list[tuple[int, int]]:
    """Splits range(count) into (first, size) pairs. There is always at least one."""
    max_size = max(max_size, 1)
    return [(first, min(max_size, count - first)) for first in range(0, max(count, 1), max_size)]


def bounds(operand: Operand) -> tuple[int, int]:
    """The range of bytes that an array covers, counted from its first element."""
    if operand.size == 0:
        return 0, 0
    reaches = [(n - 1) * step for n, step in zip(operand.shape, operand.strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return low, high + operand.dtype.itemsize


class Plan:
    """Planners call `bind` for each operand and then `launch`.

    Slot 0 is the scratch buffer, and the caller's arrays have the slots 1, 2, ... The plan's own
    lookup tables and readbacks have the slots -1, -2, ...
    """

    def __init__(
        self, device: Device, locate: Locate, arena_bytes: int, placement: Placement
    ) -> None:
        self.shaders, self.placement = device.shaders, placement
        self.max_binding_bytes = device.memory.max_binding_bytes
        self.splits_rows, self.grids = device.splits_rows, device.grids
        self.commands = device.native.Commands()
        self.launches: list[Launch] = []
        self.resources: dict[Resource, int] = {SCRATCH: 0}  # with the index that `commands` uses
        self.usages: dict[Resource, Usage] = {}
        self.packed: dict[tuple[int, ...], Matrix] = {}  # by the slots of the matrix's arrays
        self.index_checks: list[IndexCheck] = []
        self.key_counts: set[KeyCount] = set()
        self.appends: list[Readback] = []
        self.own_arrays: list[Array | None] = []  # of the negative slots; None for a readback
        self.scratch_bytes = round_up_to_64(max(arena_bytes, 1))
        self._locate_argument, self._misalignments = locate, dict(placement.misalignments)
        self._table_slots: dict[int, int] = {}  # by the id of the table
        self._tables: dict[Any, Array] = {}
        self._temporaries_start = self._temporaries_end = self.scratch_bytes
        self._computed_indices: dict[object, int] = {}  # each buffer's limit
        self._schedule = Schedule(device.properties)

    def bind(
        self,
        operand: Operand,
        extent: tuple[int, int] | None = None,
        *,
        writes: bool = False,
        in_place: bool = False,
        constant: bool = False,
    ) -> Binding:
        """Binds an operand, or only the range `extent` of its bytes.

        Unless `in_place` is set, the operand is copied through the scratch buffer on each run.
        """
        if operand is None:
            return UNUSED
        whole_low, whole_high = bounds(operand)
        low, high = extent or (whole_low, whole_high)
        if low >= high:
            return UNUSED
        slot, offset = self._locate(operand)
        is_split = slot and extent and whole_high - whole_low > self.max_binding_bytes
        resource = slot, (offset + low, offset + high) if is_split else None
        if slot:
            usage = self.usages.setdefault(resource, Usage(offset + low, offset + high, not writes))
            usage.low, usage.high = min(usage.low, offset + low), max(usage.high, offset + high)
            usage.is_written |= writes
            usage.prefers_in_place |= in_place
            usage.is_constant |= constant
            usage.is_appended |= writes and in_place
        self.resources.setdefault(resource, len(self.resources))
        padding, size = (self._misalignments.get(resource, 0) + offset + low) % 4, high - low
        return Binding(
            resource, offset + low - padding, padding - low, padding + size, size, writes
        )

    def bind_split_rows(self, operand: Operand, rows: SplitRows) -> Binding:
        """Binds rows of a QTensor's data in the split layout."""
        slot, offset = self._locate(operand)
        resource, size = (
            (slot, rows._replace(start=offset + rows.start)),
            rows.rows * rows.row_bytes,
        )
        self.usages[resource] = Usage(0, size, True, prefers_in_place=True, is_constant=True)
        self.resources.setdefault(resource, len(self.resources))
        return Binding(resource, 0, 0, size, size)

    def bind_result(self, operand: Operand) -> Binding:
        return self.bind(operand, writes=True)

    def bind_flag(self, operand: Operand) -> Binding:
        """Binds a result that is also an input, since kernels may set it but never clear it."""
        self.bind(operand)
        return self.bind_result(operand)

    def bind_indices(self, name: str, operand: Operand, limit: int) -> Binding:
        """Binds indices that must be in range(limit).

        The CPU checks an input before each run. It cannot check those that `top_k` computes, so
        every index that `top_k` might give must be in range.
        """
        if operand is not None and operand.size:
            computed_limit = self._computed_indices.get(getattr(operand, "buffer", None))
            if computed_limit is None:
                place = self._locate(operand)
                self.index_checks.append(IndexCheck(name, *place, operand.size, limit))
            elif computed_limit > limit:
                raise RuntimeError(
                    f"{name} must be in range({limit}), but comes from top_k of {computed_limit} "
                    "elements, and a GPU cannot check it"
                )
        return self.bind(operand)

    def note_computed_indices(self, operand: Operand, limit: int) -> None:
        """Records that a step writes indices in range(limit) to `operand`, for later steps."""
        if hasattr(operand, "buffer"):  # only a traced value can have later steps
            self._computed_indices[operand.buffer] = limit

    def parts_for_keys(self, position: Operand, keys: int, span: int, max_parts: int) -> int:
        """Parts beyond the last span of keys would be empty, so leaving them out changes no result.

        If a run supplies `position`, it reads `key_counts`, and takes the plan with enough parts.
        """
        if position is None:
            return min(max_parts, ceil_div(keys, span))
        self.key_counts.add(KeyCount(self._locate(position), keys, span, max_parts))
        return min(max_parts, self.placement.parts)

    def bind_table(self, key: Any, make: Callable[[], Array]) -> Binding:
        """Binds a constant array that belongs to the plan. Steps with the same key share it."""
        if key not in self._tables:
            self._tables[key] = values = make()
            self.own_arrays.append(values)
            self._table_slots[id(values)] = -len(self.own_arrays)
        return self.bind(self._tables[key])

    def bind_readback(self, storage: Operand, position: Operand, size: int) -> Binding:
        """Binds `size` bytes that each run copies into the CPU's cache `storage`, at `position`."""
        self.own_arrays.append(None)
        readback = -len(self.own_arrays), None
        self.usages[readback] = Usage(0, size, is_input=False, is_written=True)
        self.resources[readback] = len(self.resources)
        slot, row_bytes = self._locate(storage)[0], storage.strides[0]
        self.appends.append(Readback(slot, self._locate(position), row_bytes, size, readback))
        return Binding(readback, 0, 0, size, size, writes=True)

    def temporary(self, floats: int) -> Binding:
        """Scratch memory that is valid until `end_step`."""
        offset, size = self._temporaries_end, 4 * floats
        self._temporaries_end += round_up_to_64(size + 1)
        self.scratch_bytes = max(self.scratch_bytes, self._temporaries_end)
        return Binding(SCRATCH, offset, 0, size, size, writes=True)

    def end_step(self) -> None:
        self._temporaries_end = self._temporaries_start

    def alignment(self, binding: Binding) -> int:
        """The largest power of two, up to 16, that divides the address of the first element."""
        misalignment = self._misalignments.get(binding.resource, 0)
        return math.gcd(16, misalignment + binding.offset + binding.start)

    def fits(self, floats: int) -> bool:
        return 4 * floats <= self.max_binding_bytes - 4

    def split_to_fit(self, count: int, bytes_each: int) -> list[tuple[int, int]]:
        """Splits `count` rows or vectors into (first, size) ranges that each fit one binding."""
        return split_range(count, (self.max_binding_bytes - 4) // max(bytes_each, 1))

    def request_unpacking(self, w: Matrix) -> None:
        """The shaders read only the in-place layout, so a run swaps in an unpacked copy of `w`."""
        slots = tuple(self._locate(array)[0] for array in row_planes(w).values())
        self.packed[slots] = w._replace(data=None, scales=None, biases=None)

    def launch(
        self,
        name: str,
        pipeline: Pipeline,
        items: int,
        arguments: tuple[Any, ...],
        operands: Sequence[Binding],
        work: int = 0,
    ) -> None:
        """Adds a launch of `items` work items. `name` is what the profiler shows.

        `arguments` is a `struct` format followed by its values: the kernel's arguments after
        `items`. In the format, "q" means the back end's type for byte offsets.

        `work` is the most multiply-adds that it does, if those take longer than moving its bytes.
        """
        if items == 0:
            return
        if (largest := max(binding.size for binding in operands)) > self.max_binding_bytes + 3:
            raise too_large(largest, self.max_binding_bytes)
        workgroup_size = pipeline.workgroup_size
        workgroups = ceil_div(items * pipeline.threads_per_item, workgroup_size)
        fields = "<I" + arguments[0].replace("q", self.shaders.offset_type)
        try:
            struct.pack("<i", workgroups * workgroup_size)  # thread ids are 32-bit
            packed = struct.pack(fields, items, *arguments[1:])
        except struct.error:
            raise MemoryError(
                f"{name} is too large for the GPU's 32-bit indices; split the call"
            ) from None

        accesses = [self._access(binding) for binding in operands if binding.size]
        order = self._schedule.add(accesses, sum(b.moved_bytes for b in operands), work)
        self.launches.append(launch := Launch(name, pipeline, workgroups, packed, operands, order))
        ranges = [(self.resources[b.resource], b.offset, b.size) for b in operands]
        launch.add_to(self.commands, ranges)

    def _access(self, binding: Binding) -> Access:
        if self.placement.has_aliases and binding.resource[0] > 0:
            return Access("any of the caller's arrays", 0, 1, binding.writes)
        return Access(binding.resource, binding.offset, binding.size, binding.writes)

    @functools.cached_property
    def resident_slots(self) -> list[int]:
        """The slots whose arrays a recording is tied to. Read it only once the plan is complete."""
        return sorted({slot for (slot, _), usage in self.usages.items() if usage.is_resident})

    def _locate(self, operand: Operand) -> tuple[int, int]:
        slot = self._table_slots.get(id(operand))
        return (slot, 0) if slot else self._locate_argument(operand)
