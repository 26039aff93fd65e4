"""The profiler: how long each kernel took, inside programs too."""

import contextlib
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._core.settings import state


class KernelProfile(NamedTuple):
    """One kernel's runs. `bytes` is the median that one run reads and writes."""

    name: str
    backend: str
    calls: int
    median_ns: int
    bytes: int
    total_ns: int


class Profile:
    """What `profile()` has measured so far. It prints as a table."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, str], array[int]] = {}  # ns and bytes, in turn

    def _record(self, backend: str, timings: Iterable[tuple[str, int, int]]) -> None:
        for name, ns, size in timings:
            self._runs.setdefault((name, backend), array("q")).extend((ns, size))

    @property
    def kernels(self) -> list[KernelProfile]:
        """One entry for each kernel, the costliest first."""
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


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times every kernel that the calling thread runs in a `with` block."""
    if state.trace is not None:
        raise TypeError("profile: cannot be traced; put it around the compiled function's call")
    measured = Profile()
    state.profiles = (*state.profiles, measured)
    try:
        yield measured
    finally:
        state.profiles = tuple(other for other in state.profiles if other is not measured)
