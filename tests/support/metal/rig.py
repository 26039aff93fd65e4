"""Builds and loads the Metal extension module for Linux, and configures the double behind it.

With GCC's libasan preloaded, the host, the double and the shaders are built with ASan and UBSan.
"""

import contextlib
import ctypes
import functools
import importlib.util
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np

from support import builds

from . import shaders
from .compiler import CLANG, HERE, SANITIZER_FLAGS

OUT_OF_MEMORY = 8

DEFAULTS = {
    "name": "fastq4 emulated device",
    "default_device": True,  # MTLCreateSystemDefaultDevice finds it
    "listed_device": True,  # MTLCopyAllDevices finds it
    "simd_groups": True,
    "simd_width": 32,  # this and max_threads are read when a pipeline is created
    "max_threads": 1024,
    "max_buffer_bytes": 4 << 30,
    "memory_bytes": 8 << 30,  # the limit on all buffers together, no-copy ones included
    "working_set_bytes": 8 << 30,
    "residency_sets": True,
    "refuses_no_copy": False,
    "fails_compile": False,
    "fails_pipeline": False,
    "fails_commands": 0,  # an MTLCommandBufferError, such as OUT_OF_MEMORY
    "ignored_barrier": 0,  # the barrier that brings the counter "barriers" to this has no effect
    "reversed_order": False,  # runs threadgroups, simdgroups and lanes from last to first
    "flushes_subnormals": False,  # in float arithmetic, which Metal allows
}
# The double's counters: of what exists now, and of events since the last reset.
LIVE_COUNTERS = ["live_objects", "live_buffers", "resident_buffers"]
EVENT_COUNTERS = [
    "buffers_made",  # no-copy ones included
    "no_copy_buffers_made",
    "libraries_compiled",
    "pipelines_made",
    "command_buffers",
    "unfinished_command_buffers",  # committed, and not yet waited for
    "overlapping_command_buffers",  # those that were still to run when the next was committed
    "dispatches",
    "threads",  # of all dispatches
    "barriers",
    "state_changes",  # calls that set a pipeline, a buffer or arguments
    "repeated_state",  # those of them that changed nothing
]


@functools.cache
def missing():
    """Why the rig cannot run here, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the Metal emulator needs x86-64 Linux"
    if "avx2" not in Path("/proc/cpuinfo").read_text().split():
        return "the Metal emulator needs AVX2"
    absent = [tool for tool in (CLANG, "cmake", "ninja") if not shutil.which(tool)]
    if not importlib.util.find_spec("pybind11"):
        absent.append("pybind11")
    return f"the Metal emulator needs {', '.join(absent)}: see .ci/setup.sh" if absent else None


@functools.cache
def load():
    """Returns the module that on a Mac is fastq4._metal."""
    double.library  # noqa: B018 (the double must be loaded and configured first)
    path = build() / f"_metal{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = importlib.util.spec_from_file_location("metal._metal", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def build():
    """Brings the libraries up to date, and returns their folder."""
    import pybind11

    ubsan = builds.run("cc", "-print-file-name=libubsan.so").strip() if builds.SANITIZED else ""
    options = [
        f"-DCMAKE_C_COMPILER={shutil.which(CLANG.replace('++', ''))}",
        f"-DCMAKE_CXX_COMPILER={shutil.which(CLANG)}",
        f"-DCMAKE_OBJCXX_COMPILER={shutil.which(CLANG)}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DSANITIZER_FLAGS={';'.join(SANITIZER_FLAGS)}",
        f"-DSANITIZER_LIBRARIES={ubsan}",
    ]
    return builds.cmake_project("metal", HERE, options)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_void_p)
def _compile(source, result):
    try:
        text, compiled = shaders.compile_library(source.decode(), double.traced), True
    except Exception as error:  # an exception cannot propagate through the native caller
        text, compiled = error, False
    double.library.double_reply(ctypes.c_void_p(result), str(text).encode())
    return compiled


class Double:
    """Sets the double's limits and injected faults, and reads its counters and API violations."""

    traced = ()  # the kernels whose loads `loads` sees. Set it before the device compiles them.

    @functools.cached_property
    def library(self):
        # RTLD_GLOBAL, because compiled shaders call the emulator, which is in this library.
        library = ctypes.CDLL(str(build() / "libmetal_double.so"), ctypes.RTLD_GLOBAL)
        library.double_count.restype = ctypes.c_long
        library.double_take_violation.restype = ctypes.c_char_p
        library.double_set_compiler(_compile)
        _apply(library, DEFAULTS)
        return library

    def configure(self, **settings):
        """Overrides some of the settings in DEFAULTS."""
        if unknown := settings.keys() - DEFAULTS.keys():
            raise TypeError(f"the double has no setting {', '.join(sorted(unknown))}")
        if settings.get("simd_width", 32) not in (1, 2, 4, 8, 16, 32, 64):
            raise ValueError("simd_width must be a power of two, up to 64")
        _apply(self.library, settings)

    def reset(self):
        """Restores DEFAULTS and zeroes EVENT_COUNTERS. Unread violations are kept."""
        self.configure(**DEFAULTS)
        self.traced = ()
        for name in EVENT_COUNTERS:
            self._count(name, -self._count(name))

    def counters(self):
        return {name: self._count(name) for name in LIVE_COUNTERS + EVENT_COUNTERS}

    def loads(self, array, function):
        """Calls `function`, and returns how often kernels loaded each byte of `array` in place."""
        counts = np.zeros(array.nbytes, np.uint32)
        arguments = array.ctypes.data, array.nbytes, counts.ctypes.data
        self.library.double_watch(*map(ctypes.c_ulong, arguments))
        try:
            function()
        finally:
            self.library.double_watch(*map(ctypes.c_ulong, (0, 0, 0)))
        return counts

    def violations(self):
        """Returns and clears the recorded misuses of Metal. Each also fails its command buffer."""
        return [text.decode() for text in iter(self.library.double_take_violation, None)]

    @contextlib.contextmanager
    def checked(self, **settings):
        """For a fixture: applies the settings, and fails at the end if there was a violation."""
        self.reset()
        self.configure(**settings)
        try:
            yield self
        finally:
            self.reset()
            violations = self.violations()
        assert not violations, "\n".join(violations)

    def _count(self, name, change=0):
        return self.library.double_count(name.encode(), ctypes.c_long(change))


def _apply(library, settings):
    for name, value in settings.items():
        if name == "name":
            library.double_set_name(value.encode())
        else:
            library.double_set(name.encode(), ctypes.c_long(value))


double = Double()
