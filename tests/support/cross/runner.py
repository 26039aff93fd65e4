"""Sends this process's steps to runner.c, so that the ordinary tests check other CPUs' kernels."""

import atexit
import ctypes
import functools
import platform
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import fastq4
from fastq4 import _fastq4
from fastq4._backends import dispatch as _dispatch
from fastq4._backends import single_step
from fastq4._backends.gpu.memory import address_of
from fastq4._backends.gpu.plan import bounds
from fastq4._core.primitives import Dequantize
from support import builds as tools
from support.sampling import EVERYTHING

HERE = Path(__file__).parent
# Each set runs on the oldest of qemu's CPUs that has it, where any newer instruction traps.
EMULATED = {
    "neon@cortex-a53": "arm",
    "dotprod@neoverse-n1": "arm",
    "i8mm@max": "arm",
    "avxvnni@simde": "simde",
    "avx512vnni@simde": "simde",
}
_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DFASTQ4_ISAS=neon,dotprod,i8mm",
]
_BUILDS = {
    "arm": [*_ARM, "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc", "-DCMAKE_C_FLAGS=-O3"],
    "arm-clang": [
        *_ARM,
        "-DCMAKE_C_COMPILER=clang-19",
        "-DCMAKE_C_COMPILER_TARGET=aarch64-linux-gnu",
        "-DCMAKE_C_FLAGS=-O3",
    ],
    "simde": [
        "-DCMAKE_C_COMPILER=clang-19",
        "-DFASTQ4_ISAS=avxvnni,avx512vnni",
        "-DCMAKE_C_FLAGS=-O1",
    ],
}
_UNQUANTIZABLE, _NOT_IN_SAMPLE = 3, -1


def formats(kind):
    """Compiling is most of the cost, so a sample has the commonest formats, and three more."""
    if EVERYTHING:
        return fastq4.formats()
    common = ["q4_0", "f32", "f16", "bf16"]
    return common + random.Random(kind).sample(sorted({*fastq4.formats()} - {*common}), 3)


@functools.cache
def missing():
    """Why other CPUs cannot be emulated here, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "emulating other CPUs needs x86-64 Linux"
    programs = ("aarch64-linux-gnu-gcc", "qemu-aarch64", "clang-19", "cmake", "ninja")
    absent = [name for name in programs if not shutil.which(name)]
    absent += [] if Path("/usr/include/simde").is_dir() else ["libsimde-dev"]
    return f"emulating other CPUs needs {', '.join(absent)}: see .ci/setup.sh" if absent else None


@functools.cache
def build(kind):
    sampled = "" if EVERYTHING else ";".join([*formats(kind), "f64"])
    options = ["-DFASTQ4_WERROR=ON", f"-DSAMPLED={sampled}", *_BUILDS[kind]]
    folder = tools.CACHE / f"runner-{kind}-{tools.digest(HERE, options)}"
    with tools.locked(folder):
        if not (folder / "build.ninja").exists():
            tools.run("cmake", "-G", "Ninja", "-S", HERE, "-B", folder, *options)
        tools.run("cmake", "--build", folder)
    return folder / "runner"


def command(kind, cpu):
    return [build(kind)] if kind == "simde" else ["qemu-aarch64", "-cpu", cpu, build(kind)]


class Runner:
    def __init__(self, name, kind):
        isa, cpu = name.split("@")
        self.requests = 0
        self.process = subprocess.Popen(
            [*command(kind, cpu), isa], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        atexit.register(self.process.communicate)

    def run(self, program, arrays, settings, encodes=False):
        """Returns (status, the value at fault), and copies back the arrays that changed."""
        steps, bindings, arena_bytes = program.dump()
        sizes = len(steps), len(bindings), arena_bytes, len(arrays)
        threads = settings.threads or _fastq4.threads()
        message = [struct.pack("7q", encodes, threads, settings.strategy, *sizes), steps, bindings]
        sent = []
        for array in arrays:
            low, high = bounds(array)
            sent.append(
                (address_of(array) + low, ctypes.string_at(address_of(array) + low, high - low))
            )
            message += [struct.pack("2q", low, high), sent[-1][1]]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        self.requests += 1

        reply = self.process.stdout.read(16)
        assert len(reply) == 16, f"the runner died with status {self.process.wait()}"
        for address, before in sent:
            after = self.process.stdout.read(len(before))
            if after != before:
                ctypes.memmove(address, after, len(after))
        return struct.unpack("2q", reply)


_runners = {}


def _as_program(step):
    pattern, arrays = single_step.separate_arrays(step)
    return _dispatch.Program([pattern], single_step.locate, 0).native, arrays


def take_over(name, monkeypatch, kind=None):
    """Until the test ends, the emulated set does all native work but that of `isa="scalar"`,
    and of formats outside its sample."""
    key = name, kind or EMULATED[name]
    if key not in _runners or _runners[key].process.poll() is not None:
        _runners[key] = Runner(*key)
    runner, run_on_cpu, encode = _runners[key], _dispatch._run_on_cpu, _fastq4.encode

    def run_there(function, settings, native, *arguments):
        if settings.isa == 0:
            return run_on_cpu(function, settings, native, *arguments)
        work = _as_program(arguments[1]) if native is _fastq4.run else (native.__self__, *arguments)
        status, _ = runner.run(*work, settings)
        if status == _NOT_IN_SAMPLE:
            return run_on_cpu(function, settings, native, *arguments)
        assert status == 0

    def encode_there(matrix, floats, settings):
        if settings.isa == 0:
            return encode(matrix, floats, settings)
        carrier = Dequantize(matrix, None, matrix.rows, 1.0, floats)
        status, row = runner.run(*_as_program(carrier), settings, encodes=True)
        if status == _NOT_IN_SAMPLE:
            return encode(matrix, floats, settings)
        if status == _UNQUANTIZABLE:
            raise OverflowError(row)
        assert status == 0

    monkeypatch.setattr(_dispatch, "_run_on_cpu", run_there)
    monkeypatch.setattr(_fastq4, "encode", encode_there)
    monkeypatch.setattr(_fastq4, "plain_matvec", lambda *_: None)
    return runner
