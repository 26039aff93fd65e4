"""The profiler: how long each kernel took, inside programs too."""

from __future__ import annotations

import contextlib
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._core.tracing import refuse_while_tracing

Timing = tuple[str, int, int]  # a kernel's name, its nanoseconds, and the bytes that it moved


class KernelProfile(NamedTuple):
    """Statistics of one kernel. `bytes` is what one call reads and writes, as a median."""

    name: str
    backend: str
    calls: int
    median_ns: int
    bytes: int
    total_ns: int


class Profile:
    """What `profile()` has measured so far. It prints as a table."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, str], array[int]] = {}  # ns, bytes, ns, bytes, ...

    def _record(self, backend: str, timings: Iterable[Timing]) -> None:
        for name, ns, size in timings:
            self._runs.setdefault((name, backend), array("q")).extend((ns, size))

    @property
    def kernels(self) -> list[KernelProfile]:
        """One entry for each kernel, from the most total time to the least."""
        kernels = []
        for (name, backend), runs in self._runs.items():
            ns, sizes = np.array(runs).reshape(-1, 2).T
            medians = int(np.median(ns)), int(np.median(sizes))
            kernels.append(KernelProfile(name, backend, len(ns), *medians, int(ns.sum())))
        return sorted(kernels, key=lambda kernel: -kernel.total_ns)

    def __repr__(self) -> str:
        kernels = self.kernels
        width = max([len("kernel"), *(len(kernel.name) for kernel in kernels)])
        lines = [f"{'kernel':{width}}  backend   calls   median us    total ms         bytes"]
        lines += [
            f"{k.name:{width}}  {k.backend:7} {k.calls:7} {k.median_ns / 1e3:11.1f}"
            f" {k.total_ns / 1e6:11.3f} {k.bytes:13,}"
            for k in kernels
        ]
        return "\n".join(lines)


class _ThreadState(threading.local):
    profiles: tuple[Profile, ...] = ()  # of the open `profile` blocks


active = _ThreadState()


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times every kernel that the calling thread runs inside a `with` block.

    The value of the block prints as a table, and its `kernels` list holds the same figures.
    """
    refuse_while_tracing("profile:", "put it around the compiled function's call")
    measured = Profile()
    active.profiles = (*active.profiles, measured)
    try:
        yield measured
    finally:
        active.profiles = tuple(other for other in active.profiles if other is not measured)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leaves out work that the user did not ask for."""
    profiles, active.profiles = active.profiles, ()
    try:
        yield
    finally:
        active.profiles = profiles


def record(backend: str, timings: Sequence[Timing]) -> None:
    for measured in active.profiles:
        measured._record(backend, timings)
