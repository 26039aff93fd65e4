"""The installed build runs on an x86 CPU that lacks AVX2, and on a system that leaves it off."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

import fastq4
from support import ROOT, c_api
from support.systems import compiler

pytestmark = [
    pytest.mark.slow,
    pytest.mark.emulated,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build"),
]


@pytest.fixture(params=["Nehalem", "Haswell,-xsave"])
def emulate(request, tmp_path):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64 (Debian: qemu-user)")

    def run(*program):
        command = ["qemu-x86_64", "-cpu", request.param, *program]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=170)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def test_the_c_library(emulate, tmp_path):
    source, program = ROOT / "examples" / "c" / "matvec.c", tmp_path / "matvec"
    flags = ["-I", fastq4.get_include(), c_api.PATH, f"-Wl,-rpath,{c_api.PATH.parent}", "-lm"]
    subprocess.run([*compiler("cc"), source, *flags, "-o", program], check=True)
    isa, error = emulate(program).split(" on ")[1].split(": error ")
    assert isa == "scalar" and float(error.rstrip("%")) < 8


# This variable pins NumPy's BLAS to one CPU's kernels, so on an older CPU `import numpy` crashes.
if "OPENBLAS_CORETYPE" not in os.environ:

    def test_the_python_package(emulate):
        script = (
            "import fastq4, fastq4.testing as t\n"
            "for case in t.cases()[::5]:\n"
            "    call = case.call(); case.verify(call)\n"
            "print(*fastq4.info()['isas'])"
        )
        assert emulate(sys.executable, "-c", script) == "scalar"
