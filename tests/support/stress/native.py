"""Builds the C harnesses on first use, with a sanitized copy of the library where they need one."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, builds
from support.sampling import EVERYTHING

HERE = Path(__file__).parent
SOURCES = ROOT / "csrc"
CLANG = "clang-19"

# Compiling kernels is nearly all of the cost. All formats share one kernel source, and these
# are one of each kind that the runtime treats differently.
_FEW_FORMATS = ["q4_0", "affine4", "i2_s", "f32", "bf16", "f64"]
_COMMON = "-std=gnu11 -O0 -g1 -gdwarf-4 -w -ffp-contract=off -pthread"
_ADDRESS = "-fsanitize=address -fsanitize-address-use-after-return=never"
_FUZZED = f"{_ADDRESS} -fsanitize=undefined,fuzzer -fno-sanitize-recover=all"
_FLAGS = {  # (for the kernels, for the other sources, for linking)
    "races": ("-fsanitize=thread", "-fsanitize=thread", "-Wl,--wrap=fq_pool_run"),
    "fuzz_api": (_ADDRESS, _FUZZED, ""),
}
_RULES = f"""
rule compile
  command = {CLANG} {_COMMON} $flags -I. -Icsrc -Icsrc/include -MD -MF $out.d -c $in -o $out
  depfile = $out.d
rule link
  command = {CLANG} {_COMMON} $flags $in -lm -o $out
"""


def _require(*programs):
    if sys.platform != "linux" or not all(map(shutil.which, programs)):
        pytest.skip(f"needs Linux with {' and '.join(programs)}: see .ci/setup.sh")


def _write_if_changed(path, text):
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def _build_file(name, formats):
    kernel_flags, flags, link_flags = _FLAGS[name]
    kernel_flags += " -DFQ_ISA=scalar"
    isas = re.findall(r"^FQ_\w+\((\w+)", (SOURCES / "runtime" / "isas.def").read_text(), re.M)
    for isa in sorted(set(isas)):
        table = "'&fq_kernels_scalar_common'" if isa == "scalar" else "NULL"
        flags += f" -DFQ_KERNELS_OF_{isa}={table}"
    flags += """ -DFQ_VERSION='"sanitized"'"""

    units = {part: (f"csrc/cpu/{part}_kernels.c", kernel_flags) for part in ("common", "tiled")}
    for format in formats:
        units[format] = ("csrc/cpu/format_kernels.c", f"{kernel_flags} -DFQ_FORMAT_NAME={format}")
    patterns = ("api/*.c", "runtime/**/*.c", "system/posix*.c")
    for path in sorted(path for pattern in patterns for path in SOURCES.glob(pattern)):
        source = path.relative_to(ROOT)
        units[source.with_suffix("")] = (source, flags)
    units[name] = (f"stress/{name}.c", flags)

    lines = [f"build o/{u}.o: compile {path}\n  flags = {own}" for u, (path, own) in units.items()]
    objects = " ".join(f"o/{unit}.o" for unit in units)
    return "\n".join(
        [_RULES, *lines, f"build {name}: link {objects}\n  flags = {flags} {link_flags}\n"]
    )


def sanitized(name):
    """Builds <name>.c with a sanitized C API, runtime and scalar kernels, and returns its path."""
    _require(CLANG, "ninja")
    every = re.findall(r"^FQ_FORMAT\((\w+)\)", (SOURCES / "formats/formats.def").read_text(), re.M)
    formats = every if EVERYTHING else _FEW_FORMATS
    folder = builds.CACHE / f"{name}-{builds.digest(HERE, formats)}"
    with builds.locked(folder):
        if not folder.exists():
            folder.mkdir()
            (folder / "csrc").symlink_to(SOURCES)
            (folder / "stress").symlink_to(HERE)
        listed = "".join(f"FQ_FORMAT({format})\n" for format in formats)
        _write_if_changed(folder / "formats" / "formats.def", listed)
        _write_if_changed(folder / "build.ninja", _build_file(name, formats))
        builds.run("ninja", "-C", folder)
    return folder / name


def plain(name, folder):
    """Builds <name>.c, which loads the installed library with dlopen, and returns its path."""
    _require("cc")
    source, include = HERE / f"{name}.c", SOURCES / "include"
    builds.run("cc", "-Wall", "-pthread", "-I", include, source, "-ldl", "-o", folder / name)
    return folder / name
