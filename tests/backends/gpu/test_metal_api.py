"""What can be checked about macOS without it: the stand-in headers, and compiling for arm64."""

import json
import platform
import re
import shlex
import shutil
import struct
import sys
import sysconfig
from pathlib import Path

import pytest

from fastq4 import _fastq4
from fastq4._backends.gpu import forks
from support import ROOT, builds
from support.metal import api, compiler
from support.sampling import EVERYTHING

# ---- The stand-in headers against Apple's ----


@pytest.fixture(scope="module")
def published():
    if not shutil.which(compiler.CLANG):
        pytest.skip(f"reading the headers needs {compiler.CLANG}")
    return api.Published(api.download())


@pytest.fixture
def header():
    return (compiler.HERE / "include/Metal/Metal.h").read_text()


def problems(header, published):
    return {name: problem for name, problem in api.compare(header, published).items() if problem}


@pytest.mark.download
def test_the_stand_ins_are_as_apple_publishes(published, header):
    assert problems(header, published) == {}


@pytest.mark.download
def test_every_declaration_is_compared(published, header):
    text = header + (compiler.HERE / "include/Foundation/Foundation.h").read_text()
    kinds = [r"^[-+] \(", r"^@property", r"^@property\(nonatomic", r"^  MTL\w+ = ", r"\w\(void\)"]
    declared = sum(len(re.findall(kind, text, re.MULTILINE)) for kind in kinds)
    assert len(api.compare(header, published)) == declared - len(api.UNLISTED)


@pytest.mark.download
@pytest.mark.parametrize(
    ("right", "wrong", "name"),
    [
        ("waitUntilCompleted", "waitUntilDone", "MTLCommandBuffer waitUntilDone"),
        ("(void)waitUntilCompleted", "(void)endEncoding", "MTLCommandBuffer endEncoding"),
        ("NSUInteger maxBufferLength", "int maxBufferLength", "MTLDevice maxBufferLength"),
        ("(MTLGPUFamily)family", "(NSUInteger)family", "MTLDevice supportsFamily:"),
        ("(id<MTLFunction>)new", "(id<MTLBuffer>)new", "MTLLibrary newFunctionWithName:"),
        ("Apple7 = 1007", "Apple7 = 1008", "MTLGPUFamilyApple7"),
        ("StatusError", "StatusFailed", "MTLCommandBufferStatusFailed"),
        ("Version : NSUInteger", "Version : NSInteger", "MTLLanguageVersion2_3"),
        ("CopyAllDevices", "ListDevices", "MTLListDevices"),
        ("Devices(void) __attribute__((ns_returns_retained))", "Devices()", "MTLCopyAllDevices"),
    ],
)
def test_a_planted_mistake_is_caught(published, header, right, wrong, name):
    assert list(problems(header.replace(right, wrong), published)) == [name]


# ---- Compiling for arm64 macOS, with Apple's C library but the stand-in frameworks ----

# `pytest -m cross` compiles every format for Arm with Clang, so here one of each kind is enough.
FORMATS = [name for name, *_ in _fastq4.formats()] if EVERYTHING else ["q4_0", "f16"]
LANGUAGES = ["C", "CXX", "OBJCXX"]
MACHO_ARM64 = struct.pack("<II", 0xFEEDFACF, 0x0100000C)


def write_compiler(folder, driver):
    script = folder / driver
    command = [sys.executable, "-m", "ziglang", driver, "-target", "aarch64-macos.13.0", "-g0"]
    arguments = '"${@/-march=armv8.2-a/-mcpu=generic+v8_2a}"'  # as Zig spells it
    script.write_text(f"#!/bin/bash\nexec {shlex.join(command)} {arguments}\n")
    script.chmod(0o755)
    return script


def copy_python_headers(folder):
    """This Python's. Debian's pyconfig.h knows only Debian's targets, so the real one goes in."""
    original = Path(sysconfig.get_path("include"))
    copy = shutil.copytree(original, folder / "python")
    for config in original.parent.glob(f"{platform.machine()}-*/{original.name}/pyconfig.h"):
        shutil.copy(config, copy)
    return copy


@pytest.fixture(scope="module")
def mac_build(tmp_path_factory):
    """The project's own CMake build, configured for a Mac. With no frameworks, it cannot link."""
    pytest.importorskip("ziglang")
    pybind11 = pytest.importorskip("pybind11")
    if sys.platform != "linux" or not (shutil.which("cmake") and shutil.which("ninja")):
        pytest.skip("compiling for macOS needs Linux, cmake and ninja")
    folder = tmp_path_factory.mktemp("macos")
    settings = {
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "CMAKE_INSTALL_NAME_TOOL": shutil.which("false"),
        "CMAKE_CROSSCOMPILING_EMULATOR": shutil.which("env"),  # this Python runs as it is
        "CMAKE_C_COMPILER": write_compiler(folder, "cc"),
        "CMAKE_CXX_COMPILER": write_compiler(folder, "c++"),
        "CMAKE_OBJCXX_COMPILER": folder / "c++",
        "CMAKE_OBJCXX_FLAGS": f"-I{compiler.HERE / 'include'}",
        **{f"CMAKE_{language}_COMPILER_ID_FLAGS_ALWAYS": "-c" for language in LANGUAGES},
        "FASTQ4_WERROR": "ON",
        "SKBUILD": "2",
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": copy_python_headers(folder),
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    builds.run("cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *options)
    return folder


def compile_matching(build, pattern):
    """Compiles each object whose command line has the pattern."""
    commands = json.loads((build / "compile_commands.json").read_text())
    objects = [build / each["output"] for each in commands if re.search(pattern, each["command"])]
    assert objects
    builds.run("ninja", "-C", build, *(path.relative_to(build) for path in objects))
    assert all(path.read_bytes().startswith(MACHO_ARM64) for path in objects)


@pytest.mark.cross
@pytest.mark.parametrize(
    "part", ["metal", "api", "runtime", *["bindings", "cpu/common_kernels"] * EVERYTHING]
)
def test_it_compiles_for_macos(mac_build, part):
    compile_matching(mac_build, f"-c .*/csrc/{part}")


@pytest.mark.cross
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_compiles_for_macos(mac_build, name):
    compile_matching(mac_build, f"-DFQ_FORMAT_NAME={name} ")


@pytest.mark.cross
def test_the_constants_that_detect_a_fork_are_apples(mac_build):
    facts = {
        "PROC_PIDT_SHORTBSDINFO": forks.PROC_PIDT_SHORTBSDINFO,
        "PROC_FLAG_EXEC": forks.PROC_FLAG_EXEC,
        "sizeof(struct proc_bsdshortinfo)": 4 * forks.INFO_WORDS,
        "offsetof(struct proc_bsdshortinfo, pbsi_flags)": 4 * forks.FLAGS_WORD,
    }
    lines = [f"_Static_assert({name} == {value});\n" for name, value in facts.items()]
    source = mac_build / "forks.c"
    source.write_text("#include <libproc.h>\n#include <stddef.h>\n" + "".join(lines))
    builds.run(mac_build / "cc", "-c", source, "-o", mac_build / "forks.o")


@pytest.mark.cross
def test_a_call_that_only_linux_has_is_caught(mac_build):
    source = mac_build / "linux.c"
    source.write_text("#define _GNU_SOURCE\n#include <sched.h>\nint f() { return sched_getcpu(); }")
    with pytest.raises(builds.ToolError, match="sched_getcpu"):
        builds.run(mac_build / "cc", "-c", source, "-o", mac_build / "linux.o")
