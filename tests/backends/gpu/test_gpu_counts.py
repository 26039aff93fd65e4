"""What can be counted in place of a GPU's speed: launches, their threads, and their loads."""

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache, QTensor, llm
from fastq4._backends.gpu import open_device
from fastq4._backends.gpu.plan import Plan
from fastq4._core.formats import find_format
from fastq4.testing import weights_like
from support.gpus import BACKENDS, SAMPLED_FORMATS
from support.tiny_models import tiny

each_back_end = pytest.mark.parametrize("gpu", BACKENDS, indirect=True)


def launch_names(function):
    with fastq4.profile() as measured:
        function()
    names = [kernel.name for kernel in measured.kernels for _ in range(kernel.calls)]
    return [name for name in names if not name.startswith("transfer/")]


def zeros(rows, cols):
    data = np.zeros((rows, find_format("", "q4_0").row_bytes(cols)), np.uint8)
    return QTensor.from_buffer(data, "q4_0", (rows, cols))


def make_layer(hidden, heads, kv_heads, dim, extras=""):
    sizes = {"q_bias": heads * dim, "k_bias": kv_heads * dim, "v_bias": kv_heads * dim}
    sizes |= {"q_norm": dim, "k_norm": dim}
    names = ["attn_norm", "ffn_norm", *extras.split()]
    return fastq4.Layer(
        **{name: np.ones(sizes.get(name, hidden), "f4") for name in names},
        **{name: zeros(kv_heads * dim, hidden) for name in ("k", "v")},
        **{name: zeros(hidden, hidden) for name in ("gate", "up", "down")},
        q=zeros(heads * dim, hidden),
        o=zeros(hidden, heads * dim),
        heads=heads,
        kv_heads=kv_heads,
    )


def cache_with(keys, capacity, kv_heads=1, dim=32):
    cache = KVCache(capacity, kv_heads, dim)
    with fastq4.options(backend="cpu"):
        cache.append(*np.zeros((2, keys, kv_heads, dim), "f2"))
    return cache


@each_back_end
@pytest.mark.parametrize(
    "extras",
    [
        "",
        "q_bias k_bias v_bias o_bias",
        "q_norm k_norm",
        "q_norm k_norm post_attn_norm post_ffn_norm",
    ],
    ids=["llama", "biases", "qwen3", "gemma3"],
)
@pytest.mark.parametrize(("keys", "expected"), [(100, 8), (300, 9)])
def test_a_token_takes_at_most_nine_launches_a_layer(extras, keys, expected, gpu):
    layer = make_layer(64, 2, 1, 32, extras)

    @fastq4.compile
    def decode(x, caches):
        for cache in caches:
            x = fastq4.full_layer(layer, x, cache)
        return x

    def launches(layers):
        caches = [cache_with(keys, 4096) for _ in range(layers)]
        return len(launch_names(lambda: decode(np.ones(64, "f4"), caches)))

    # A layer that ends with a norm shares that launch with the next layer's first.
    assert (launches(1), launches(2)) == tuple(n * expected + ("post" in extras) for n in (1, 2))


def test_the_double_sees_as_few_launches_for_a_models_token(double, tmp_path):
    with fastq4.options(backend="metal"):
        model = llm.load(tiny("llama").write_folder(tmp_path), format="q4_0")
        model.forward([3, 4])
        double.reset()
        model.forward([5])
    # The embedding, the first norm and the output's product are in no layer.
    assert double.counters()["dispatches"] == 8 * len(model._decoder.layers) + 3


@each_back_end
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(20, 5, 128), (8, 4, 256)])
def test_every_launch_of_a_token_has_256_threads(heads, kv_heads, dim, gpu, monkeypatch):
    threads = {}

    def note_only(plan, name, pipeline, items, *_, **__):
        threads[name] = min(threads.get(name, np.inf), items * pipeline.threads_per_item)

    monkeypatch.setattr(Plan, "launch", note_only)
    layer, embedding = make_layer(2560, heads, kv_heads, dim, "q_norm k_norm"), zeros(9, 2560)

    @fastq4.compile
    def decode(token, cache):
        return fastq4.full_layer(layer, fastq4.dequantize(embedding, token), cache)

    for keys in (0, 300):
        decode([1], cache_with(keys, 512, kv_heads, dim))
    assert len(threads) == 9 and min(threads.values()) >= 256, threads


@pytest.mark.parametrize("name", SAMPLED_FORMATS)
def test_a_batch_of_up_to_eight_loads_each_weight_byte_once(name, normal, double):
    double.traced = "matvec", "matvec_batch"
    w = weights_like(normal(8, 2048), name)
    for batch in (1, 2, 5, 8):
        x = normal(batch, 2048)
        loads = double.loads(w.data, lambda: fastq4.q4_matvec(w, x, backend="metal"))  # noqa: B023
        assert np.bincount(loads).tolist() == [0, w.data.nbytes], batch


@pytest.mark.parametrize(("tokens", "count"), [(1, 4), (2, 40), (8, 4), (8, 40)])
def test_moe_ffn_loads_each_chosen_expert_once(tokens, count, normal, double):
    double.traced = "matvec", "matvec_batch"
    stacks = {name: fastq4.quantize(normal(count, 32, 32)) for name in ("gate", "up", "down")}
    router, x = fastq4.quantize(normal(count, 32)), normal(32) + normal(tokens, 32) / 2
    experts = fastq4.Experts(router=router, top_k=2, **stacks)
    chosen = np.argsort(x @ fastq4.dequantize(router).T)[:, -2:]
    expected = np.isin(np.arange(count), chosen)
    assert tokens == 1 or expected.sum() < chosen.size  # some tokens share an expert
    for stack in stacks.values():
        loads = double.loads(stack.data, lambda: fastq4.moe_ffn(experts, x, backend="metal"))
        assert (loads.reshape(count, -1) == expected[:, None]).all()


def test_decoding_attention_works_in_proportion_to_the_keys_held(double):
    double.traced = "attention", "merge_attention"
    attend = fastq4.compile(
        lambda q, k, cache: fastq4.causal_attention(q, *cache.append(k, k)), backend="metal"
    )
    q, span = np.ones((1, 4, 32), "f4"), open_device("metal").shaders.tuning.attention_threads

    def threads(keys, capacity):
        cache, before = cache_with(keys - 1, capacity), double.counters()["threads"]
        loads = double.loads(cache._state.keys, lambda: attend(q, q[:, :1], cache))
        assert (loads.reshape(capacity, -1) == (np.arange(capacity) < keys)[:, None]).all()
        return double.counters()["threads"] - before

    shortest = threads(1, 1)
    for keys in (1, span, span + 1, 5 * span):
        assert threads(keys, keys) == threads(keys, 20_000) <= shortest + 3 * (keys - 1)
