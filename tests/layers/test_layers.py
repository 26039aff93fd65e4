"""The composite operations: retracing, lifetime, caches and shape checks."""

import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache
from fastq4._compiler import program
from fastq4.testing import cases, reference

COMPOSITES = ("q4_matvec_pair", "multi_layer_ffn", "full_layer")
LAYER_CASE = next(case for case in cases() if case.label == "with every option, float32")


@pytest.fixture
def layer():
    return LAYER_CASE.call().args[0]


def tensors_in(value):
    if isinstance(value, fastq4.QTensor):
        return [value]
    if isinstance(value, fastq4.Layer):
        value = list(vars(value).values())
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, tuple | list) else []
    )


@pytest.mark.parametrize("case", [c for c in cases() if c.operation in COMPOSITES], ids=str)
def test_no_retrace_and_no_weights_kept(case, monkeypatch):
    call = case.call()
    call()
    memory = [weakref.ref(w._matrix.data) for w in tensors_in(call.args)]
    monkeypatch.setattr(program, "Trace", None)
    call = case.call(seed=1)
    case.verify(call)
    gc.collect()
    assert memory and not any(alive() is not None for alive in memory)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_decoding_through_a_cache_matches_the_whole_sequence(dtype, layer, normal, isa):
    x, cache = normal(30, 96), KVCache(30, 2, 32, dtype)
    parts = []
    for part in (x[:17], x[17:19], *x[19:]):
        expected = reference.full_layer(layer, part, cache, precision="float32")
        parts.append(fastq4.full_layer(layer, part, cache, precision="float32"))
        np.testing.assert_allclose(parts[-1], expected, atol=2e-3)
        assert parts[-1].shape == part.shape
    whole = reference.full_layer(layer, x, precision="float32")
    np.testing.assert_allclose(np.vstack(parts), whole, atol=1e-2 if dtype == "float16" else 1e-4)
    with pytest.raises(ValueError, match="full_layer: the cache is full"):
        fastq4.full_layer(layer, x[0], cache)
    assert cache.position == 30


def test_a_list_of_caches_gives_each_row_the_bits_that_it_gets_alone(layer, normal):
    caches = [KVCache(200, 2, 32), KVCache(9, 2, 32, "float32"), KVCache(40, 2, 32, "q8_0")]
    for cache, length in zip(caches, (150, 0, 7), strict=True):
        fastq4.full_layer(layer, normal(length, 96), cache)
    twins = copy.deepcopy(caches)
    compiled = fastq4.compile(lambda x: fastq4.full_layer(layer, x, caches))
    for run in (lambda x: fastq4.full_layer(layer, x, caches), compiled, compiled):
        x = normal(3, 96)
        alone = [fastq4.full_layer(layer, *pair) for pair in zip(x, twins, strict=True)]
        np.testing.assert_array_equal(run(x), alone)
    assert [cache.position for cache in caches] == [153, 3, 10]
    assert fastq4.full_layer(layer, normal(0, 96), []).shape == (0, 96)


def test_a_bad_list_of_caches_changes_none(layer, normal):
    good, full = KVCache(4, 2, 32), KVCache(1, 2, 32)
    fastq4.full_layer(layer, normal(96), [full])
    for caches, error, message in (
        ([good], ValueError, "x has 2 rows, but needs one for each of 1 caches"),
        ([good, good], ValueError, "in the list twice"),
        ([good, full], ValueError, "the cache is full"),
        ([good, KVCache(4, 1, 32)], ValueError, r"cache\[1\] holds 1 heads"),
        ([good, None], TypeError, r"cache\[1\] must be a KVCache, not NoneType"),
    ):
        with pytest.raises(error, match=message):
            fastq4.full_layer(layer, normal(2, 96), caches)
    assert good.position == 0


def test_layers_compose_into_one_program(layer, normal):
    def model(x, caches):
        for cache in caches:
            x = fastq4.full_layer(layer, x, cache)
        return x

    compiled = fastq4.compile(model)
    ours, theirs = ([KVCache(3, 2, 32) for _ in range(2)] for _ in range(2))
    for x in normal(3, 1, 96):
        np.testing.assert_array_equal(compiled(x, ours), model(x, theirs))


def test_plain_arrays_in_a_layer_are_read_afresh(layer, normal):
    layer, x = dataclasses.replace(layer, o=normal(96, 128).astype("f2")), normal(2, 96)
    for _ in range(2):
        expected = reference.full_layer(layer, x, precision="float32")
        np.testing.assert_allclose(
            fastq4.full_layer(layer, x, precision="float32"), expected, atol=1e-4
        )
        layer.o[::2] = 0
        layer.attn_norm[:] += 1


ARRAYS = [
    name for name, value in vars(LAYER_CASE.call().args[0]).items() if hasattr(value, "shape")
]


@pytest.mark.parametrize("name", ARRAYS)
def test_every_shape_is_checked(name, layer):
    shape = getattr(layer, name).shape
    wrong = np.ones(
        (shape[0] + 1,) if len(shape) == 1 else (shape[0] + (name == "q"), shape[1] + 1)
    )
    with pytest.raises(ValueError, match=f"Layer: {name} has"):
        dataclasses.replace(layer, **{name: wrong})


def test_layer_is_frozen_and_checks_its_settings(layer):
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.eps = 1
    for name, value in {
        "kv_heads": 3,
        "activation": "gelu",
        "window": 0,
        "rope_style": "x",
    }.items():
        with pytest.raises(ValueError, match=name):
            dataclasses.replace(layer, **{name: value})
    with pytest.raises(ValueError, match=r"\(seq, 96\)"):
        fastq4.full_layer(layer, np.ones(95))
    with pytest.raises(ValueError, match="2 KV heads of size 32"):
        fastq4.full_layer(layer, np.ones(96), KVCache(4, 4, 32))


def test_ffn_widths_out_and_errors(normal):
    gate, up, down, x = normal(9, 5), normal(9, 5), normal(4, 9), normal(2, 3, 5)
    out = np.empty((2, 3, 4), "f4")
    assert fastq4.multi_layer_ffn([(gate, up, down)], x, out=out) is out
    np.testing.assert_allclose(out, reference.multi_layer_ffn([(gate, up, down)], x), atol=1e-4)
    for layers, options, message in (
        ([(gate, up, down)], {"residual": True}, r"layers\[0\]'s down has shape \(4, 9\)"),
        ([(gate, up, down)] * 2, {}, r"layers\[1\]'s gate"),
        ([(gate, up, down, x)], {}, "norm weight"),
        ([(gate, up)], {}, r"\(gate, up, down\)"),
        ([(gate, up, down)], {"out": gate.reshape(-1)[:24].reshape(2, 3, 4)}, "overlaps"),
    ):
        with pytest.raises(ValueError, match=message):
            fastq4.multi_layer_ffn(layers, x, **options)
    with pytest.raises(ValueError, match="w2 has 9 columns"):
        fastq4.q4_matvec_pair(gate, down, x)
