"""Compiles Metal source for this CPU, as C++ for OpenCL, into a library that the emulator runs.

That language rejects some legal Metal: template kernels, structs copied out of `device` or
`constant` memory, `float4 v(...)`, function constants and `[[threadgroup(n)]]`.
"""

import functools
import re
from pathlib import Path

from support import builds
from support.sampling import EVERYTHING

from .compiler import CLANG, HERE, SANITIZER_FLAGS

LANGUAGE_FLAGS = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc"),
    *("-Xclang", "-cl-ext=-all,+cl_khr_fp16"),  # no double, and no generic address space
    *("-march=x86-64-v3", "-fsigned-char", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-Wall", "-Werror", "-Wno-unused-function", "-Wno-pass-failed"),
]
CODEGEN_FLAGS = ["-fPIC", "-fno-sanitize-link-runtime", *SANITIZER_FLAGS]
# Only a few small tests use the other formats, so compiling them takes longer than running them.
RARE_FORMAT = re.compile(r"#define FORMAT (?!(q4_0|q4_k|affine4|f16|f32)\n)")
# These pragmas are removed, because unrolling slows the build and does not change the results.
UNROLL = re.compile(r"#pragma clang loop unroll\(full\)")
# A traced shader reports its loads to emulator/loads.cpp. As on a GPU, its loops are unrolled and
# its functions inlined, so that the compiler can merge repeated loads.
TRACING_FLAGS = [
    *("-O2", "-fPIC", "-fno-vectorize", "-fno-slp-vectorize", "-mllvm", "-inline-threshold=10000"),
    *("-fsanitize-coverage=func,trace-loads", "-fno-sanitize-link-runtime"),
    *(f"-Wl,--wrap=__sanitizer_cov_load{size}" for size in (1, 2, 4, 8, 16)),
]

KERNEL = re.compile(r"\bkernel\s+void\s+(\w+)\s*\(([^{]*)\)\s*\{")
PARAMETER = re.compile(r"\s*(.*?)\s*(\w+)\s*\[\[(\w+)(?:\((\d+)\))?\]\]\s*", re.DOTALL)
ATTRIBUTE = re.compile(r"\[\[[^]]*\]\]")
LINE_MARKER = re.compile(r"^# \d+ .*$", re.MULTILINE)
THREADGROUP_VARIABLES = re.compile(r"\b__local\s+\w+\s+(\w+(?:\[[^]]*\])*(?:,[^;=(){}]*)?);")


def compile_library(source, traced=()):
    """Returns the path of the cached library, or raises ToolError with the compiler's messages.

    If `traced` names any of the source's kernels, the library has only those, and they are traced.
    """
    traced = [kernel for kernel in traced if f"kernel void {kernel}(" in source]
    level = "-O0" if RARE_FORMAT.search(source) and not EVERYTHING else "-O1"
    flags = TRACING_FLAGS if traced else [level, *CODEGEN_FLAGS]
    path = builds.CACHE / "shaders" / f"{builds.digest(source, flags, traced, _toolchain())}.so"
    with builds.locked(path):
        if not path.exists():
            unfinished = path.with_suffix(".part")
            text = _preprocess(source)
            text = _translate(_only(traced, text) if traced else UNROLL.sub("", text))
            builds.run(
                CLANG,
                *LANGUAGE_FLAGS,
                *flags,
                "-shared",
                "-nostdlib++",
                "-",
                "-o",
                unfinished,
                input=text,
            )
            unfinished.rename(path)
    return path


@functools.cache
def _toolchain():
    files = [Path(__file__), HERE / "emulator/calls.h", *HERE.glob("include/metal_*")]
    return builds.run(CLANG, "--version"), [file.read_text() for file in sorted(files)]


def _preprocess(source):
    includes = ["-I", HERE / "include", "-I", HERE]
    named = f'#line 1 "program_source"\n{source}'
    return builds.run(CLANG, *LANGUAGE_FLAGS, *includes, "-E", "-", input=named)


def _only(kernels, text):
    """Removes the other kernels, which would take seconds to unroll."""
    for kernel in reversed([*KERNEL.finditer(text)]):
        depth, end = int(kernel[1] not in kernels), kernel.end()
        while depth:
            depth, end = depth + {"{": 1, "}": -1}.get(text[end], 0), end + 1
        text = text if kernel[1] in kernels else text[: kernel.start()] + text[end:]
    return text


def _translate(text):
    """Replaces Metal's attributes with generated entry points, and keeps the line numbers."""
    entries = [_entry_points(*kernel) for kernel in KERNEL.findall(LINE_MARKER.sub("", text))]
    text = KERNEL.sub(lambda kernel: ATTRIBUTE.sub("", kernel[0]), text)
    text = THREADGROUP_VARIABLES.sub(_register_threadgroup_memory, text)
    return "\n".join([text, '#line 1 "entry_points"', *entries])


def _register_threadgroup_memory(declaration):
    names = re.findall(r"\w+", re.sub(r"\[[^]]*\]", "", declaration[1]))
    calls = (f" emulator::emulator_share(ulong(&{name}), sizeof {name});" for name in names)
    return declaration[0] + "".join(calls)


def _entry_points(kernel, parameters):
    """Generates two functions: one runs a thread of the kernel, and one describes its buffers."""
    arguments, buffers = [], {}
    for parameter in parameters.split(","):
        parts = PARAMETER.fullmatch(parameter)
        if not parts:
            raise builds.ToolError(f"{kernel}: `{parameter.strip()}` has no attribute")
        kind, name, attribute, slot = parts.groups()
        if attribute != "buffer":
            arguments.append(f"place->{attribute}")
            continue
        if slot in buffers or int(slot) > 30:
            raise builds.ToolError(f"{kernel}: {name} cannot be buffer {slot}")
        element = kind[:-1]
        buffers[slot] = f"emulator::describe<{element}>(parameters + {slot});"
        arguments.append(f"{'*' if kind.endswith('&') else ''}({element} *)buffers[{slot}]")
    return f"""
extern "C" void emulator_run_{kernel}(const ulong *buffers, const emulator::Place *place) {{
  {kernel}({", ".join(arguments)});
}}
extern "C" void emulator_describe_{kernel}(emulator::Parameter *parameters) {{
  {" ".join(buffers.values())}
}}"""
