"""Measures the least time that this CPU allows for a product.

A product cannot be faster than reading its weights with no arithmetic (the memory limit), nor than
doing its multiply-adds with no loads (the int8 limit). The slower of the two is its limit.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import fastq4
from fastq4 import _fastq4
from fastq4._core import settings
from fastq4.testing._case import BoundCall
from harness.timing import Timing, Workload, with_options
from harness.weights import weight_buffers

# (streams for each thread, bytes to prefetch ahead). The fastest depends on the CPU and on its
# load, and a kernel can beat a slow pattern by 10%, so all are timed beside the kernel every time.
# More streams do best with a shorter distance.
_READ_PATTERNS = ((1, 2048), (2, 1024), (4, 512), (8, 256))
_PEAK_ROUNDS = 250_000  # for each thread: about 5 ms

# The probe's loop is the bare multiply-add instruction on these instruction sets only.
_ISAS_WITH_PEAK = ("avx2", "avxvnni", "avx512", "avx512vnni", "dotprod", "i8mm")


class Limit(NamedTuple):
    kind: str  # "memory" or "int8"
    seconds: float
    rate: float  # GB/s for memory, GOP/s for int8


def can_measure_int8_peak() -> bool:
    return fastq4.info()["isa"] in _ISAS_WITH_PEAK


class Probes:
    """Workloads to time in the same rounds as a product, and the limit that their times give."""

    def __init__(self, threads: int) -> None:
        self.workloads: dict[str, Workload] = {}
        self._threads = threads
        self._work: dict[str, tuple[float, float]] = {}  # kind: (the probe's, one product's)

    def add_memory(self, calls: Sequence[BoundCall], at_most_bytes: float = float("inf")) -> None:
        """Adds probes that read the weights of `calls`, which are copies of one call.

        They read the very buffers that the kernel reads, so page sizes and cache hits are the same
        for both. `at_most_bytes` is for a call that skips some of its weights.
        """
        buffers = list(weight_buffers([call.args for call in calls]))
        total = sum(buffer.nbytes for buffer in buffers)
        self._work["memory"] = total, min(total / len(calls), at_most_bytes)

        def reader(streams: int, prefetch_bytes: int) -> Workload:
            def run() -> None:
                current = settings.current()
                for buffer in buffers:
                    _fastq4.read_memory(buffer, streams, prefetch_bytes, current)

            return with_options(Workload(run), threads=self._threads)

        self.workloads |= {f"memory {pattern}": reader(*pattern) for pattern in _READ_PATTERNS}

    def add_int8(self, multiply_adds: int) -> None:
        """Adds the probe of the int8 peak, if this instruction set has one."""
        if not can_measure_int8_peak():
            return

        def run() -> int:
            return _fastq4.multiply_in_registers(_PEAK_ROUNDS * self._threads, settings.current())

        self._work["int8"] = 2 * run(), 2 * multiply_adds
        self.workloads["int8"] = with_options(Workload(run), threads=self._threads)

    def limit(self, times: Mapping[str, Timing]) -> Limit | None:
        """The slower of the limits that were probed, or None if there were no probes."""
        limits = []
        for kind, (probed, needed) in self._work.items():
            seconds = min(times[name].seconds for name in self.workloads if name.startswith(kind))
            limits.append(Limit(kind, seconds * needed / probed, probed / seconds / 1e9))
        return max(limits, key=lambda limit: limit.seconds, default=None)
