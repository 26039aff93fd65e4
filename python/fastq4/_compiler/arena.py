"""Gives each intermediate value of a program an offset in one scratch buffer, the arena."""

import bisect
from collections.abc import Collection

from .._core.primitives import Step
from .traced import Buffer, buffers_in

_ALIGNMENT = 64


def plan_arena(steps: list[Step], results: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Returns each intermediate value's offset, and the arena's size.

    A value's memory is freed only after the last step that uses it, so no step's output overlaps
    its inputs.
    """
    used_by_step = [
        {b: None for b in buffers_in(step) if b.fetch is None and b not in results}
        for step in steps
    ]
    last_use = {buffer: index for index, used in enumerate(used_by_step) for buffer in used}
    offsets: dict[Buffer, int] = {}
    allocator = _BestFit()
    for index, used in enumerate(used_by_step):
        for buffer in used:
            if buffer not in offsets:
                offsets[buffer] = allocator.allocate(_padded_size(buffer))
        for buffer in used:
            if last_use[buffer] == index:
                allocator.free(offsets[buffer], _padded_size(buffer))
    return offsets, allocator.peak


def _padded_size(buffer: Buffer) -> int:
    return -(-max(buffer.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT


class _BestFit:
    """Takes the smallest hole that fits, and merges neighbouring holes."""

    def __init__(self) -> None:
        self.peak = 0
        self._top = 0  # everything from here up is free
        self._holes: list[tuple[int, int]] = []  # (size, start), sorted
        self._end_of: dict[int, int] = {}  # by a hole's start
        self._start_of: dict[int, int] = {}  # by a hole's end

    def allocate(self, size: int) -> int:
        index = bisect.bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            self._top += size
            self.peak = max(self.peak, self._top)
            return self._top - size
        hole_size, start = self._holes[index]
        self._remove_hole(start)
        if hole_size > size:
            self.free(start + size, hole_size - size)
        return start

    def free(self, start: int, size: int) -> None:
        end = start + size
        if start in self._start_of:
            start = self._start_of[start]
            self._remove_hole(start)
        if end in self._end_of:
            end = self._remove_hole(end)
        if end == self._top:
            self._top = start
        else:
            self._end_of[start], self._start_of[end] = end, start
            bisect.insort(self._holes, (end - start, start))

    def _remove_hole(self, start: int) -> int:
        """Returns the hole's end."""
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end
