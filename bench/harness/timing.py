"""Times several workloads against each other, interleaved and warmed up."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import fastq4
from harness.checking import compute_kernels

PEER_PAUSE = 0.03  # seconds for which ggml's and PyTorch's idle threads may keep spinning
_MIN_SAMPLE_SECONDS = 0.004  # A shorter workload is repeated until it takes this long.
_NO_WARM_UP_SECONDS = 0.1  # A workload this long gains nothing from a warm-up run.


class Workload(NamedTuple):
    run: Callable[[], object]
    calls: int = 1  # in one `run`; times are reported for one call
    pause: float = 0.001  # seconds to wait afterwards, until its threads stop spinning


class Timing(NamedTuple):
    seconds: float  # for one call: the lower quartile, because other programs only ever add time
    spread: float  # the distance between the quartiles, as a share of the median


def time_interleaved(workloads: Mapping[str, Workload], rounds: int = 7) -> dict[str, Timing]:
    """Times each workload once in each round, so that drift in the machine affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, (run, calls, pause) in workloads.items():
            samples[name].append(_sample(run) / calls)
            time.sleep(pause)
    timings = {}
    for name, values in samples.items():
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
        timings[name] = Timing(float(low), float((high - low) / median))
    return timings


def _sample(run: Callable[[], object]) -> float:
    seconds = _mean_seconds(run)  # This run also wakes the threads.
    if seconds >= _NO_WARM_UP_SECONDS:
        return seconds
    if seconds >= _MIN_SAMPLE_SECONDS:
        return _mean_seconds(run)
    return _mean_seconds(run, math.ceil(_MIN_SAMPLE_SECONDS / _mean_seconds(run)))


def _mean_seconds(run: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def in_sequence(calls: Sequence[Callable[[], object]], pause: float = 0.001) -> Workload:
    """A workload that makes each of the calls once."""

    def run() -> None:
        for call in calls:
            call()

    return Workload(calls[0] if len(calls) == 1 else run, len(calls), pause)


def with_options(workload: Workload, **options: Any) -> Workload:
    """The workload inside `fastq4.options`.

    A short workload is repeated inside the `with` block, so that entering it adds little.
    """
    with fastq4.options(**options):
        workload.run()
        repeats = math.ceil(_MIN_SAMPLE_SECONDS / 8 / _mean_seconds(workload.run))

    def run() -> None:
        with fastq4.options(**options):
            for _ in range(repeats):
                workload.run()

    return workload._replace(run=run, calls=workload.calls * repeats)


def kernel_seconds(workload: Workload) -> float:
    """The time of one call without Python's share: the sum of the profiler's medians."""
    runs = 3
    with fastq4.profile() as measured:
        for _ in range(runs):
            workload.run()
    total_ns = sum(kernel.median_ns * kernel.calls for kernel in compute_kernels(measured))
    return total_ns / 1e9 / runs / workload.calls
