"""What the tuning sweeps of the CPU and the GPUs share: choosing a value, and their rows."""

import statistics
from collections.abc import Mapping, Sequence

from harness.report import Row
from harness.timing import Timing


def mean_times(races: Sequence[Mapping[str, Timing]]) -> dict[str, Timing]:
    """Each contestant's geometric mean over the races, with its largest spread."""
    return {
        name: Timing(
            statistics.geometric_mean(times[name].seconds for times in races),
            max(times[name].spread for times in races),
        )
        for name in races[0]
    }


def choose(times: Mapping[int, Timing], current: int, min_gain: float) -> int:
    """The fastest value, unless it gains less than `min_gain` over the current one."""
    best = min(times, key=lambda value: times[value].seconds)
    stays = current in times and times[current].seconds <= min_gain * times[best].seconds
    return current if stays else best


def row(backend: str, setting: str, value: int, timing: Timing, other: float, chosen: bool) -> Row:
    """`other` is the time, in seconds, that the speed-up is measured against."""
    return {
        "backend": backend,
        "setting": setting,
        "value": value,
        "ms": timing.seconds * 1e3,
        "spread": timing.spread,
        "speed-up": other / timing.seconds,
        "chosen": "yes" if chosen else "",
    }
