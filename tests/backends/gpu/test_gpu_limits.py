"""Calls whose arrays exceed the largest buffer of a device. Both rigs enforce that limit."""

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache
from fastq4.testing import Reference

exact = Reference(rounds=False)
LIMIT = 1 << 16
VULKAN = pytest.param("vulkan", marks=[pytest.mark.vulkan, pytest.mark.slow])


@pytest.fixture(autouse=True, params=["metal", VULKAN])
def small_device(request):
    if request.param == "metal":
        request.getfixturevalue("double").configure(max_buffer_bytes=LIMIT)
    else:
        request.getfixturevalue("stand_in").configure(max_allocation=LIMIT, max_range=LIMIT // 2)
    with fastq4.options(backend=request.param):
        yield


def check(operation, *arguments, **keywords):
    result = getattr(fastq4, operation)(*arguments, **keywords)
    np.testing.assert_allclose(result, getattr(exact, operation)(*arguments, **keywords), atol=2e-5)


def test_inputs_and_results(normal):
    w = fastq4.quantize(normal(300, 64) / 8)
    check("q4_matvec", w[:9], normal(300, 64))
    check("q4_matvec", w, normal(60, 64))
    check("dequantize", w)
    check("add", *normal(2, 3 * LIMIT // 4 + 1))


def test_a_plain_array_as_weights(normal):
    check("q4_matvec", normal(600, 64) / 8, normal(64))


def test_a_program_whose_values_each_fit_but_not_together(normal):
    def function(x):
        scaled = [fastq4.scale(x, n) for n in range(1, 9)]
        return sum(scaled[1:], scaled[0]), scaled[2]

    compiled = fastq4.compile(function)
    for x in normal(2, LIMIT // 16):
        np.testing.assert_allclose(compiled(x), [36 * x, 3 * x], rtol=1e-6)


def test_a_product_with_experts(normal, rng):
    stack, ids = fastq4.quantize(normal(4, 9, 64) / 8), rng.integers(4, size=(150, 2))
    check("q4_matvec", stack, normal(150, 2, 64), experts=ids)


@pytest.mark.parametrize("window", [None, 20])
def test_the_queries_of_attention(window, normal):
    check("causal_attention", normal(70, 8, 32), *normal(2, 75, 1, 32), window=window)


def test_rope(normal):
    for positions in (7, np.arange(300)[::-1] % 50):
        check("rope", normal(300, 2, 32), positions)


def test_a_strided_copy(normal):
    x = normal(5, 4000)
    np.testing.assert_array_equal(fastq4.compile(lambda x: x[::-1, ::8] * 2)(x), x[::-1, ::8] * 2)


def test_a_cache_is_not_split(normal):
    cache = KVCache(LIMIT // 32, 1, 32)
    with pytest.raises(
        MemoryError, match=r"append: on .* buffer of .* bytes.*smaller batch or cache"
    ):
        cache.append(*normal(2, 1, 1, 32))
    assert cache.position == 0
