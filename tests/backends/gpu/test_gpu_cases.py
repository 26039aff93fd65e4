"""The table of cases, edge values and a tiny model, on each GPU back end."""

import dataclasses
import pickle

import numpy as np
import pytest

import fastq4
from fastq4 import Q8, KVCache, QTensor, llm
from fastq4.testing import Case, Reference, cases, weights_like
from support.attention import (
    APPEND_ROUTES,
    ATTEND_ROUTES,
    check_cache_overflow,
    check_q8_cache,
    check_reach_of_nan,
    check_scores_of_a_thousand,
)
from support.gpus import ALL_FORMATS, FEW_FORMATS
from support.sampling import EVERYTHING, case_features, cover
from support.tiny_models import TOKENS, through_the_cache, tiny, worst_error

exact = Reference(rounds=False)
# GPUs do not round activations to int8, so every case has the tolerance of float32.
CASES = [
    dataclasses.replace(case, tolerance=min(case.tolerance, Case.tolerance)) for case in cases()
]
VARIANTS = [variant for case in CASES for variant in case.variants(FEW_FORMATS)]
EACH_SIZE = cover(VARIANTS, case_features)
Q4_0_CASES = [variant for case in CASES for variant in case.variants(["q4_0"])]


def run_on_gpu_only(function):
    with fastq4.profile() as measured:
        result = function()
    assert {kernel.backend for kernel in measured.kernels} == {fastq4.info()["backend"]}
    return result


@pytest.mark.parametrize("route", ATTEND_ROUTES)
def test_a_q8_0_cache(route, normal, gpu):
    run_on_gpu_only(lambda: check_q8_cache(normal, ATTEND_ROUTES[route], 64, [20, 1, 1]))


def test_a_layer_with_a_q8_0_cache(normal, gpu):
    weights = {name: normal(64, 64) / 8 for name in ("q", "k", "v", "o", "gate", "up", "down")}
    layer, cache = fastq4.Layer(**weights, heads=2, kv_heads=2), KVCache(4, 2, 32, "q8_0")
    for x in (normal(3, 64), normal(1, 64)):
        expected = exact.full_layer(layer, x, cache)
        np.testing.assert_allclose(fastq4.full_layer(layer, x, cache), expected, atol=0.01)


@pytest.mark.parametrize("case", EACH_SIZE, ids=str)
def test_case(case, gpu_in_any_order):
    call = case.call()
    case.check(run_on_gpu_only(call), case.expected(call, rounds=False))


@pytest.mark.parametrize("case", Q4_0_CASES[:: 1 if EVERYTHING else 5], ids=str)
def test_case_as_a_program_with_run_time_inputs(case, gpu):
    call = case.call(seed=1)
    compiled = fastq4.compile(lambda *args: call.func(*args, **call.keywords))
    compiled(*case.call(seed=2).args)
    case.check(compiled(*call.args), case.expected(call, rounds=False))


@pytest.mark.parametrize("case", VARIANTS if EVERYTHING else Q4_0_CASES[1::6], ids=str)
def test_case_on_a_device_without_simdgroups(case, double):
    double.configure(simd_groups=False)
    call = case.call()
    with fastq4.options(backend="metal"):
        case.check(run_on_gpu_only(call), case.expected(call, rounds=False))


@pytest.mark.parametrize("case", VARIANTS[::11] if EVERYTHING else Q4_0_CASES[2::15], ids=str)
def test_case_on_a_device_that_flushes_subnormals(case, double):
    double.configure(flushes_subnormals=True)
    call = case.call()
    with fastq4.options(backend="metal"):
        case.check(call(), case.expected(call, rounds=False))


def check_products(w, normal, atol=2e-5):
    rows, cols = w.shape
    for batch in (1, 3, 12):
        x, a = normal(batch, cols), normal(batch, rows)
        np.testing.assert_allclose(fastq4.q4_matvec(w, x), exact.q4_matvec(w, x), atol=atol)
        np.testing.assert_allclose(fastq4.q4_vecmat(a, w), exact.q4_vecmat(a, w), atol=atol)


@pytest.mark.parametrize("name", [p for p in ALL_FORMATS if not p.values[0].startswith("affine")])
def test_random_bytes_decode_as_on_the_cpu(name, rng, normal, gpu):
    data = rng.integers(256, size=weights_like(np.ones((200, 256)), name).data.shape, dtype="u1")
    scales = {
        "i2_s": {"scale": 0.5},
        "nvfp4": {"scale": normal(200), "divisor": normal(200)},
        "nf4": {"scale": normal(200, 8), "group_size": 32},
        "fp4": {"scale": normal(200, 2), "group_size": 128},
    }
    w = QTensor.from_buffer(data, name, (200, 256), **scales.get(name, {}))
    # A GPU may flush a subnormal scale to zero, and the largest level of mxfp8 is 448.
    np.testing.assert_allclose(
        fastq4.dequantize(w), fastq4.dequantize(w, backend="cpu"), rtol=0, atol=3e-36
    )


def shifted(array, shift):
    """A copy that starts `shift` bytes after an aligned address."""
    moved = np.empty(array.nbytes + shift, np.uint8)[shift:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize("shift", [1, 2])
@pytest.mark.parametrize("name", FEW_FORMATS if EVERYTHING else ["q4_0"])
def test_unaligned_weights_and_row_ranges(name, shift, normal, gpu):
    w = weights_like((normal(37, 256) / 16).astype("f2"), name)
    if w.biases is not None:
        arrays = shifted(w.data, shift).view("u4"), shifted(w.scales, 3 - shift), w.biases
        moved = QTensor.from_affine(*arrays, bits=int(name[-1]))
    else:
        scale = None if w.scales is None else shifted(w.scales.reshape(-1), 3 - shift).squeeze()
        scale = scale[::2] if name == "nvfp4" else scale
        moved = QTensor.from_buffer(shifted(w.data, shift), name, w.shape, scale=scale)
    check_products(moved[3:], normal)
    check_products(w.pack()[19:30], normal)
    product, x = fastq4.compile(lambda w, x: w[17:] @ x), normal(256)
    for same in (w, moved, w.pack(), w):
        np.testing.assert_allclose(product(same, x), exact.q4_matvec(w, x)[17:], atol=2e-5)


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"] if EVERYTHING else ["f4"])
def test_plain_arrays_of_any_row_stride_are_read_again_on_each_call(dtype, normal, gpu):
    whole = (normal(4, 9, 50) / 8).astype(dtype)
    for w in (whole[0], whole[1, ::-2, 3:40], np.broadcast_to(whole[2, 0], (5, 50)), whole[3].T):
        for _ in range(2):
            check_products(w, normal)
            whole *= -1
    stack, x, ids = whole[::-1, :5], normal(3, 1, 50), [[0, 3], [1, 2], [3, 3]]
    expected = exact.q4_matvec(stack, x, experts=ids)
    np.testing.assert_allclose(fastq4.q4_matvec(stack, x, experts=ids), expected, atol=2e-5)


def test_float64_weights_round_as_numpy_does(rng, gpu):
    w = rng.standard_normal((9, 33)) * 10.0 ** rng.integers(-30, 42, (9, 33))
    w[0, :6] = np.nan, -np.inf, 0, 1 + 2.0**-24, 1 + 3 * 2.0**-24, 1e-300
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(fastq4.dequantize(w), w.astype("f4"))


@pytest.mark.parametrize("name", FEW_FORMATS)
@pytest.mark.parametrize("batch", [1, 3, 20])
def test_huge_activations_are_accurate_and_nan_spoils_only_its_vector(name, batch, normal, gpu):
    w, x = weights_like(normal(33, 256) + 1, name), (normal(batch, 256) + 3) * np.float32(1e5)
    for prepare in (np.asarray, fastq4.quantize_q8):
        good, expected = fastq4.q4_matvec(w, prepare(x)), exact.q4_matvec(w, prepare(x))
        np.testing.assert_allclose(good, expected, atol=1e-5 * np.abs(expected).max())
        for value in (np.nan, np.inf):
            (spoiled := x.copy())[-1, 45] = value
            y = fastq4.q4_matvec(w, prepare(spoiled))
            assert not np.isfinite(y[-1]).any()
            np.testing.assert_array_equal(y[:-1], good[:-1])


def test_q8_with_minus_128_at_an_odd_address(normal, gpu):
    w = fastq4.quantize(normal(5, 64))
    x = Q8(shifted(np.full((2, 64), -128, "i1"), 1), np.ones((2, 2), "f4"))
    np.testing.assert_allclose(fastq4.q4_matvec(w, x), exact.q4_matvec(w, x), atol=1e-3)


@pytest.mark.parametrize("batch", [1, 20])
def test_vecmat_skips_zero_rows_but_matmul_does_not(batch, normal, gpu):
    b, a = normal(40, 33), normal(batch, 40)
    a[:, 7] = 0
    expected = a @ b
    b[7] = np.nan
    np.testing.assert_allclose(fastq4.q4_vecmat(a, b), expected, atol=2e-5)
    assert np.isnan(fastq4.matmul(a, b)).all()


def test_extreme_values_in_geglu_rms_norm_and_rope(normal, gpu):
    gate = np.concatenate([np.linspace(-120, 120, 401), [-3e38, -1e15, 1e15, 0]]).astype("f4")
    for activation in ("silu", "gelu_tanh", "relu2"):
        y = fastq4.geglu(gate, np.ones_like(gate), activation)
        np.testing.assert_allclose(y, exact.geglu(gate, 1, activation), rtol=2e-5, atol=1e-12)
    for size in (1e-30, 1e25):
        x = normal(2, 37) * np.float32(size)
        np.testing.assert_allclose(fastq4.rms_norm(x, eps=0), exact.rms_norm(x, eps=0), rtol=1e-5)
    assert not fastq4.rms_norm(np.zeros(9), eps=0).any()
    x, positions = normal(3, 2, 8), [-77, 2**24 + 1, 2**30]
    np.testing.assert_allclose(fastq4.rope(x, positions), exact.rope(x, positions), atol=1e-4)
    np.testing.assert_array_equal(fastq4.rope(x, 5, freq_factors=[np.inf] * 4), x)
    expected = exact.rope(x, 5)
    np.testing.assert_allclose(fastq4.rope(x, 5, out=x), expected, atol=1e-5)


def test_a_step_can_read_an_earlier_result_as_weights_or_keys(normal, gpu):
    def function(q, k, v):
        k, v = fastq4.rope(k), fastq4.scale(v, 2)
        return fastq4.causal_attention(q, k, v), fastq4.matmul_transb(q, k), k, v

    compiled = fastq4.compile(function)
    for arrays in normal(2, 3, 5, 8):
        with fastq4.options(backend="cpu"):
            expected = function(*arrays)
        for got, wanted in zip(compiled(*arrays), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("sign", [1, -1])
def test_attention_scores_of_a_thousand(queries, sign, normal, gpu_in_any_order):
    check_scores_of_a_thousand(normal, queries, sign, keys=200, atol=2e-3)


@pytest.mark.parametrize("seq", [5, 70])
@pytest.mark.parametrize("which", [0, 1, 2], ids="qkv")
def test_nan_reaches_only_the_queries_that_attend_to_it(seq, which, normal, gpu):
    check_reach_of_nan(normal, seq, which)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_cpu_and_the_gpu_share_a_cache(dtype, normal, gpu):
    cache, (q, k, v) = KVCache(9, 1, 7, dtype), normal(3, 9, 1, 7)
    step = fastq4.compile(lambda q, k, v: fastq4.causal_attention(q, *cache.append(k, v)))
    cache.append(k[:1], v[:1])
    parts = []
    for i, backend in enumerate([gpu, "cpu"] * 4, start=1):
        with fastq4.options(backend=backend):
            parts.append(step(q[i : i + 1], k[i : i + 1], v[i : i + 1]))
    expected = exact.causal_attention(q[1:], k.astype(dtype), v.astype(dtype))
    np.testing.assert_allclose(np.vstack(parts), expected, atol=1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x[::-1, 1:, ::2] * 2, lambda x: x.T + 1, lambda x: (x + 1)[1:, ::-1]]
)
def test_strided_views_in_a_program(function, normal, gpu):
    x = normal(3, 4, 6)
    np.testing.assert_array_equal(fastq4.compile(function)(x), function(x))


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_a_captured_view_of_a_cache_shows_what_the_program_appends(is_unpickled, gpu):
    cache, sevens = KVCache(8, 1, 4, "float32"), np.full((2, 4), 7, "f4")
    cache = pickle.loads(pickle.dumps(cache, 5)) if is_unpickled else cache
    keys, _ = cache.append(0 * sevens, sevens)

    def function(x):
        cache.append(x, x)
        return fastq4.scale(keys, 2)

    for factor, backend in enumerate([gpu, "cpu", gpu], start=1):
        cache.reset()
        assert (fastq4.compile(function, backend=backend)(factor * sevens) == 14 * factor).all()


def test_dequantize_and_scale_fuse_only_when_compiled(normal, gpu):
    w = fastq4.quantize(normal(9, 64))

    def two_calls(rows):
        return fastq4.scale(fastq4.dequantize(w, rows), 1.5)

    for function, names in (
        (two_calls, {"dequantize/q4_0", "scale"}),
        (fastq4.compile(two_calls), {"scaled_dequantize/q4_0"}),
    ):
        with fastq4.profile() as measured:
            np.testing.assert_array_equal(
                function([8, 0]), 1.5 * fastq4.dequantize(w, backend="cpu")[[8, 0]]
            )
        on_gpu = {k.name for k in measured.kernels if k.backend == gpu}
        assert on_gpu - {"transfer/weights"} == names | {"transfer/in", "transfer/out"}
        with pytest.raises(ValueError, match=r"rows holds 9, but must be in range\(9\)"):
            function([0, 9])


@pytest.mark.parametrize(
    "name", ["llama3", "qwen2-window", "qwen3", "gemma3-pattern"] if EVERYTHING else ["llama"]
)
def test_a_tiny_model_matches_transformers_and_the_cpu(name, tmp_path, gpu_in_any_order):
    folder = tiny(name).write_folder(tmp_path)
    tokens = TOKENS if EVERYTHING else TOKENS[:60]
    logits = run_on_gpu_only(
        lambda: through_the_cache(llm.load(folder, precision="float32"), tokens)
    )
    assert worst_error(logits, tiny(name).logits[: len(tokens)]) < 1e-4

    on_cpu = llm.load(folder, format="q4_0", precision="float32", backend="cpu")
    logits = through_the_cache(llm.load(folder, format="q4_0"), TOKENS[:40])
    expected = through_the_cache(on_cpu, TOKENS[:40])
    assert worst_error(logits, expected) < 5e-3  # the cache is float16


@pytest.mark.parametrize("route", APPEND_ROUTES)
@pytest.mark.parametrize("which", [0, 1], ids="kv")
def test_a_value_too_large_for_a_float16_cache_is_refused(route, which, gpu):
    check_cache_overflow(APPEND_ROUTES[route], which)


def test_every_float16_is_read_exactly_as_a_weight_and_as_a_scale(gpu):
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    np.testing.assert_array_equal(
        fastq4.dequantize(halves.reshape(256, 256)).ravel(), halves.astype("f4")
    )
    scales = np.concatenate([halves[:1100], -halves[:1100]])  # the subnormal ones, and a few more
    blocks = np.full((len(scales), 18), 0x99, "u1")  # every level is 1
    blocks[:, :2] = scales[:, None].view("u1")
    w = QTensor.from_buffer(blocks, "q4_0", (len(scales), 32))
    np.testing.assert_array_equal(fastq4.dequantize(w)[:, 0], scales.astype("f4"))
