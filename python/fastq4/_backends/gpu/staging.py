"""Places a plan's inputs, results and intermediate values in scratch buffers.

One buffer is usually enough. If it would exceed the device's limit, the arrays are cut between the
ranges that the launches bind, and the pieces fill several buffers.
"""

import bisect
import collections
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from .memory import BufferView, Memory
from .plan import SCRATCH, Binding, Plan, Resource, round_up_to_64


class StagedRange(NamedTuple):
    """Bytes of a slot's array that each run copies to or from mapped memory at `host_address`."""

    slot: int
    low: int
    size: int
    host_address: int


class _Piece(NamedTuple):
    """The bytes of a resource from `low` to `high`. Byte 0 would be at `offset` in the buffer."""

    resource: Resource
    low: int
    high: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.high


class Staging:
    """The place of each resource that is not `resident`, and the copies that a run makes."""

    def __init__(self, memory: Memory, plan: Plan, resident: Collection[Resource]) -> None:
        self.inputs: list[StagedRange] = []
        self.results: list[StagedRange] = []
        # For each buffer, the transfers in and out that `native.Recording` takes. They are None
        # if the CPU can map the buffer.
        self.transfers: list[tuple[Any, Any]] = []
        self._places: dict[Resource, list[tuple[int, BufferView]]] = collections.defaultdict(list)

        # Inputs come before results, so that each transfer is one contiguous range.
        staged = [item for item in plan.usages.items() if item[0] not in resident]
        staged.sort(key=lambda item: (item[1].is_written, not item[1].is_input))
        pieces = [_Piece(SCRATCH, 0, plan.scratch_bytes)]
        pieces += [_Piece(resource, usage.low, usage.high) for resource, usage in staged]
        buffers = _pack(pieces, memory.max_buffer_bytes)
        self.is_cut = any(each[-1].end > memory.max_buffer_bytes for each in buffers)
        if self.is_cut:
            buffers = _pack(list(_cut(pieces, plan)), memory.max_buffer_bytes)
        self.size = sum(each[-1].end for each in buffers)
        for each in buffers:
            self._add_buffer(memory, plan, each, is_shared=each is buffers[0])

    def view_of(self, resource: Resource, offset: int = 0) -> BufferView:
        """The resource's byte 0, as seen from the buffer that holds its byte `offset`."""
        places = self._places[resource]
        return places[bisect.bisect_right(places, offset, 1, key=lambda place: place[0]) - 1][1]

    def _add_buffer(
        self, memory: Memory, plan: Plan, pieces: list[_Piece], is_shared: bool
    ) -> None:
        size = pieces[-1].end
        scratch = mapped = memory.scratch(size) if is_shared else memory.allocate(0, size)
        copied = [piece for piece in pieces if piece.resource != SCRATCH]
        # `mapped` is what the CPU reads and writes: the scratch buffer itself, or else a staging
        # buffer with the same offsets, which leaves out the intermediate values at the start.
        if scratch.host_address is None and copied:
            skipped = (copied[0].offset + copied[0].low) // 64 * 64
            size -= skipped
            staging = memory.staging(size) if is_shared else memory.allocate(0, size, True)
            mapped = staging.from_byte(-skipped)
        for piece in pieces:
            self._places[piece.resource].append((piece.low, scratch.from_byte(piece.offset)))

        inputs = [piece for piece in copied if plan.usages[piece.resource].is_input]
        results = [piece for piece in copied if plan.usages[piece.resource].is_written]
        for ranges, chosen in ((self.inputs, inputs), (self.results, results)):
            for (slot, _), low, high, offset in chosen:
                address = (mapped.host_address or 0) + offset + low
                ranges.append(StagedRange(slot, low, high - low, address))
        self.transfers.append(
            (_transfer(inputs, mapped, scratch), _transfer(results, scratch, mapped))
        )


def _transfer(pieces: list[_Piece], source: BufferView, target: BufferView) -> Any:
    if source is target or not pieces:
        return None
    first = pieces[0].offset + pieces[0].low
    return source.from_byte(first)[:2], target.from_byte(first)[:2], pieces[-1].end - first


def _pack(pieces: list[_Piece], limit: int) -> list[list[_Piece]]:
    """Gives the pieces their offsets, in order, and starts a new buffer when one is full."""
    buffers: list[list[_Piece]] = []
    for piece in pieces:
        if buffers:
            placed = piece._replace(offset=round_up_to_64(buffers[-1][-1].end - piece.low))
            if placed.end <= limit:
                buffers[-1].append(placed)
                continue
        buffers.append([piece._replace(offset=round_up_to_64(-piece.low))])
    return buffers


def _cut(pieces: list[_Piece], plan: Plan) -> Iterator[_Piece]:
    """Cuts each piece at every place that no binding spans."""
    bindings: dict[Resource, list[Binding]] = collections.defaultdict(list)
    for launch in plan.launches:
        for binding in launch.operands:
            if binding.size:
                bindings[binding.resource].append(binding)
    for resource, low, high, _ in pieces:
        end = None
        for binding in sorted(bindings[resource], key=lambda binding: binding.offset):
            if end is not None and binding.offset >= end:
                yield _Piece(resource, low, end)
                low = binding.offset
            end = max(end or binding.offset, binding.offset + binding.size)
        yield _Piece(resource, low, high if end is None else min(end, high))
