"""Tests of the Metal emulator and double: they compute as a GPU would, and catch planted bugs."""

import ctypes
import gc
import os
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import TESTS, builds
from support.metal import rig
from support.systems import needs_fork

pytestmark = pytest.mark.skipif(bool(rig.missing()), reason=str(rig.missing()))

PAGE = 16 << 10
PRELUDE = """
#include <metal_stdlib>
using namespace metal;
struct Planted { uint count, unused; };
#define KERNEL(name) kernel void name(constant Planted &a [[buffer(0)]], \\
    device const float *x [[buffer(1)]], device float *y [[buffer(2)]], \\
    uint i [[thread_position_in_grid]])
#define BARRIER threadgroup_barrier(mem_flags::mem_threadgroup)
"""
KERNELS = """
KERNEL(twice) { if (i < a.count) y[i] = 2 * x[i]; }
KERNEL(sums) { y[i] = simd_sum(x[i]) + simd_max(x[i]) * simd_shuffle_xor(x[i], 5); }
KERNEL(matrices) {
  simdgroup_float8x8 left, right, sum = make_filled_simdgroup_matrix<float, 8, 8>(1.0f);
  simdgroup_load(left, x, 16);
  simdgroup_load(right, x, 16, ulong2(8, 0), true);
  simdgroup_multiply_accumulate(sum, left, right, sum);
  simdgroup_multiply(sum, left, sum);
  simdgroup_store(sum, y);
}
KERNEL(signed_char) { y[i] = float(char(200 + a.unused)); }
KERNEL(with_barrier) { threadgroup float one[1]; if (i == 0) one[0] = 7; BARRIER; y[i] = one[0]; }
KERNEL(no_barrier) { threadgroup float one[1]; if (i == 0) one[0] = 7; y[i] = one[0]; }
KERNEL(barrier_in_one_group) { if (i < 32) BARRIER; }
KERNEL(barrier_in_one_lane) { if (i == 3) BARRIER; }
KERNEL(two_barriers) {
  if (i < 32) BARRIER;
  else BARRIER;
}
KERNEL(sum_in_some_lanes) { if (i % 2) y[i] = simd_sum(x[i]); }
KERNEL(matrix_in_some_lanes) { simdgroup_float8x8 m; if (i % 2) simdgroup_load(m, x); }
KERNEL(matrix_for_each_lane) { simdgroup_float8x8 m; simdgroup_load(m, x + i % 2); }
KERNEL(too_much_memory) { threadgroup float most[8192], more[1]; y[i] = most[i] + more[0]; }
KERNEL(overrun) { y[i + 1] = 0; }
"""


class Gpu:
    """A thin wrapper that compiles and launches a kernel through the real host code."""

    def __init__(self):
        self.host = rig.load()
        [self.properties], self.device = self.host.devices(), self.host.open(0)

    def compile(self, source):
        # The host compiles only its embedded sources, so we pass ours as the macro prefix of one.
        return self.host.compile(
            self.device, "elementwise", f"{PRELUDE}{source}\n#define LANES 1\n"
        )

    def allocate(self, count):
        buffer, address = self.host.allocate(self.device, 4 * count, False)
        return buffer, np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))

    def run(self, kernel, x=range(128), *, groups=1, threads=64, arguments=None, operands=None):
        pipeline, _, _ = self.host.pipeline(self.device, self.compile(KERNELS), kernel, [])
        (x_buffer, x_view), (y_buffer, y) = self.allocate(len(x)), self.allocate(len(x))
        x_view[:] = x
        commands = self.host.Commands()
        arguments = struct.pack("II", len(x), 0) if arguments is None else arguments
        bound = [(place, offset, 4) for place, offset in operands or [(0, 0), (1, 0)]]
        commands.add(pipeline, groups, threads, (True, False, 1), arguments, bound)
        places = [(x_buffer, 0), (y_buffer, 0)]
        self.host.Recording(commands, places, None, None, False).run(self.device)
        return y.copy()


@pytest.fixture
def gpu():
    with rig.double.checked():
        yield Gpu()


@pytest.fixture(params=[False, True], ids=["forward", "reversed"])
def order(request, gpu):
    rig.double.configure(reversed_order=request.param)


def assert_violation(gpu, message, kernel, **launch):
    with pytest.raises(RuntimeError, match=message):
        gpu.run(kernel, **launch)
    [violation] = rig.double.violations()
    assert kernel in violation and message in violation
    assert gpu.run("with_barrier")[63] == 7  # the emulator still works afterwards


# ---- The emulator ----


def test_threads_cover_the_grid_and_unwritten_memory_is_nan(gpu, order):
    y = gpu.run("twice", groups=3, threads=40)
    np.testing.assert_array_equal(y, [*range(0, 240, 2), *[np.nan] * 8])


@pytest.mark.parametrize("width", [16, 32, 64])
def test_simd_operations(gpu, order, rng, width):
    rig.double.configure(simd_width=width)
    x = rng.integers(-99, 99, (128 // width, width))
    expected = x.sum(1)[:, None] + x.max(1)[:, None] * x[:, np.arange(width) ^ 5]
    np.testing.assert_array_equal(gpu.run("sums", x.ravel(), groups=2), expected.ravel())


def test_simdgroup_matrices(gpu, order, rng):
    x = rng.integers(-9, 9, (8, 16))
    left, right = x[:, :8], x[:, 8:].T
    y = gpu.run("matrices", x.ravel(), threads=32)
    np.testing.assert_array_equal(y[:64].reshape(8, 8), left @ (left @ right + 1))


def test_char_is_signed(gpu):
    assert gpu.run("signed_char")[0] == -56


def test_subnormals_can_be_flushed(gpu):
    assert gpu.run("twice", [1e-40])[0] > 0
    rig.double.configure(flushes_subnormals=True)
    assert gpu.run("twice", [1e-40])[0] == 0
    assert np.float32(1e-40) * np.float32(2) > 0  # the mode is restored after the kernel


def test_a_missing_barrier_shows_in_one_order(gpu):
    assert (gpu.run("no_barrier")[:64] == 7).all()
    rig.double.configure(reversed_order=True)
    assert np.isnan(gpu.run("no_barrier")[1:64]).all()
    assert (gpu.run("with_barrier")[:64] == 7).all()


def test_threadgroup_memory_is_poisoned_for_each_group(gpu):
    y = gpu.run("with_barrier", groups=2)
    assert (y[:64] == 7).all() and np.isnan(y[64:]).all()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("barrier_in_one_group", "divergent barrier"),
        ("barrier_in_one_lane", "divergent barrier"),
        ("two_barriers", "divergent barrier"),
        ("sum_in_some_lanes", "divergent SIMD operation"),
        ("matrix_in_some_lanes", "divergent matrix operation"),
        ("matrix_for_each_lane", "divergent matrix operation"),
        ("too_much_memory", "more than 32 KiB"),
    ],
)
def test_divergence_and_excess_threadgroup_memory_are_caught(gpu, order, kernel, message):
    assert_violation(gpu, message, kernel)


@pytest.mark.parametrize(
    ("kernel", "settings", "threads", "message"),
    [
        ("sums", {"simd_groups": False}, 32, "a device that has none"),
        ("matrices", {"simd_groups": False}, 32, "a device that has none"),
        ("sums", {}, 48, "a partial SIMD group"),
        ("matrices", {"simd_width": 16}, 32, "not 32 wide"),
    ],
)
def test_simd_operations_need_whole_simd_groups(gpu, kernel, settings, threads, message):
    rig.double.configure(**settings)
    assert_violation(gpu, message, kernel, threads=threads)


def test_a_write_past_the_end_is_caught():
    script = "import backends.gpu.test_metal_rig as t; t.Gpu().run('overrun', groups=2)"
    done = subprocess.run([sys.executable, "-c", script], cwd=TESTS, capture_output=True, text=True)
    assert (
        "heap-buffer-overflow" if builds.SANITIZED else "past the end of buffer 2"
    ) in done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("KERNEL(k) { threadgroup float *p = y; *p = 0; }", "cannot initialize"),
        ("KERNEL(k) { x[0] = 0; }", "read-only"),
        ("KERNEL(k) { y[min(i, 1)] = 0; }", "ambiguous"),
        ("KERNEL(k) { y[0] = fmax(1, 2); }", "ambiguous"),
        ("KERNEL(k) { double d = x[0]; y[0] = d; }", "double"),
        ("KERNEL(k) { y[0] = as_type<float>(ushort(i)); }", "size"),
        ("KERNEL(k) { float vertex = 0; y[0] = vertex; }", "vertex is a keyword"),
        ("kernel void k(device float *y) {}", "has no attribute"),
        (
            "kernel void k(device float *x [[buffer(1)]], device float *y [[buffer(1)]]) {}",
            "y cannot be buffer 1",
        ),
    ],
)
def test_illegal_metal_does_not_compile(gpu, source, message):
    with pytest.raises(RuntimeError, match=f"(?s)did not compile.*{message}"):
        gpu.compile(source)


# ---- The double ----


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"groups": 0}, "the grid is empty"),
        ({"threads": 0}, "the grid is empty"),
        ({"threads": 1 << 20}, "over the pipeline's limit of 1024"),
        ({"groups": 1 << 30}, "more threads than a uint can number"),
        ({"arguments": bytes(4)}, "buffer 0 has 4 bytes, but the kernel takes 8"),
        ({"operands": [(0, 0)]}, "buffer 2 is not bound"),
        ({"operands": [(0, 2), (1, 0)]}, "buffer 1 has the misaligned offset 2"),
        ({"operands": [(0, 0), (1, 512)]}, "buffer 2 has an offset beyond its end"),
    ],
)
def test_invalid_launches_are_caught(gpu, launch, message):
    assert_violation(gpu, message, "twice", **launch)


@pytest.fixture
def misuse(gpu):
    library = ctypes.CDLL(str(rig.build() / "libmisuse.so"))
    library.completes_without_a_wait.restype = ctypes.c_bool
    return library


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("none", None),
        ("fast math", "fast math is on"),
        ("no language version", "the language version is not 2.3"),
        ("long bytes", "setBytes takes at most 4 KB"),
        ("high index", "a buffer index is over 30"),
        ("offset alone", "an offset was set where no buffer is bound"),
        ("serial barrier", "a serial encoder was given a barrier"),
        ("no pipeline", "a dispatch has no pipeline"),
        ("two encoders", "a command buffer has two encoders open"),
        ("no end", "commit came before endEncoding"),
        ("no commit", "a wait before commit never ends"),
        ("two commits", "commit came twice"),
    ],
)
def test_misuse_of_the_api_is_caught(misuse, mistake, message):
    misuse.misuse(mistake.encode())
    assert next(iter(rig.double.violations()), None) == message


def test_autorelease_needs_a_pool(misuse):
    misuse.misuse_without_pool()
    assert rig.double.violations() == ["NSString was autoreleased outside a pool"]


def test_a_command_buffer_runs_only_when_it_is_waited_for(misuse):
    assert not misuse.completes_without_a_wait()


def test_a_violation_fails_the_test(gpu):
    with pytest.raises(AssertionError, match="0 bytes is empty"), rig.double.checked():
        gpu.host.allocate(gpu.device, 0, False)


def test_no_copy_buffers_are_whole_pages(gpu):
    memory = np.zeros(3 * PAGE, np.uint8)
    page = -memory.ctypes.data % PAGE + memory.ctypes.data
    assert gpu.properties["page_bytes"] == PAGE
    assert gpu.host.wrap(gpu.device, page, PAGE)
    assert not gpu.host.wrap(gpu.device, page + 4096, PAGE)
    assert not gpu.host.wrap(gpu.device, page, 4096)
    assert rig.double.violations() == ["a no-copy buffer is not whole pages"] * 2
    rig.double.configure(refuses_no_copy=True)
    assert not gpu.host.wrap(gpu.device, page, PAGE)
    assert rig.double.counters()["no_copy_buffers_made"] == 1


def test_memory_limits(gpu):
    gc.collect()
    used = gpu.host.allocated_bytes(gpu.device)
    rig.double.configure(memory_bytes=used + 1000, max_buffer_bytes=800)
    buffer, _ = gpu.host.allocate(gpu.device, 800, False)
    assert gpu.host.allocate(gpu.device, 800, False) == (None, 0)
    del buffer
    assert gpu.host.allocate(gpu.device, 800, False)[0]
    assert not rig.double.violations()
    assert gpu.host.allocate(gpu.device, 801, False) == (None, 0)
    assert "over maxBufferLength" in rig.double.violations()[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"default_device": False, "listed_device": False}, "found no device"),
        ({"fails_compile": True}, "shaders did not compile.*injected"),
        ({"fails_pipeline": True}, "kernel did not compile.*injected"),
        ({"fails_commands": True}, "command buffer failed.*injected"),
    ],
)
def test_injected_faults(settings, message):
    with rig.double.checked(**settings), pytest.raises(RuntimeError, match=message):
        Gpu().run("twice")


def test_the_host_describes_the_device(gpu):
    assert gpu.properties["name"] == "fastq4 emulated device"
    assert gpu.properties["has_simd_groups"] and not gpu.properties["is_hardware"]
    rig.double.configure(name="Apple M9", simd_groups=False, default_device=False)
    assert Gpu().properties["is_hardware"] and not Gpu().properties["has_simd_groups"]


def test_counters_and_no_leaks(gpu):
    gc.collect()
    before = rig.double.counters()
    Gpu().run("twice")
    once = dict.fromkeys(
        ["libraries_compiled", "pipelines_made", "command_buffers", "dispatches"], 1
    )
    others = {"buffers_made": 2, "state_changes": 4, "threads": 64}
    assert rig.double.counters() == before | once | others
    _held = gpu.allocate(1)
    assert all(rig.double.counters()[name] == before[name] + 1 for name in rig.LIVE_COUNTERS)


@needs_fork
def test_threads_and_fork(gpu):
    def works(_=None):
        return (Gpu().run("with_barrier", threads=128) == 7).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(works, range(200)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about other tests' threads
        child = os.fork()
    if child == 0:
        try:
            os._exit(0 if works() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
