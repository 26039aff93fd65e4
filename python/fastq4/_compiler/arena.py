"""Gives each intermediate value of a program an offset in one scratch buffer, the arena."""

from collections.abc import Collection

from .._core.primitives import Step
from .traced import Buffer, buffers_in

_ALIGNMENT = 64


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
