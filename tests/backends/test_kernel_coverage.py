"""Every kernel runs in every format on every target, and gives the right result.

What ran is read from the profiler, and on emulated CPUs also from the runner. What should have run
is read from the product: its formats, primitives, kernel tables and shaders. So a new kernel fails
these tests until a call below reaches it, and a new format is tested without any change here.
"""

import collections
import os
import re

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache, _fastq4
from fastq4._backends.gpu import open_device
from fastq4._core import primitives, settings
from fastq4._core.formats import BY_CODE, Scaling
from fastq4.testing import Reference, weights_like
from support import ROOT
from support.columns import with_columns
from support.cross import runner
from support.gpus import ALL_FORMATS, BACKENDS, FEW_FORMATS
from support.kernels import gpu_kernels
from support.sampling import EVERYTHING

# "f64" is the format of a plain float64 array, which `quantize` does not write.
FORMATS = [name for name, *_ in _fastq4.formats()]
STRATEGIES = [name for name in settings._STRATEGIES if name != "auto"]
BATCHES = (1, 3, 19)  # one for each kernel that the batch size selects, on every target


def kernel_names(function, *arguments):
    with fastq4.profile() as measured:
        function(*arguments)
    assert {kernel.backend for kernel in measured.kernels} == {settings.current().backend}
    return {kernel.name for kernel in measured.kernels}


def check(operation, *arguments, **keywords):
    reference = Reference(rounds=settings.current().backend == "cpu")
    result = getattr(fastq4, operation)(*arguments, **keywords)
    expected = getattr(reference, operation)(*arguments, **keywords)
    np.testing.assert_allclose(result, expected, rtol=2e-5, atol=2e-5, err_msg=operation)
    return result


def encode(values, format):
    """Quantizes, and checks that the bytes are those of the portable encoder."""
    if format == "f64":
        return values.astype(np.float64)
    w = weights_like(values, format)
    with fastq4.options(isa="scalar"):
        np.testing.assert_array_equal(w.data, weights_like(values, format).data)
    return w


def run_weight_kernels(format, normal):
    rows, cols = 37, 512  # two panels and part of a third, and at least two blocks in a row
    values = normal(rows, cols) / cols**0.5
    matrix, stack = encode(values, format), encode(values[:34].reshape(2, 17, cols), format)
    x, a = normal(max(BATCHES), cols), normal(max(BATCHES), rows)
    results = collections.defaultdict(list)
    for packed in [False] if format == "f64" else [False, True]:
        w, experts = (matrix.pack(), stack.pack()) if packed else (matrix, stack)
        for batch in BATCHES:
            for precision in ("fast", "float32"):
                results[precision].append(check("q4_matvec", w, x[:batch], precision=precision))
            results["vecmat"].append(check("q4_vecmat", a[:batch], w))
        for strategy in STRATEGIES:
            with fastq4.options(strategy=strategy):
                results["fast"].append(check("q4_matvec", w, x[:3]))
        check("q4_matvec", w, Reference().quantize_q8(normal(3, cols)))
        for ids in ([[1, 0]], [[1, 0], [0, 1]], [[1], [0], [1]] * 11):
            check("q4_matvec", experts, normal(len(ids), 1, cols), experts=ids)
        check("dequantize", w)
    if settings.current().backend == "cpu":  # whose kernels all give a vector the same bits
        assert all(len({y[0].tobytes() for y in same}) == 1 for same in results.values())


def run_other_kernels(normal):
    x, y = normal(2, 5, 4, 32)
    for operation in ("add", "multiply"):
        check(operation, x, y)
    check("scale", x, 1.5)
    check("geglu", x, y, "silu")
    check("rms_norm", x, y[0, 0])
    check("rope", x, 7)
    rotated = fastq4.compile(lambda x: fastq4.rope(fastq4.rms_norm(x), 7))(x)  # a GPU fuses them
    np.testing.assert_allclose(rotated, Reference().rope(Reference().rms_norm(x), 7), atol=2e-5)
    check("concatenate", [x, y])
    stack = normal(4, 32, 32) / 8  # moe_ffn runs softmax, top_k and weighted_sum
    check("moe_ffn", fastq4.Experts(router=x[0], gate=stack, up=stack, down=stack, top_k=2), y[0])
    np.testing.assert_equal(fastq4.quantize_q8(x), Reference().quantize_q8(x))
    check("q4_matvec", normal(9, 32), Reference().quantize_q8(x))
    check("q4_vecmat", normal(3, 300) / 16, normal(300, 32))
    check("q4_matvec", normal(9, 32), x)
    check("q4_matvec", with_columns(fastq4.quantize(normal(9, 64), "f32"), 32), x)
    check("q4_matvec", normal(2, 9, 32), x[0, :2, None], experts=[[1], [1]])

    for queries, keys in ((1, 1100), (40, 40)):  # decoding with a long cache, and a prompt
        for dtype in ("float16", "q8_0"):
            k, v = KVCache(keys, 2, 32, dtype).append(*normal(2, keys, 2, 32))
            check("causal_attention", normal(queries, 4, 32), k, v)


# ---- CPUs ----

# The names that the profiler gives a primitive, where they are not its own.
CPU_NAMES = {"combine": ["add", "multiply"]}


def cpu_names(*, reading_weights):
    return {
        name
        for step, code in primitives.CODES.items()
        if ("w" in step._fields) == reading_weights
        for name in CPU_NAMES.get(_fastq4.PRIMITIVES[code], [_fastq4.PRIMITIVES[code]])
    }


@pytest.mark.parametrize("format", FORMATS)
def test_cpu_runs_every_primitive_and_strategy_that_reads_weights(format, normal, isa):
    ran = kernel_names(run_weight_kernels, format, normal)
    assert all(name.endswith(f"/{isa}") for name in ran)

    kind = BY_CODE[FORMATS.index(format)]
    for layout in ["in-place"] if kind.scaling is Scaling.NONE else ["in-place", "packed"]:
        variants = ["float32", "tiled", *STRATEGIES] if kind.has_int8_kernels else ["float32"]
        prefixes = [f"matvec/{format}/{layout}/{variant}/" for variant in variants]
        prefixes += [f"{name}/{format}/{layout}/" for name in cpu_names(reading_weights=True)]
        assert [p for p in prefixes if not any(name.startswith(p) for name in ran)] == []


def test_cpu_runs_every_other_primitive(normal, isa):
    ran = kernel_names(run_other_kernels, normal)
    assert all(name.endswith(f"/{isa}") for name in ran)
    assert cpu_names(reading_weights=False) - {name.split("/")[0] for name in ran} == set()


@pytest.mark.cross
@pytest.mark.parametrize("name", runner.EMULATED)
def test_emulated_cpu_enters_every_function_in_its_kernel_tables(name, normal, monkeypatch):
    """The profiler's names do not tell all kernels apart, but the runner sees each function."""
    if runner.missing():
        pytest.skip(runner.missing())
    emulated = runner.take_over(name, monkeypatch, runner.build_for(name, optimized=False))
    emulated.kernels()  # forgets what earlier tests ran
    idle = emulated.kernels()
    assert idle.keys() == {"common", *FORMATS}
    assert not any(has_run for table in idle.values() for has_run in table.values())

    for format in FORMATS:
        run_weight_kernels(format, normal)
    run_other_kernels(normal)
    assert emulated.int8_peak() > 0
    tables = emulated.kernels().items()
    not_run = [
        f"{name}: {f}" for name, table in tables for f, has_run in table.items() if not has_run
    ]
    assert not_run == ["f64: encode_row"]


def test_every_instruction_set_is_native_to_ci_or_emulated():
    listed = (ROOT / "csrc/runtime/isas.def").read_text()
    emulated = {name.partition("@")[0] for name in runner.EMULATED}
    assert set(re.findall(r"(?m)^FQ_INSTRUCTION_SET\((\w+)", listed)) == {
        "scalar",
        "avx2",
        *emulated,
    }


# ---- GPUs ----

# The names that the profiler gives a Metal kernel or a Vulkan shader, where they are not its own.
GPU_NAMES = {
    "matvec": ["matvec/{format}/one-vector", "expert_matvec/{format}"],
    "matvec_batch": ["matvec/{format}/small-batch", "expert_matvec/{format}/small-batch"],
    "matvec_tiled": ["matvec/{format}/tiled", "expert_matvec/{format}/tiled"],
    "vecmat": ["vecmat/{format}/split"],
    "vecmat_tiled": ["vecmat/{format}/tiled"],
    "dequantize": ["dequantize/{format}"],
    "attention": ["attention/split"],
    "attention_tiled": ["attention/tiled"],
    "merge_attention": ["attention/merge"],
}


def gpu_names(backend, *, reading_weights):
    kernels = gpu_kernels(backend)
    assert GPU_NAMES.keys() <= set(kernels)
    names = {name for kernel in kernels for name in GPU_NAMES.get(kernel, [kernel])}
    if not open_device(backend).properties.has_simd_groups and backend == "metal":
        names = {name for name in names if not name.endswith("/tiled")}  # they need simdgroups
    return {name for name in names if ("{format}" in name) == reading_weights}


@pytest.mark.parametrize("format", [*ALL_FORMATS, pytest.param("f64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("gpu", BACKENDS, indirect=True)
def test_gpu_runs_every_kernel_that_reads_weights(format, normal, gpu):
    if gpu == "vulkan" and format not in FEW_FORMATS and not EVERYTHING:
        # Lavapipe takes half a second for each pair of kernel and format. The sample has each
        # format's decoder in two of the kernels.
        w = encode(normal(37, 512) / 23, format)
        check("q4_matvec", w, normal(512))
        check("dequantize", w)
        return
    ran = kernel_names(run_weight_kernels, format, normal)
    assert {
        name.format(format=format) for name in gpu_names(gpu, reading_weights=True)
    } - ran == set()


@pytest.mark.parametrize("gpu", BACKENDS, indirect=True)
def test_gpu_runs_every_other_kernel(normal, gpu):
    assert gpu_names(gpu, reading_weights=False) - kernel_names(run_other_kernels, normal) == set()


if EVERYTHING:  # the instrumented shaders take three times as long to compile

    @pytest.mark.vulkan
    @pytest.mark.slow
    @pytest.mark.parametrize("format", [*FORMATS, None])
    def test_vulkan_kernels_stay_within_their_operands(format, normal, bounds_checked):
        run_weight_kernels(format, normal) if format else run_other_kernels(normal)
        assert not bounds_checked.messages()


def test_metal_runs_every_kernel_that_needs_no_simdgroups(normal, double):
    double.configure(simd_groups=False)
    with fastq4.options(backend="metal"):
        ran = kernel_names(run_weight_kernels, "q4_0", normal)
        ran |= kernel_names(run_other_kernels, normal)
    names = gpu_names("metal", reading_weights=True) | gpu_names("metal", reading_weights=False)
    assert {name.format(format="q4_0") for name in names} - ran == set()


@pytest.mark.vulkan
@pytest.mark.slow
def test_lavapipe_has_the_subgroup_size_that_was_asked_for(validated):
    if not (bits := os.environ.get("LP_NATIVE_VECTOR_WIDTH")):
        pytest.skip("LP_NATIVE_VECTOR_WIDTH is not set")
    assert open_device("vulkan").properties.simd_width == int(bits) // 32
