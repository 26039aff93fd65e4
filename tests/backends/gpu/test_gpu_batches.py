"""Which results keep their bits when the batch around them changes. docs/gpu.md states the same."""

import dataclasses
import itertools

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache, llm
from fastq4._backends.gpu import open_device
from fastq4.testing import Reference
from support.gpus import BACKENDS
from support.tiny_models import TOKENS, tiny, worst_error

pytestmark = pytest.mark.parametrize("gpu", BACKENDS, indirect=True)
exact = Reference(rounds=False)


def in_parts(function, x, *sizes):
    """`function` on consecutive slices of `x`, whose lengths cycle through `sizes`."""
    results, first = [], 0
    for size in itertools.cycle(sizes):
        if first >= len(x):
            return np.concatenate(results)
        results.append(function(x[first : first + size]))
        first += size


@pytest.fixture
def tune(gpu, monkeypatch):
    """Changes a threshold of the planners, for plans that only this test sees."""
    shaders = open_device(gpu).shaders
    monkeypatch.setattr(open_device(gpu), "single_step_programs", {})
    return lambda name, value: monkeypatch.setattr(
        shaders, "tuning", dataclasses.replace(shaders.tuning, **{name: value})
    )


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a.view("u4"), b.view("u4"))


# Metal has a dot product of its own for each of the first five.
@pytest.mark.parametrize("name", ["q4_0", "affine4", "q4_k", "q6_k", "q8_0", "q5_1"])
def test_matvec_in_small_batches(name, normal, gpu):
    w, x = fastq4.quantize(normal(7, 1280), name), normal(13, 1280)
    alone = in_parts(lambda x: fastq4.q4_matvec(w, x), x, 1)
    assert_same_bits(in_parts(lambda x: fastq4.q4_matvec(w, x), x, 2, 8, 3), alone)


def test_a_chosen_expert_gives_the_bits_of_its_own_matvec(normal, gpu):
    stack, x = fastq4.quantize(normal(3, 7, 1280)), normal(12, 1280)
    chosen = fastq4.q4_matvec(stack, x[:, None], experts=np.tile([2, 0], (12, 1)))
    assert_same_bits(chosen[:, 0], in_parts(lambda x: fastq4.q4_matvec(stack[2], x), x, 1))


def test_vecmat_in_small_batches(normal, tune):
    tune("target_threads", 16)  # as if w were wide
    w, a = fastq4.quantize(normal(500, 64)), normal(13, 500)
    alone = in_parts(lambda a: fastq4.q4_vecmat(a, w), a, 1)
    assert_same_bits(in_parts(lambda a: fastq4.q4_vecmat(a, w), a, 2, 8, 3), alone)


def test_products_in_large_batches(normal, gpu):
    w, x = fastq4.quantize(normal(64, 64)), normal(50, 64)
    for product in (lambda x: fastq4.q4_matvec(w, x), lambda a: fastq4.q4_vecmat(a, w)):
        assert_same_bits(in_parts(product, x, 9, 41), product(x))


def test_a_large_batch_that_is_split_to_fit_the_device(normal, gpu, monkeypatch):
    w, x, device = fastq4.quantize(normal(64, 64)), normal(20, 64), open_device(gpu)
    whole = fastq4.q4_matvec(w, x), fastq4.q4_vecmat(x, w)
    monkeypatch.setattr(device, "single_step_programs", {})
    monkeypatch.setattr(device.memory, "max_binding_bytes", 17 * 256)  # 16 vectors, and then 4
    assert_same_bits(fastq4.q4_matvec(w, x), whole[0])
    assert_same_bits(fastq4.q4_vecmat(x, w), whole[1])


def attend_through_a_cache(qkv, capacity, known, window, sizes):
    """Attention for the positions from `known` on, a few at a time."""
    cache = KVCache(capacity, *qkv.shape[2:], "float32")
    cache.append(qkv[:known, 0], qkv[:known, 1])

    def attend(q, k, v):
        return fastq4.causal_attention(q, *cache.append(k, v), window=window)

    compiled = fastq4.compile(attend)
    return in_parts(
        lambda rows: compiled(rows[:, 2:].reshape(len(rows), -1, 8), rows[:, 0], rows[:, 1]),
        qkv[known:],
        *sizes,
    )


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("max_parts", [2, 64])  # with 2, each part has several spans of keys
def test_attention_in_small_batches_and_any_capacity(window, max_parts, normal, tune):
    tune("max_parts", max_parts)
    qkv = normal(518, 5, 1, 8)  # a key, a value and three query heads
    q, k, v = qkv[:, 2:, 0], qkv[:, 0], qkv[:, 1]
    alone = np.vstack(
        [
            fastq4.causal_attention(q[i : i + 1], k[: i + 1], v[: i + 1], window=window)
            for i in range(507, len(q))
        ]
    )
    expected = exact.causal_attention(q[507:], k, v, window=window)
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    for capacity, sizes in [(520, [8, 3]), (5000, [2, 7])]:
        assert_same_bits(attend_through_a_cache(qkv, capacity, 507, window, sizes), alone)


def test_attention_with_too_few_keys_to_split(normal, gpu):
    qkv = normal(8, 5, 1, 8)
    unsplit = fastq4.causal_attention(qkv[:, 2:, 0], qkv[:, 0], qkv[:, 1])
    assert_same_bits(attend_through_a_cache(qkv, 300, 0, None, [1]), unsplit)


def test_attention_as_a_cache_grows_from_one_part_to_two(normal, gpu):
    qkv = normal(259, 5, 1, 8)  # 256 keys are whole spans on every back end
    split = fastq4.causal_attention(qkv[253:, 2:, 0], qkv[:, 0], qkv[:, 1])
    assert_same_bits(attend_through_a_cache(qkv, 300, 253, None, [1]), split)


@pytest.mark.parametrize("dim", [150, 256])
def test_attention_on_large_heads_runs_in_tiles(dim, normal, gpu):
    q, (k, v) = normal(35, 2, dim), normal(2, 70, 1, dim)
    v[60, 0, 1] = k[65, 0, 2] = np.nan  # in the first of a head's chunks
    with fastq4.profile() as measured:
        y = fastq4.causal_attention(q, k, v)
    assert "attention/tiled" in [kernel.name for kernel in measured.kernels]
    np.testing.assert_allclose(y[:25], exact.causal_attention(q[:25], k[:60], v[:60]), atol=2e-5)
    assert np.isnan(y[25:, :, 1]).all() and np.isnan(y[30:]).all()


@pytest.mark.parametrize("window", [None, 50])
def test_attention_in_large_batches(window, normal, gpu):
    qkv = normal(140, 3, 1, 8)
    whole = fastq4.causal_attention(qkv[:, 2], qkv[:, 0], qkv[:, 1], window=window)
    assert_same_bits(attend_through_a_cache(qkv, 300, 0, window, [33, 67, 40]), whole)


def test_the_steps_between_products(normal, gpu):
    x = normal(40, 2, 48)

    def steps(x, position):
        x = fastq4.rope(fastq4.rms_norm(x), position)
        return fastq4.geglu(x, x, "gelu_tanh")

    assert_same_bits(steps(x[37:38], 37), steps(x, 0)[37:38])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma3-pattern"])
def test_a_prompt_in_parts(name, tmp_path, gpu):
    folder, tokens = tiny(name).write_folder(tmp_path), TOKENS[:66]

    def logits(*sizes, count=66, context=None):
        model = llm.load(folder, format="q4_0", context=context)
        return in_parts(lambda part: model.forward(part, all_logits=True), tokens[:count], *sizes)

    whole, small = logits(66), logits(8)
    assert_same_bits(logits(34, 32), whole)
    assert_same_bits(logits(1, 3, count=20, context=40), small[:20])
    assert worst_error(small, whole) < 5e-4
