"""Decides where a list of launches needs a barrier, and where a new submission starts."""

import bisect
import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .properties import DeviceProperties

# A driver resets a GPU whose submission runs for about two seconds. These are the multiply-adds
# that the slowest GPU of each kind is estimated to finish in a tenth of that.
_SUBMISSION_WORK, _INTEGRATED_SUBMISSION_WORK = 2**37, 2**34
_WORK_PER_BYTE = 8  # multiply-adds that take as long as moving one byte

_LINE_BYTES = 64  # two ranges that share a cache line count as overlapping


class Access(NamedTuple):
    """Bytes that a launch reads or writes."""

    resource: Hashable
    offset: int
    size: int
    writes: bool


class Order(NamedTuple):
    """How a launch is ordered after the earlier ones. See fq_gpu_launch in csrc/runtime/gpu.h."""

    needs_barrier: bool
    starts_submission: bool
    parts: int


class _Lines:
    """A set of cache lines, as the sorted starts and ends of disjoint ranges."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []

    def overlaps(self, access: Access) -> bool:
        first, last = self._find(*_lines_of(access))
        return first < last

    def add(self, access: Access) -> None:
        start, end = _lines_of(access)
        first, last = self._find(start, end)
        self._starts[first:last] = [min([start, *self._starts[first:last]])]
        self._ends[first:last] = [max([end, *self._ends[first:last]])]

    def _find(self, start: int, end: int) -> tuple[int, int]:
        return bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end)


def _lines_of(access: Access) -> tuple[int, int]:
    return access.offset // _LINE_BYTES, -(-(access.offset + access.size) // _LINE_BYTES)


class Schedule:
    """Follows a plan's launches in order."""

    def __init__(self, properties: DeviceProperties) -> None:
        is_fast = properties.is_discrete or properties.is_apple
        self._max_work = _SUBMISSION_WORK if is_fast else _INTEGRATED_SUBMISSION_WORK
        self._work = 0  # of the current submission
        # What the launches since the last barrier read (False) and write (True), by resource.
        self._used: dict[tuple[Hashable, bool], _Lines] = collections.defaultdict(_Lines)

    def add(self, accesses: Sequence[Access], moved_bytes: int, multiply_adds: int) -> Order:
        needs_barrier = any(map(self._is_hazard, accesses))
        if needs_barrier:
            self._used.clear()
        for access in accesses:
            self._used[access.resource, access.writes].add(access)

        work = max(multiply_adds, _WORK_PER_BYTE * moved_bytes, 1)
        starts_submission = self._work > 0 and self._work + work > self._max_work
        self._work = work if starts_submission else self._work + work
        return Order(needs_barrier, starts_submission, -(-work // self._max_work))

    def _is_hazard(self, access: Access) -> bool:
        """Whether it uses bytes that an earlier launch writes, or writes bytes that one reads."""
        return self._used[access.resource, True].overlaps(access) or (
            access.writes and self._used[access.resource, False].overlaps(access)
        )
