"""Tunes an instruction set: compiles its int8 kernels with each value of each tuning number."""

import functools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import fastq4
from harness import kernel_variants, sweeps, wording
from harness.kernel_variants import Kernel, Product, Table
from harness.report import Row, Summary
from harness.request import Request
from harness.timing import Timing, time_interleaved

_MIN_GAIN = 1.03  # a smaller one may be noise
_FORMATS = ("q4_0", "q4_k")  # one with small blocks, and one with large
THRESHOLD = "STREAM_VECTORS"  # it is a race between the two kernels, and not between values


class Setting(NamedTuple):
    values: tuple[int, ...]
    batches: tuple[int, ...]  # those whose time it affects
    tiled: bool = False
    packed: bool = True
    formats: tuple[str, ...] = _FORMATS


# cpu/isa/scalar.h says what each number means.
SETTINGS = {
    "TILE_STRIPS": Setting((1, 2, 4), (128,), tiled=True),
    "TILE_VECTORS": Setting((2, 3, 4, 6, 8), (128,), tiled=True),
    "UNPACKED_COLS": Setting((512, 1024), (24, 128), tiled=True),
    "STREAM_STRIPS": Setting((1, 2, 4), (1, 4)),
    "PACKED_VECTORS": Setting((2, 3, 4, 6), (4, 6, 12)),
    "TWO_STREAM_VECTORS": Setting((0, 1, 2, 4, 6), (1, 2, 4, 6)),
    "IN_PLACE_VECTORS": Setting((1, 2, 4, 6), (2, 4, 6), packed=False, formats=("q4_0",)),
    "PANEL_AHEAD_BYTES": Setting((512, 1024, 2048), (1, 4), formats=("q4_0",)),
    "BLOCK_AHEAD_BYTES": Setting((0, 512, 1024), (1, 4), formats=("q4_k",)),
    "ROW_AHEAD_BYTES": Setting((192, 384, 768), (1,), packed=False),
    "FOUR_AHEAD_BYTES": Setting((0, 384, 768), (1,), formats=("q4_0",)),
    "PREFETCH_LEVEL": Setting((1, 2), (1, 4)),
    THRESHOLD: Setting((4, 6, 8, 12, 18), ()),
}


class _Sweep:
    def __init__(self, request: Request, pool: ThreadPoolExecutor) -> None:
        self.report, self.pool, self.threads = request.report, pool, request.threads[0]
        self.isa = fastq4.info()["isa"]
        self.table = kernel_variants.read_table(self.isa)

    def compile(self, table: Table, formats: tuple[str, ...], tiled: bool) -> dict[str, Kernel]:
        build = functools.partial(kernel_variants.compile_kernel, self.isa, table, tiled=tiled)
        return dict(zip(formats, self.pool.map(build, formats), strict=True))

    def race(
        self, kernels: dict[str, dict[str, Kernel]], products: list[Product]
    ) -> dict[str, Timing]:
        """Each contestant's geometric mean over the products."""
        check = functools.partial(
            kernel_variants.checked_workload, pool=self.pool, threads=self.threads
        )
        races = [
            time_interleaved({name: check(each[p.format], p) for name, each in kernels.items()})
            for p in products
        ]
        return sweeps.mean_times(races)

    def add_row(self, name: str, value: int, timing: Timing, other: float) -> None:
        self.report.add(sweeps.row("cpu", name, value, timing, other, value == self.table[name]))

    def choose_value(self, name: str, setting: Setting) -> None:
        kernels, current = {}, self.table[name]
        for value in sorted({*setting.values, current}):
            table = self.table | {name: value}
            try:
                kernels[str(value)] = self.compile(table, setting.formats, setting.tiled)
            except subprocess.CalledProcessError as failure:
                if "static assertion" not in failure.stderr:  # else the tile cannot have this shape
                    raise SystemExit(f"the kernel does not compile:\n{failure.stderr}") from None
        products = [Product(f, setting.packed, n) for f in setting.formats for n in setting.batches]
        times = {int(value): timing for value, timing in self.race(kernels, products).items()}
        self.table[name] = sweeps.choose(times, current, _MIN_GAIN)
        for value, timing in times.items():
            self.add_row(name, value, timing, times[current].seconds)

    def choose_threshold(self, setting: Setting) -> None:
        """The largest batch at which the streaming kernel beats the tiled one."""
        kernels = {
            name: self.compile(self.table, setting.formats, name == "tiled")
            for name in ("streaming", "tiled")
        }
        races = {
            n: self.race(kernels, [Product(format, True, n) for format in setting.formats])
            for n in setting.values
        }
        wins = [n for n, times in races.items() if times["streaming"] < times["tiled"]]
        self.table[THRESHOLD] = max(wins, default=setting.values[0])
        for n, times in races.items():
            self.add_row(THRESHOLD, n, times["streaming"], times["tiled"].seconds)


def sweep(request: Request, backend: str) -> None:
    names = [name for name in SETTINGS if request.wants(name)]
    request.report.reserve("setting", names)
    with ThreadPoolExecutor(request.threads[0]) as pool:
        tuning = _Sweep(request, pool)
        for done, name in enumerate(names):
            request.report.progress(done, len(names), name)
            if name == THRESHOLD:
                tuning.choose_threshold(SETTINGS[name])
            else:
                tuning.choose_value(name, SETTINGS[name])


def summarize(rows: list[Row]) -> Summary:
    isa = fastq4.info()["isa"]
    table = kernel_variants.read_table(isa)
    changes = [
        f"{row['setting']} = {row['value']}"
        for row in rows
        if row["chosen"] and row["value"] != table[row["setting"]]
    ]
    advice = f"Write {', '.join(changes)} in csrc/cpu/isa/{isa}.h, and install again."
    return {
        "Measured on the CPU": (
            f"The int8 kernels of {isa}, compiled with each value of each number in its tuning "
            "table, and the best values so far for the others. Each gave the installed kernel's "
            f"bits. A value stays unless another is {_MIN_GAIN - 1:.0%} faster. For {THRESHOLD}, "
            f"'speed-up' is the streaming kernel's over the tiled one's. {wording.TIMES}"
        ),
        "cpu": advice if changes else "No other value is faster than the table's.",
    }
