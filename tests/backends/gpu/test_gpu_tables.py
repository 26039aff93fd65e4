"""A format or a primitive that a GPU back end lacks stops the build or the import, by name."""

import runpy
import shutil
import subprocess
import sys

import pytest

from fastq4._core import primitives
from support import ROOT

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is missing")


@pytest.fixture
def tree(tmp_path):
    """A copy of what the build reads."""
    for name in ("cmake", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def cmake_errors(*arguments):
    done = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
    return " ".join(done.stderr.split()) if done.returncode else ""


def format_errors(tree):
    return cmake_errors("-P", tree / "cmake/gpu_formats.cmake")


@needs_cmake
def test_a_new_format_fails_the_build_until_each_place_has_it(tree):
    assert format_errors(tree) == ""
    with (tree / "csrc/formats/formats.def").open("a") as listed:
        listed.write("FQ_FORMAT(q4)\n")  # a prefix of other formats' names
    steps = [
        ("q4 has no Metal decoder", "metal/shaders/formats.metal", "struct q4 {};\n"),
        ("q4 has no GLSL decoder", "vulkan/shaders/formats.glsl", "  X(q4, decode_q4, 8, 0, 0)\n"),
        ("run `python csrc/vulkan/compile_shaders.py`", "vulkan/spirv/formats.txt", "q4\n"),
    ]
    for done, (_, path, addition) in enumerate(steps):
        errors = format_errors(tree)
        assert [message in errors for message, *_ in steps] == [i >= done for i in range(3)]
        with (tree / "csrc" / path).open("a") as file:
            file.write(addition)
    assert format_errors(tree) == ""


@needs_cmake
def test_spirv_with_the_formats_in_another_order_fails_the_build(tree):
    replace(tree / "csrc/vulkan/spirv/formats.txt", "q4_0\nq4_1\n", "q4_1\nq4_0\n")
    assert "compiled from another list of formats" in format_errors(tree)


@needs_cmake
@pytest.mark.slow
def test_the_build_that_pip_runs_has_the_check(tree):
    pybind11 = pytest.importorskip("pybind11")
    replace(tree / "csrc/metal/shaders/formats.metal", "struct mxfp4 {", "struct other {")
    options = ["-DSKBUILD=2", "-DFASTQ4_ISAS=scalar", f"-DPython_EXECUTABLE={sys.executable}"]
    options.append(f"-Dpybind11_DIR={pybind11.get_cmake_dir()}")
    assert "mxfp4 has no Metal decoder" in cmake_errors("-S", tree, "-B", tree / "build", *options)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_primitive_without_a_planner_fails_the_import(monkeypatch):
    monkeypatch.setitem(primitives.CODES, type("Softmax", (), {}), len(primitives.CODES))
    with pytest.raises(ImportError, match="the primitive Softmax has no GPU planner"):
        runpy.run_module("fastq4._backends.gpu.program")
