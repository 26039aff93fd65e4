"""The C API gives exactly the Python package's results, and its errors name the bad argument."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest

import fastq4
from fastq4.testing import weights_like
from support import TESTS, c_api
from support.c_api import BAD_ARGUMENT, OK, UNQUANTIZABLE, Storage, c, floats
from support.systems import compiler

HEADER = Path(fastq4.get_include()) / "fastq4.h"


@pytest.fixture
def make():
    """Calls a C function that creates a tensor. Returns the tensor, and frees it after the test."""
    tensors = []

    def call(function, *arguments):
        tensors.append(c_void_p())
        assert function(*arguments, tensors[-1]) == OK, c.last_error()
        return tensors[-1]

    yield call
    for tensor in tensors:
        c.free(tensor)


def describe(tensor):
    storage = Storage()
    assert c.describe(tensor, storage) == OK
    return storage


def assert_same_results(tensor, w, normal):
    rows, cols = w.shape
    for vectors in (0, 1, 5, 40):
        x, a = normal(vectors, cols), normal(vectors, rows)
        y, z = normal(vectors, rows), normal(vectors, cols)
        for code, precision in enumerate(("fast", "float32", "fastest")):
            assert c.matvec(tensor, *floats(x), *floats(y), code) == OK
            np.testing.assert_array_equal(y, fastq4.q4_matvec(w, x, precision=precision))
        assert c.vecmat(tensor, *floats(a), *floats(z)) == OK
        np.testing.assert_array_equal(z, fastq4.q4_vecmat(a, w))
    decoded = normal(rows - 19, cols)
    assert c.dequantize(tensor, 19, *floats(decoded)) == OK
    np.testing.assert_array_equal(decoded, fastq4.dequantize(w)[19:])


def test_versions_and_formats():
    assert c.version().decode() == fastq4.__version__
    assert f"#define FASTQ4_API_VERSION {c.api_version()}\n" in HEADER.read_text()
    names = [c.format_name(index) for index in range(-1, len(fastq4.formats(readable=True)) + 1)]
    assert names == [None, *(name.encode() for name in fastq4.formats(readable=True)), None]
    weights, size = c_int(), c_int()
    assert (c.format_block(b"IQ4_XS", weights, size), weights.value, size.value) == (OK, 256, 136)


def test_each_format_matches_python(format, make, normal):
    values = normal(37, 512) / 64  # small enough for nvfp4 to get a factor
    w = weights_like(values, format)
    if format in fastq4.formats():
        tensor = make(c.quantize, format.encode(), 0, *floats(values), 512)
    else:
        assert c.quantize(format.encode(), 0, *floats(values), 512, c_void_p()) == BAD_ARGUMENT
        assert c.last_error().endswith(f"{format} can be read, but not written".encode())
        tensor = make(c.view, Storage(format.encode(), 37, 512, w.data.ctypes.data, w.nbytes))
    stored = describe(tensor)
    trailer = w.scales.tobytes().ljust(32, b"\0") if format == "i2_s" else b""
    assert (stored.format.decode(), stored.rows, stored.cols) == (format, 37, 512)
    assert ctypes.string_at(stored.data, stored.data_bytes) == w.data.tobytes() + trailer
    if w.scales is not None and not trailer:
        assert ctypes.string_at(stored.scales, stored.scale_bytes) == w.scales.tobytes()
    if w.biases is not None:
        assert ctypes.string_at(stored.biases, stored.scale_bytes) == w.biases.tobytes()

    view = make(c.view, stored)
    assert describe(view).data == stored.data
    assert_same_results(view, w, normal)
    packed = make(c.pack, make(c.pack, view))
    assert (describe(packed).rows, describe(packed).data) == (37, None)
    assert_same_results(packed, w.pack(), normal)


def test_ternary_weights_are_kept(make, rng):
    values, decoded = rng.integers(-1, 2, (3, 128)).astype("f4") / 4, np.empty((3, 128), "f4")
    assert (
        c.dequantize(make(c.quantize, b"i2_s", 0, *floats(values), 128), 0, *floats(decoded)) == 0
    )
    np.testing.assert_array_equal(decoded, values)


def affine_storage(w, **changes):
    arrays = {name: getattr(w, name).ctypes.data for name in ("data", "scales", "biases")}
    sizes = {"data_bytes": w.data.nbytes, "scale_bytes": w.scales.nbytes, "group_size": 32}
    fields = {"format": b"affine4", "rows": 20, "cols": 64, "scale_format": b"f16"}
    return Storage(**arrays | sizes | fields | changes)


AFFINE = fastq4.quantize(np.arange(1280, dtype="f2").reshape(20, 64), "affine4", group_size=32)


def test_a_view_of_mlx_arrays(make, normal):
    assert_same_results(make(c.view, affine_storage(AFFINE)), AFFINE, normal)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": None}, "format is null"),
        ({"format": b"f64"}, "unknown format 'f64'"),
        ({"format": b"q4_0"}, "are for the affine formats, not q4_0"),
        ({"rows": 0}, "cannot have 0 rows of 64"),
        ({"rows": 2**62}, f"cannot have {2**62} rows"),
        ({"cols": 48}, "multiple of 32 columns, but there are 48"),
        ({"data": None}, "data is null"),
        ({"data_bytes": 639}, "data has 639 bytes, but affine4 of 20 x 64 has 640"),
        ({"group_size": 16}, "32, 64 or 128, not 16"),
        ({"scale_format": b"f8"}, "f32, f16 or bf16, not 'f8'"),
        ({"scale_format": b"f32"}, "scale_bytes is 80, but must be 160"),
        ({"reserved": (0, 0, 0, 1)}, "reserved must be zero"),
        ({"biases": None}, "affine4 needs scales and biases"),
        ({"format": b"nf4"}, "nf4 needs scales and no biases"),
        ({"format": b"nf4", "biases": None}, "scale_format must be f32 for nf4"),
    ],
)
def test_a_bad_view(changes, message):
    tensor = c_void_p(1)
    assert c.view(affine_storage(AFFINE, **changes), tensor) == BAD_ARGUMENT
    assert re.match(f"fastq4_view: .*{message}", c.last_error().decode()) and not tensor


def test_bad_arrays_leave_the_result_unwritten(make):
    w, memory = make(c.view, affine_storage(AFFINE)), np.ones(200, "f4")
    x, y = memory.ctypes.data, memory[100:].ctypes.data
    calls = {
        "w is null": (c.matvec, None, x, 64, y, 20, 0),
        "x is null": (c.matvec, w, None, 64, y, 20, 0),
        "y is not aligned": (c.matvec, w, x, 64, y + 1, 20, 0),
        "x has 63 floats, but w needs a multiple of 64": (c.matvec, w, x, 63, y, 20, 0),
        "y has 21 floats, but the result has 1 x 20": (c.matvec, w, x, 64, y, 21, 0),
        f"x cannot have {2**63} floats": (c.matvec, w, x, 2**63, y, 0, 0),
        "unknown precision 3": (c.matvec, w, x, 64, y, 20, 3),
        "y overlaps a": (c.vecmat, w, y + 252, 20, y, 64),
        "y overlaps w": (c.vecmat, w, x, 20, AFFINE.data.ctypes.data, 64),
        "y takes 1 rows from row 20, but w has 20 rows": (c.dequantize, w, 20, y, 64),
        "from row -1": (c.dequantize, w, -1, y, 64),
        "not a multiple of the 64 columns": (c.dequantize, w, 0, y, 65),
        "not a multiple of the 32 columns": (c.quantize, b"q4_0", 0, x, 33, 32, c_void_p()),
        "group_size is for the affine": (c.quantize, b"q4_0", 32, x, 32, 32, c_void_p()),
        "threads must be 0 to 1024, not -1": (c.set_threads, -1),
    }
    for message, (function, *arguments) in calls.items():
        assert function(*arguments) == BAD_ARGUMENT
        assert re.match(f"{function.__name__}: .*{message}", c.last_error().decode())
    assert (memory == 1).all()


def test_each_thread_has_its_own_last_error(writable_format):
    values, tensor = np.ones((4, 256), "f4"), c_void_p(1)
    values[2, 9] = np.nan
    assert c.quantize(writable_format.encode(), 0, *floats(values), 256, tensor) == UNQUANTIZABLE
    other = threading.Thread(target=c.set_threads, args=[-1])
    other.start(), other.join()
    assert c.last_error().startswith(b"fastq4_quantize: row 2 holds NaN") and not tensor


def test_c_and_python_share_one_thread_count():
    threads, isa = c_int(), c_char_p()
    try:
        assert c.set_threads(5) == OK and fastq4.info()["threads"] == 5
        fastq4.configure(threads=7)
        assert c.get_threads(threads) == OK and threads.value == 7
    finally:
        fastq4.configure(threads=None)
    assert c.get_isa(isa) == OK and isa.value.decode() == fastq4.info()["isa"]


@pytest.mark.parametrize(
    ("value", "printed"), [(" Scalar", "0 b'scalar'"), ("sse9", "1 None.*FASTQ4_ISA is 'sse9'")]
)
def test_the_instruction_set_variable(value, printed, run_python):
    script = "from support.c_api import *; i = c_char_p()\n"
    script += "print(c.get_isa(i), i.value, c.last_error())"
    variables = {"FASTQ4_ISA": value, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    assert re.match(printed, run_python(script, **variables))


@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"),
    reason="needs glibc on x86-64",
)
def test_the_callers_rounding_mode_and_traps_change_nothing(run_python):
    script = """
        from ctypes import CDLL, c_void_p, create_string_buffer
        from support.c_api import UNQUANTIZABLE, c, floats
        libm, UPWARD, TRAPS = CDLL("libm.so.6"), 0x800, 0x0D  # invalid, divide by zero, overflow
        values = np.random.default_rng(0).normal(size=(512, 512)).astype("f4")
        x, bad = values[:8].copy(), np.full(128, np.nan, "f4")
        x[1], x[2, 0] = 0, np.inf

        def compute():
            y, w = np.empty((2, 8, 512), "f4"), c_void_p()
            for format, part in zip((b"q4_0", b"i2_s"), y):
                assert c.quantize(format, 0, *floats(bad), 128, w) == UNQUANTIZABLE
                assert c.quantize(format, 0, *floats(values), 512, w) == 0
                assert c.matvec(w, *floats(x), *floats(part), 0) == 0
            return y.tobytes()

        expected = compute()
        libm.fesetround(UPWARD), libm.feenableexcept(TRAPS)
        same, after = compute() == expected, create_string_buffer(8)
        libm.fegetmode(after), libm.fedisableexcept(TRAPS)
        mxcsr = int.from_bytes(after[4:], "little")
        print(same, hex(mxcsr >> 3 & 0xC00), hex(~mxcsr >> 7 & 0x3F))
    """
    path = os.pathsep.join([str(TESTS), *sys.path])
    assert run_python(script, PYTHONPATH=path, FASTQ4_THREADS="2") == "True 0x800 0xd"


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="needs GNU nm")
def test_only_our_symbols_are_exported():
    def exported(path):
        command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", path]
        return set(subprocess.check_output(command, text=True).split())

    declared = set(re.findall(r"FASTQ4_API [^(]*\b(fastq4_\w+)\(", HEADER.read_text()))
    assert declared == c_api.NAMES == exported(c_api.PATH) - {"fastq4_internals"}
    assert exported(fastq4._fastq4.__file__) == {"PyInit__fastq4"}


@pytest.mark.parametrize(("driver", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_compiles_alone(driver, standard, tmp_path):
    flags = [
        "-c",
        "-o",
        tmp_path / "header.o",
        "-pedantic",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-std={standard}",
    ]
    subprocess.run([*compiler(driver), *flags, "-x", standard[:-2], HEADER], check=True)
