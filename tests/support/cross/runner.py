"""Sends this process's CPU work to runner.c, so that the ordinary tests check emulated kernels."""

import atexit
import collections
import ctypes
import functools
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from numpy.lib.stride_tricks import as_strided

from fastq4 import _fastq4
from fastq4._backends import single_step
from fastq4._backends.gpu.memory import address_of
from fastq4._backends.gpu.plan import bounds
from fastq4._core.primitives import CODES, Dequantize, ExpertMatvec
from fastq4._core.settings import current
from support import builds
from support.sampling import EVERYTHING

HERE = Path(__file__).parent
# Each Arm set runs on the oldest of qemu's CPUs that has it, so that a newer instruction traps.
ARM = ["neon@cortex-a53", "dotprod@neoverse-n1", "i8mm@max"]
SIMDE = ["avxvnni@simde", "avx512@simde", "avx512vnni@simde"]
EMULATED = ARM + SIMDE

_FOR_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_C_COMPILER_TARGET=aarch64-linux-gnu",
    "-DFASTQ4_WERROR=ON",
]
_FOR_SIMDE = ["-DFASTQ4_ISAS=avxvnni,avx512,avx512vnni", "-DFASTQ4_WERROR=ON"]
_CLANG, _GCC = "-DCMAKE_C_COMPILER=clang-19", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
_ARM_SETS = "-DFASTQ4_ISAS=" + ",".join(name.partition("@")[0] for name in ARM)
BUILD_OPTIONS = {
    "arm-quick": [*_FOR_ARM, _ARM_SETS, _CLANG, "-DCMAKE_C_FLAGS=-O1", "-DQUICK=ON"],
    "arm-gcc": [*_FOR_ARM, _ARM_SETS, _GCC, "-DCMAKE_C_FLAGS=-O3"],
    "arm-clang": [*_FOR_ARM, _ARM_SETS, _CLANG, "-DCMAKE_C_FLAGS=-O3"],
    "simde": [*_FOR_SIMDE, _CLANG, "-DCMAKE_C_FLAGS=-O1", "-DQUICK=ON"],
}
_RUN, _RUN_PROFILED, _ENCODE, _LIST_KERNELS, _INT8_PEAK = range(5)  # the actions in runner.c
_UNQUANTIZABLE = 3  # an fq_status
_REQUEST = struct.Struct("7q")
_SCALAR = 0  # the number of the portable instruction set


@functools.cache
def missing():
    """Why other CPUs cannot be emulated here, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "emulating other CPUs needs x86-64 Linux"
    programs = ("aarch64-linux-gnu-gcc", "qemu-aarch64", "clang-19", "cmake", "ninja")
    absent = [name for name in programs if not shutil.which(name)]
    absent += [] if Path("/usr/include/simde").is_dir() else ["libsimde-dev"]
    return f"emulating other CPUs needs {', '.join(absent)}: see .ci/setup.sh" if absent else None


def build_for(name, optimized=EVERYTHING):
    """The build that runs an emulated set. An optimized one cannot say which kernels have run."""
    return "simde" if name in SIMDE else "arm-gcc" if optimized else "arm-quick"


@functools.cache
def _executable(build):
    return builds.cmake_project(f"runner-{build}", HERE, BUILD_OPTIONS[build]) / "runner"


def command(build, cpu):
    emulator = [] if build == "simde" else ["qemu-aarch64", "-cpu", cpu]
    return [*emulator, _executable(build)]


@functools.cache
def _symbols(build):
    lines = builds.run("nm", "--defined-only", _executable(build)).splitlines()
    return {int(address, 16): name for address, _, name in map(str.split, lines) if name[0] != "$"}


class Runner:
    """A running copy of runner.c."""

    def __init__(self, name, build):
        isa, cpu = name.split("@")
        self.build, self.requests = build, 0
        self.process = subprocess.Popen(
            [*command(build, cpu), isa], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        atexit.register(self.process.communicate)

    def run(self, program, arrays, settings, action):
        """Copies back the arrays that changed, and returns the profiler's records."""
        steps, bindings, arena_bytes = program.dump()
        sizes = len(steps), len(bindings), arena_bytes, len(arrays)
        threads = settings.threads or _fastq4.threads()
        message = [_REQUEST.pack(action, threads, settings.strategy, *sizes), steps, bindings]
        sent = []
        for array in arrays:
            low, high = bounds(array)
            start = address_of(array) + low
            sent.append((start, ctypes.string_at(start, high - low)))
            message += [struct.pack("2q", low, high), sent[-1][1]]

        outcome, *timings = self._ask(b"".join(message))
        for start, before in sent:
            after = self.process.stdout.read(len(before))
            if after != before:
                ctypes.memmove(start, after, len(after))
        status, value_at_fault = map(int, outcome)
        if status == _UNQUANTIZABLE:
            raise OverflowError(value_at_fault)
        assert status == 0
        return [(kernel, int(ns), int(size)) for kernel, ns, size in timings]

    def kernels(self):
        """{table: {function: whether it ran since the last call}}, for every entry of the kernel
        tables. A table is a format's name, or "common"."""
        tables = collections.defaultdict(dict)
        for table, address, has_run in self._ask(_REQUEST.pack(_LIST_KERNELS, *[0] * 6)):
            tables[table][_symbols(self.build)[int(address, 16)]] = has_run == "1"
        return dict(tables)

    def int8_peak(self):
        """Runs one round of the benchmarks' probe, and returns its number of multiply-adds."""
        return int(self._ask(_REQUEST.pack(_INT8_PEAK, *[0] * 6))[0][0])

    def _ask(self, message):
        """Returns the words of each line of the reply."""
        self.process.stdin.write(message)
        self.process.stdin.flush()
        self.requests += 1
        lines = []
        while (line := self.process.stdout.readline()) != b"\n":
            assert line, f"the runner died with status {self.process.wait()}"
            lines.append(line.decode().split())
        return lines


_runners = {}
_native_run, _native_encode = _fastq4.run, _fastq4.encode
_native_run_program = _fastq4.NativeProgram.run


def _as_program(step):
    if isinstance(step, ExpertMatvec) and step.w.data.shape[:-1] == (step.w.rows,):
        # For a plain float stack, the step holds only the first expert. The runner needs them all.
        first, stride = step.w.data, step.expert_step * step.w.row_bytes
        stack = as_strided(first, (step.experts, *first.shape), (stride, *first.strides))
        step = step._replace(w=step.w._replace(data=stack))
    pattern, arrays = single_step.separate_arrays(step)
    return _fastq4.NativeProgram([(CODES[type(step)], pattern)], single_step.locate, 0), arrays


def take_over(name, monkeypatch, build=None):
    """Makes an emulated set run every kernel until the test ends, and returns its Runner.

    It replaces each function of the extension module that runs an operation. The one way to reach
    native code is to ask for `isa="scalar"`, which tests do to compare two sets.
    """
    key = name, build or build_for(name)
    if key not in _runners or _runners[key].process.poll() is not None:
        _runners[key] = Runner(*key)
    runner = _runners[key]

    def run_program(program, arrays, settings, timed):
        if settings.isa == _SCALAR:
            return _native_run_program(program, arrays, settings, timed)
        return runner.run(program, arrays, settings, _RUN_PROFILED if timed else _RUN)

    def run(primitive, step, settings, timed):
        if settings.isa == _SCALAR:
            return _native_run(primitive, step, settings, timed)
        return run_program(*_as_program(step), settings, timed)

    def encode(matrix, floats, settings):
        if settings.isa == _SCALAR:
            return _native_encode(matrix, floats, settings)
        runner.run(
            *_as_program(Dequantize(matrix, None, matrix.rows, 1.0, floats)), settings, _ENCODE
        )

    assert current().isa != _SCALAR, "the default set is scalar, so nothing would be emulated"
    monkeypatch.setattr(_fastq4.NativeProgram, "run", run_program)
    monkeypatch.setattr(_fastq4, "run", run)
    monkeypatch.setattr(_fastq4, "encode", encode)
    monkeypatch.setattr(_fastq4, "plain_matvec", lambda *_: None)  # None means "use `run`"
    return runner
