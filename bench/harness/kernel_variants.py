"""Compiles an int8 kernel with other numbers in its instruction set's tuning table, and runs it."""

import copy
import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastq4
from harness.timing import Workload
from harness.weights import COLS, ROWS, copies_to_overflow_cache, random_matrix, weight_buffers

SOURCES = Path(__file__).parents[2] / "csrc"
_DRIVER = Path(__file__).with_name("kernel_driver.c")
_COMPILE = "-O3 -ffp-contract=off -fno-math-errno -fno-schedule-insns -w -shared -fPIC"
_SCRATCH_BYTES = 4 << 20
_COMPUTE_BOUND_VECTORS = 32  # From here on, it does not matter where the weights come from.

Table = Mapping[str, int]
Kernel = Callable[..., None]


class Product(NamedTuple):
    format: str
    packed: bool
    vectors: int


def _compiler() -> str:
    return os.environ.get("CC") or "cc"


def why_unavailable() -> str | None:
    if sys.platform == "win32":
        return "its kernels can be tuned only on Linux or macOS"
    if not shutil.which(_compiler().split()[0]):
        return f"tuning it needs a C compiler, but `{_compiler()}` was not found"
    return None


def header_of(isa: str) -> Path:
    return SOURCES / "cpu" / "isa" / f"{isa}.h"


def read_table(isa: str) -> dict[str, int]:
    entries = re.findall(r"(?m)^  ([A-Z_]+) = (\d+),", header_of(isa).read_text("utf-8"))
    return {name: int(value) for name, value in entries}


def compile_kernel(isa: str, table: Table, format: str, *, tiled: bool) -> Kernel:
    header = header_of(isa).read_text("utf-8")
    for name, value in table.items():
        header = re.sub(rf"(?m)^  {name} = \d+,", f"  {name} = {value},", header)
    isas = (SOURCES / "runtime" / "isas.def").read_text("utf-8")
    (flags,) = re.findall(rf'(?m)^FQ_INSTRUCTION_SET\({isa}, \w+, "(.*)"', isas)
    defines = f"-DFQ_ISA={isa} -DFQ_FORMAT_NAME={format} -DTILED={tiled:d}"

    with tempfile.TemporaryDirectory() as folder:
        edited, library = Path(folder, "cpu", "isa", f"{isa}.h"), Path(folder, "kernel.so")
        edited.parent.mkdir(parents=True)
        edited.write_text(header)
        command = f"{_compiler()} {_COMPILE} {flags} {defines}".split()
        command += ["-I", folder, "-I", str(SOURCES), str(_DRIVER), "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)
        return prototype(("multiply", ctypes.CDLL(str(library))))


@functools.lru_cache(4)
def _weights(format: str, packed: bool) -> list[fastq4.QTensor]:
    some_rows = fastq4.quantize(random_matrix(61), format).data
    w = fastq4.QTensor.from_buffer(some_rows[np.arange(ROWS) % 61], format, (ROWS, COLS))
    return [
        w.pack() if packed else copy.deepcopy(w) for _ in range(copies_to_overflow_cache(w.nbytes))
    ]


def checked_workload(
    kernel: Kernel, product: Product, pool: ThreadPoolExecutor, threads: int
) -> Workload:
    """Each thread multiplies its own copies of a matrix. The bits must equal `q4_matvec`'s."""
    copies = _weights(product.format, product.packed)
    each = 1 if product.vectors >= _COMPUTE_BOUND_VECTORS else max(len(copies) // threads, 1)
    x = random_matrix(product.vectors)
    y = np.empty((threads, product.vectors, ROWS), np.float32)
    scratch = np.empty((threads, _SCRATCH_BYTES), np.uint8)

    def run_thread(thread: int) -> None:
        for i in range(thread * each, (thread + 1) * each):
            (data,) = weight_buffers(copies[i % len(copies)])
            matrix = data.ctypes.data, product.packed, ROWS, COLS
            buffers = y[thread].ctypes.data, scratch[thread].ctypes.data
            kernel(*matrix, x.ctypes.data, product.vectors, *buffers)

    run_thread(0)
    with fastq4.options(backend="cpu"):
        np.testing.assert_array_equal(y[0], fastq4.q4_matvec(copies[0], x), str(product))
    return Workload(lambda: list(pool.map(run_thread, range(threads))), each * threads)
