"""How things are timed: in turn, warmed, and with weights that come from memory."""

import contextlib
import copy
import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import fastq4
from fastq4 import _fastq4
from fastq4._core import settings as _settings
from fastq4.testing._case import BoundCall

STREAM_BYTES = 400_000_000  # more than a last-level cache holds
_SAMPLE_SECONDS = 0.004


class Timing(NamedTuple):
    """Of one call. `spread` is the distance between the quartiles, as a share of the median."""

    seconds: float
    spread: float


class Contestant(NamedTuple):
    run: Callable[[], object]
    calls: int = 1  # that one `run` makes
    spins_for: float = 0.001  # how long its threads stay busy after it returns


def race(contestants: Mapping[str, Contestant], rounds: int = 7) -> dict[str, Timing]:
    """Takes the contestants in turn, so that a drifting machine treats them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, (run, calls, spins_for) in contestants.items():
            seconds = _time(run, 1)  # this run wakes the threads, and counts only if it is long
            if seconds < 25 * _SAMPLE_SECONDS:
                seconds = _time(
                    run,
                    math.ceil(_SAMPLE_SECONDS / _time(run, 1)) if seconds < _SAMPLE_SECONDS else 1,
                )
            samples[name].append(seconds / calls)
            time.sleep(spins_for)
    timings = {}
    for name, values in samples.items():
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
        timings[name] = Timing(float(median), float((high - low) / median))
    return timings


def _time(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def in_turn(calls: list[Any], spins_for: float = 0.001) -> Contestant:
    def run() -> None:
        for call in calls:
            call()

    return Contestant(calls[0] if len(calls) == 1 else run, len(calls), spins_for)


def under(contestant: Contestant, **options: Any) -> Contestant:
    """With these `fastq4.options`. Short calls are repeated inside, to leave out their cost."""
    with fastq4.options(**options):
        contestant.run()
        repeats = math.ceil(_SAMPLE_SECONDS / 8 / _time(contestant.run, 1))

    def run() -> None:
        with fastq4.options(**options):
            for _ in range(repeats):
                contestant.run()

    return contestant._replace(run=run, calls=contestant.calls * repeats)


def is_weight(value: object) -> bool:
    return isinstance(value, fastq4.QTensor) or (
        isinstance(value, np.ndarray) and value.nbytes > 1 << 20
    )


def copies_to_stream(weight_bytes: int) -> int:
    return max(1, round(STREAM_BYTES / weight_bytes))


def with_copied_weights(call: BoundCall, count: int) -> list[BoundCall]:
    """`count` calls like this one, each with weights in memory of their own."""

    def duplicate(value: Any) -> Any:
        is_layers = isinstance(value, fastq4.Layer | list)
        return copy.deepcopy(value) if is_layers or is_weight(value) else value

    copies = (
        BoundCall(call.func, *map(duplicate, call.args), **call.keywords) for _ in range(count - 1)
    )
    return [call, *copies]


@functools.cache
def _memory() -> Any:
    return np.ones(STREAM_BYTES, np.uint8)


@functools.cache
def memory_reader(threads: int) -> Contestant:
    """Only reads STREAM_BYTES, in whichever number of streams this machine serves fastest."""

    def reader(streams: int) -> Contestant:
        return Contestant(lambda: _fastq4.read_memory(_memory(), streams, 1024, _settings.current()))

    readers = {str(streams): under(reader(streams), threads=threads) for streams in (1, 2, 4, 8)}
    timings = race(readers, 3)
    return readers[min(timings, key=lambda name: timings[name].seconds)]


@contextlib.contextmanager
def blas_threads(threads: int) -> Iterator[None]:
    """Gives NumPy's BLAS as many threads as fastq4, if threadpoolctl is there to do it."""
    if importlib.util.find_spec("threadpoolctl") is None:
        yield
        return
    with importlib.import_module("threadpoolctl").threadpool_limits(threads, "blas"):
        yield
