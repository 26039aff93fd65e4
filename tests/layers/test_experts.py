"""`moe_ffn`, and the parts of `Layer` that only some models have."""

import dataclasses

import numpy as np
import pytest

import fastq4
from fastq4.testing import reference

COUNT, HIDDEN, INNER = 6, 64, 32


@pytest.fixture
def experts(normal):
    gate, up = fastq4.quantize(normal(2, COUNT, INNER, HIDDEN) / 8).pack()
    down = fastq4.quantize(normal(COUNT, HIDDEN, INNER) / 6)
    return fastq4.Experts(router=normal(COUNT, HIDDEN) / 8, gate=gate, up=up, down=down, top_k=2)


@pytest.fixture
def layer(experts, normal):
    q, k, v, o = normal(4, HIDDEN, HIDDEN) / 8
    return fastq4.Layer(q=q, k=k, v=v, o=o, experts=experts, heads=2, kv_heads=2)


def test_a_vector_gets_the_same_bits_in_any_batch(experts, normal, isa):
    x = normal(2, 45, HIDDEN)
    x[0, 3, 5] = np.nan
    y = fastq4.moe_ffn(experts, x)
    assert np.isnan(y[0, 3]).all() and np.isnan(y).sum() == HIDDEN
    assert y[1, :3].tobytes() == fastq4.moe_ffn(experts, x[1, :3]).tobytes()
    assert y[1, 44].tobytes() == fastq4.moe_ffn(experts, x[1, 44]).tobytes()
    assert fastq4.moe_ffn(experts, x[0, :0]).shape == (0, HIDDEN)


def test_a_list_of_matrices_becomes_a_stack(experts, normal):
    lists = {name: list(getattr(experts, name)) for name in ("gate", "up", "down")}
    joined, x = dataclasses.replace(experts, **lists), normal(3, HIDDEN)
    assert (joined.gate.is_packed, joined.down.is_packed) == (True, False)
    assert fastq4.moe_ffn(joined, x).tobytes() == fastq4.moe_ffn(experts, x).tobytes()
    first, *others = lists["up"]
    with pytest.raises(ValueError, match=r"Experts: up: .* the same format"):
        dataclasses.replace(experts, up=[fastq4.quantize(first, "q8_0"), *others])
    with pytest.raises(TypeError, match="one matrix for each expert"):
        dataclasses.replace(experts, up=[fastq4.dequantize(first), *others])


def test_a_batch_reads_each_chosen_expert_once(experts, normal):
    def bytes_read(router_bias, batch):
        biased = dataclasses.replace(experts, router_bias=router_bias)
        with fastq4.profile() as measured:
            fastq4.moe_ffn(biased, normal(batch, HIDDEN))
        return sum(each.bytes * each.calls for each in measured.kernels if "expert" in each.name)

    one_expert = 3 * experts.gate[0].nbytes
    assert bytes_read([0] * 6, 50) - bytes_read([0, 99, 0, 0, 99, 0], 50) == 4 * one_expert


@pytest.mark.parametrize("rope_dim", [0, 20])
def test_positions_through_one_cache_and_a_list_of_caches(layer, rope_dim, normal):
    settings = {"rope_dim": rope_dim, "temperature_scale": 0.7, "temperature_length": 2}
    layer, x = dataclasses.replace(layer, **settings), normal(5, HIDDEN)
    expected = reference.full_layer(layer, x, precision="float32")
    caches = [fastq4.KVCache(9, 2, 32, "float32") for _ in range(2)]
    for cache, length in zip(caches, (4, 2), strict=True):
        fastq4.full_layer(layer, x[:length], cache, precision="float32")
    y = fastq4.full_layer(layer, x[[4, 2]], caches, precision="float32")
    np.testing.assert_allclose(y, expected[[4, 2]], atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"top_k": 7}, ValueError, "top_k is 7, but the router has only 6 experts"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"gate": np.ones((INNER, HIDDEN))}, ValueError, "gate must be a 3-D stack"),
        ({"down": np.ones((COUNT, INNER, HIDDEN))}, ValueError, r"down has shape .* \(6, 64, 32\)"),
        ({"up": np.ones((COUNT, INNER, HIDDEN), np.uint8)}, TypeError, "from_buffer"),
        ({"up": None}, TypeError, "up"),
        ({"up_bias": np.ones(INNER)}, ValueError, r"up_bias has shape \(32,\)"),
        ({"activation": "relu"}, ValueError, "activation must be one of"),
    ],
)
def test_bad_experts(experts, changes, error, message):
    with pytest.raises(error, match=f"(?s)Experts: .*{message}"):
        dataclasses.replace(experts, **changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": None}, TypeError, "gate is missing"),
        ({"experts": {}}, TypeError, "must be a fastq4.Experts, not dict"),
        ({"up": np.ones((INNER, HIDDEN))}, TypeError, "up cannot be given together with experts"),
        ({"activation": "relu2"}, ValueError, "activation is 'relu2', but experts has 'silu'"),
        ({"q": np.ones((HIDDEN, 32))}, ValueError, "hidden size of 64, but q has 32 columns"),
        ({"rope_dim": 34}, ValueError, "rope_dim must be even and at most 32"),
    ],
)
def test_bad_layer(layer, changes, error, message):
    with pytest.raises(error, match=f"Layer: .*{message}"):
        dataclasses.replace(layer, **changes)


def test_bad_call(experts):
    with pytest.raises(ValueError, match=r"x has shape \(3,\), but must be \(..., 64\)"):
        fastq4.moe_ffn(experts, np.ones(3))
    with pytest.raises(TypeError, match=r"must be a fastq4\.Experts, not list"):
        fastq4.moe_ffn([], np.ones(HIDDEN))
