"""Which instruction sets are built and detected. `pytest -m cross` also runs every test that takes
the `isa` fixture on the emulated ones."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastq4
from fastq4 import _fastq4
from fastq4.testing import cases
from support import ROOT
from support.cross import runner
from support.sampling import EVERYTHING

NEEDS = {
    "avx2": "avx2 fma f16c",
    "avxvnni": "avx2 fma f16c avx_vnni",
    "avx512vnni": "avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni",
    "neon": "asimd",
    "dotprod": "asimddp",
    "i8mm": "asimddp i8mm",
}


@pytest.fixture
def tools():
    if runner.missing():
        pytest.skip(runner.missing())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_the_system():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    detected = {name for name, _, cpu_has in _fastq4.isas() if cpu_has}
    assert detected == {"scalar"} | {
        name for name in NEEDS if flags.issuperset(NEEDS[name].split())
    }


def test_a_set_that_is_not_usable_raises():
    for name in NEEDS.keys() - fastq4.info()["isas"]:
        with pytest.raises(ValueError, match=f"'{name}', but this (CPU|build)"):
            fastq4.configure(isa=name)


@pytest.mark.cross
@pytest.mark.parametrize(
    ("cpu", "sets"),
    [("cortex-a53", "neon"), ("neoverse-n1", "neon dotprod"), ("max", "neon dotprod i8mm")],
)
def test_detection_on_arm(cpu, sets, tools):
    listed = subprocess.run(runner.command("arm", cpu), capture_output=True, text=True, check=True)
    assert listed.stdout.split() == sets.split()


@pytest.mark.cross
def test_the_emulated_set_does_the_work_and_traps_on_an_older_cpu(tools, monkeypatch, normal):
    w = fastq4.quantize(normal(32, 64))
    emulated = runner.take_over("dotprod@neoverse-n1", monkeypatch)
    before = emulated.requests
    assert np.isfinite(w @ normal(64)).all() and emulated.requests == before + 1
    runner.take_over("dotprod@cortex-a53", monkeypatch, "arm")
    with pytest.raises(AssertionError, match="the runner died with status -4"):
        w @ normal(64)


if EVERYTHING:

    @pytest.mark.cross
    @pytest.mark.parametrize("name", [name for name in runner.EMULATED if "simde" not in name])
    def test_arm_as_clang_builds_it(name, tools, monkeypatch):
        runner.take_over(name, monkeypatch, "arm-clang")
        for case in [variant for one in cases() for variant in one.variants()][::7]:
            case.verify(case.call())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_a_compiler_that_lacks_a_set_leaves_it_out(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    compiler = tmp_path / "old-cc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavxvnni*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.18)\nproject(a C)\ninclude("{ROOT}/cmake/core.cmake")\n'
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
