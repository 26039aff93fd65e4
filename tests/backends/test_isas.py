"""Building and detecting the instruction sets, and the emulation of those that this CPU lacks."""

import json
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastq4
from fastq4 import _fastq4
from fastq4.testing import cases
from support import ROOT, builds
from support.cross import runner
from support.sampling import EVERYTHING
from support.systems import except_on_windows

# The flags in /proc/cpuinfo that each set needs.
CPU_FLAGS = {
    "avx2": "avx2 fma f16c",
    "avxvnni": "avx2 fma f16c avx_vnni",
    "avx512": "avx2 fma f16c avx512f avx512bw avx512dq avx512vl",
    "avx512vnni": "avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni",
    "neon": "asimd",
    "dotprod": "asimddp",
    "i8mm": "asimddp i8mm",
}


@pytest.fixture
def emulators():
    if runner.missing():
        pytest.skip(runner.missing())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_proc_cpuinfo():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    detected = {name for name, _, cpu_has in _fastq4.isas() if cpu_has}
    assert detected == {"scalar"} | {
        name for name in CPU_FLAGS if flags.issuperset(CPU_FLAGS[name].split())
    }


def test_asking_for_an_unusable_set_raises():
    for name in CPU_FLAGS.keys() - fastq4.info()["isas"]:
        with pytest.raises(ValueError, match=f"'{name}', but this (CPU|build)"):
            fastq4.configure(isa=name)


@pytest.mark.cross
@pytest.mark.parametrize(
    ("cpu", "sets"),
    [
        ("cortex-a53", "neon default=neon"),
        ("neoverse-n1", "neon dotprod default=dotprod"),
        ("max", "neon dotprod i8mm default=i8mm"),
        ("max,midr=0x611f0330", "neon dotprod i8mm default=dotprod"),  # poses as Apple's M2
    ],
)
def test_detection_on_arm(cpu, sets, emulators):
    listed = subprocess.run(
        runner.command("arm-quick", cpu), capture_output=True, text=True, check=True
    )
    assert listed.stdout.split() == sets.split()


@pytest.mark.cross
def test_an_emulated_set_does_the_work_and_traps_on_a_cpu_that_lacks_it(
    emulators, monkeypatch, normal
):
    w = fastq4.quantize(normal(32, 64))
    emulated = runner.take_over("dotprod@neoverse-n1", monkeypatch)
    before = emulated.requests
    assert np.isfinite(w @ normal(64)).all() and emulated.requests == before + 1
    runner.take_over("dotprod@cortex-a53", monkeypatch)
    with pytest.raises(AssertionError, match="the runner died with status -4"):
        w @ normal(64)


@pytest.mark.cross
def test_gcc_accepts_the_arm_kernels(emulators, tmp_path):
    """GCC is stricter about vector types than Clang, which builds the quick runner."""
    options = [*runner.BUILD_OPTIONS["arm-gcc"], "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    builds.run("cmake", "-G", "Ninja", "-S", runner.HERE, "-B", tmp_path, *options)
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    assert len(commands) > len(runner.ARM) * len(fastq4.formats(readable=True))
    for each in commands:  # every set and every format, but not every pair
        if re.search(
            r"FQ_ISA=dotprod|FQ_FORMAT_NAME=q4_0|common_kernels|runtime/", each["command"]
        ):
            builds.run(*shlex.split(each["command"]), "-fsyntax-only")


if EVERYTHING:

    @pytest.mark.cross
    @pytest.mark.parametrize("name", runner.ARM)
    def test_the_arm_sets_as_clang_optimizes_them(name, emulators, monkeypatch):
        runner.take_over(name, monkeypatch, "arm-clang")
        for case in [variant for one in cases() for variant in one.variants()][::7]:
            case.verify(case.call())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_the_build_leaves_out_only_a_set_that_the_compiler_lacks(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    (root := tmp_path / "Mes modèles (2)").symlink_to(ROOT)
    compiler = tmp_path / "old-cc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavxvnni*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.18)\nproject(a C)\ninclude("{root}/cmake/core.cmake")\n'
    )
    options = [
        f"-DCMAKE_C_COMPILER={compiler}",
        "-DFASTQ4_ISAS=avx2,avxvnni",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
    ]
    done = subprocess.run(
        ["cmake", "-S.", "-Bbuild", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "leaving out the avxvnni kernels" in done.stderr, done.stderr
    commands = (tmp_path / "build" / "compile_commands.json").read_text()
    assert "FQ_ISA=avx2" in commands and "FQ_ISA=avxvnni" not in commands
    assert "FQ_KERNELS_OF_avxvnni=NULL" in commands


@except_on_windows("configuring there needs Zig, which pip removes after the build")
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_a_universal_build_for_macos_is_refused(tmp_path):
    options = ["-S", ROOT, "-B", tmp_path, "-DCMAKE_OSX_ARCHITECTURES=arm64;x86_64"]
    with pytest.raises(builds.ToolError, match=r"one\s+architecture"):
        builds.run("cmake", *options)
