"""`precision="fastest"`, which rounds activations more coarsely for formats with 8-bit levels."""

import numpy as np
import pytest

import fastq4
from fastq4 import Q8, QTensor
from fastq4.testing import reference, weights_like

COARSE_ISAS = ("avx2", "avx512")  # the sets that add products in int16
# How far apart the two activations are whose products the instruction adds.
PAIR_DISTANCES = {"q8_0": 1, "iq4_nl": 1, "iq4_xs": 1, "affine8": 1, "nf4": 2}
STRATEGIES = ["auto", "activation-parallel", "weight-parallel", "no-parallel"]


def fastest(w, x, **keywords):
    return fastq4.q4_matvec(w, x, precision="fastest", **keywords)


def round_coarsely(x, distance):
    groups = x.reshape(len(x), -1, 32)
    pairs = groups + groups[..., np.arange(32) ^ distance]
    scales = np.maximum(np.abs(groups), np.abs(pairs)).max(axis=-1) / np.float32(127)
    return Q8(np.rint(groups / scales[..., None]).astype("i1").reshape(x.shape), scales)


@pytest.mark.parametrize("name", PAIR_DISTANCES)
def test_it_adds_only_its_own_rounding_with_the_same_bits_in_any_batch(name, layout, normal, isa):
    w, x = layout(weights_like(normal(37, 1280) / 36, name)), normal(19, 1280)
    whole = fastest(w, x)
    rounded = round_coarsely(x, PAIR_DISTANCES[name]) if isa in COARSE_ISAS else x
    np.testing.assert_allclose(whole, reference.q4_matvec(w, rounded), atol=2e-5)
    for count in (1, 2, 7):
        np.testing.assert_array_equal(fastest(w, x[:count]), whole[:count])
    for strategy in STRATEGIES:
        with fastq4.options(strategy=strategy):
            np.testing.assert_array_equal(fastest(w, x[:3]), whole[:3])


def test_its_error_is_as_large_as_the_docs_say(normal, isa):
    w, x = weights_like(normal(64, 1024), "q8_0"), normal(32, 1024)
    exact = fastq4.q4_matvec(w, x, precision="float32")
    ratio = np.linalg.norm(fastest(w, x) - exact) / np.linalg.norm(fastq4.q4_matvec(w, x) - exact)
    assert ratio == pytest.approx(1.3 if isa in COARSE_ISAS else 1, abs=0.1)


@pytest.mark.parametrize("level", [-128, 127])
def test_the_largest_products_do_not_saturate(level, layout, isa):
    block = np.float16(1).tobytes() + np.full(32, level, "i1").tobytes()
    w = layout(QTensor.from_buffer(block * 32, "q8_0", (16, 64)))
    patterns = [[1], [-1], [1, 0], [1, -1], [1, 0.5], [-0.5, -1], [0.4, 1], [1, 1, 0, 0]]
    x = np.array([np.resize(pattern, 64) for pattern in patterns] * 3, "f4")
    for batch in (x[:1], x[:8], x):
        expected = level * batch.sum(axis=1, keepdims=True).repeat(16, axis=1)
        np.testing.assert_allclose(fastest(w, batch), expected, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "f16"])
def test_other_formats_give_the_bits_of_fast(name, normal, isa):
    w, x = fastq4.quantize(normal(20, 256), name), normal(3, 256)
    np.testing.assert_array_equal(fastest(w, x), fastq4.q4_matvec(w, x))


def test_activations_that_are_already_int8_stay_as_they_are(normal, isa):
    w, x = fastq4.quantize(normal(20, 256), "q8_0"), fastq4.quantize_q8(np.ones((3, 256)))
    np.testing.assert_array_equal(fastest(w, x), fastq4.q4_matvec(w, x))


def test_experts_and_fused_products_round_in_the_same_way(normal, isa):
    stack, x = fastq4.quantize(normal(2, 20, 256), "iq4_xs"), normal(3, 256)
    separate = [fastest(stack[e], x) for e in (0, 1)]
    chosen = fastest(stack, x[:, None], experts=[[0, 1]] * 3)
    np.testing.assert_array_equal(chosen.swapaxes(0, 1), separate)
    pair = fastq4.q4_matvec_pair(stack[0], stack[1], x, precision="fastest")
    np.testing.assert_array_equal(pair, separate)


def test_huge_values_stay_finite_and_bad_ones_reach_the_result(isa):
    w = fastq4.quantize(np.full((16, 32), 1e-4), "q8_0")
    x = np.full((4, 32), 3e38, "f4")
    x[1:, 5] = np.nan, np.inf, -np.inf
    y = fastest(w, x)
    np.testing.assert_allclose(y[0], fastq4.dequantize(w).sum(axis=1) * 3e38, rtol=0.01)
    assert not np.isfinite(y[1:]).any()
