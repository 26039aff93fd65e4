"""Quantized layers as MLX itself writes them."""

import json

import numpy as np
import pytest

import fastq4
from fastq4 import FileFormatError
from support.model_files import assert_same_tensors, is_mapped

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


mx = pytest.importorskip("mlx.core")


def mlx_layer(name, w, dtype=mx.float16, **settings):
    parts = mx.quantize(mx.array(w).astype(dtype), **settings)
    names = (f"{name}.weight", f"{name}.scales", f"{name}.biases")
    return dict(zip(names, parts, strict=False))


def write_mlx(path, arrays, quantization):
    mx.save_safetensors(str(path), arrays)
    (path.parent / "config.json").write_text(json.dumps({"quantization": quantization}))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.float32], ids=str)
def test_mlx_layers_honour_their_overrides(dtype, path, normal):
    model_wide = {"bits": 4, "group_size": 64}
    # "a" and "b" have the same shapes in the file.
    layers = {
        "a": ((3, 256), model_wide),
        "b": ((3, 128), {"bits": 8, "group_size": 32}),
        "experts": ((2, 3, 128), model_wide),
    }
    arrays = {"a.bias": mx.ones(3), "dense.weight": mx.ones((2, 4))}
    for name, (shape, settings) in layers.items():
        arrays |= mlx_layer(name, normal(*shape), dtype, **settings)
    write_mlx(path, arrays, model_wide | {"b": layers["b"][1], "experts": True, "dense": False})
    for model in (fastq4.load(path.parent), fastq4.load(path)):
        assert sorted(model) == ["a.bias", "a.weight", "b.weight", "dense.weight", "experts.weight"]
        for name, (shape, settings) in layers.items():
            w = model[f"{name}.weight"]
            assert (w.shape, w.format) == (shape, f"affine{settings['bits']}")
            assert is_mapped(w) and is_mapped(w.scales) and is_mapped(w.biases)
            floats = (arrays[f"{name}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
            expected = mx.dequantize(arrays[f"{name}.weight"], *floats, **settings)
            np.testing.assert_allclose(fastq4.dequantize(w), expected, atol=1e-6)


def test_mlx_layers_in_every_other_mode(path, normal):
    layers = {f"affine{bits}": {"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6)}
    layers |= {mode: {"mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")}
    w = normal(2, 3, 96)  # its rows end in half a block of nvfp4
    parts = {name: mlx_layer(name, w, mx.float32, **given) for name, given in layers.items()}
    arrays = {name: array for layer in parts.values() for name, array in layer.items()}
    write_mlx(path, arrays, {"bits": 4, "group_size": 64} | layers)
    model = fastq4.load(path.parent)
    for name, settings in layers.items():
        expected = mx.dequantize(*parts[name].values(), dtype=mx.float32, **settings)
        assert model[f"{name}.weight"].format == name
        np.testing.assert_allclose(fastq4.dequantize(model[f"{name}.weight"]), expected, atol=1e-6)
    np.testing.assert_array_equal(model["nvfp4.scales"], arrays["nvfp4.scales"])


def test_an_mlx_layer_with_a_global_scale(path, normal):
    w = mx.array(normal(3, 64))
    settings = {"mode": "nvfp4", "global_scale": mx.abs(w).max()}
    arrays = mlx_layer("a", w, mx.float32, **settings)
    expected = mx.dequantize(*arrays.values(), dtype=mx.float32, **settings)
    write_mlx(path, arrays | {"a.global_scale": settings["global_scale"]}, {"mode": "nvfp4"})
    values = fastq4.dequantize(fastq4.load(path.parent)["a.weight"])
    np.testing.assert_allclose(values, expected, rtol=3e-7)


def test_an_mlx_layer_may_span_shards(folder, normal):
    arrays = mlx_layer("a", normal(2, 64))
    mx.save_safetensors(str(folder / FIRST), {"a.scales": arrays.pop("a.scales")})
    write_mlx(folder / SECOND, arrays, {"bits": 4, "group_size": 64})
    assert [w.shape for w in fastq4.load(folder).values()] == [(2, 64)]


@pytest.mark.parametrize(
    ("made_with", "override", "message"),
    [
        ({"bits": 3}, {"bits": 7, "group_size": 64}, "7 bits in groups of 64"),
        ({"mode": "mxfp4"}, {"mode": "mxfp6", "bits": 4, "group_size": 32}, "mode 'mxfp6'"),
        ({"mode": "mxfp4"}, {"mode": "nvfp4"}, "one for each 16 columns"),
        ({"mode": "mxfp4"}, {"bits": 4, "group_size": 32}, "no biases"),
        ({}, {"bits": 4, "group_size": 16}, "4 bits in groups of 16"),
        ({"bits": 8}, True, r"scales has shape \(2, 2\), but 256 columns of 4 bits"),
        ({}, False, "says that it is not quantized"),
    ],
)
def test_other_mlx_layers_are_refused_by_name(made_with, override, message, path, normal):
    arrays = mlx_layer("usual", normal(2, 128)) | mlx_layer("rare", normal(2, 128), **made_with)
    write_mlx(path, arrays, {"bits": 4, "group_size": 64, "rare": override})
    model = fastq4.load(path.parent)
    assert model["usual.weight"].shape == (2, 128)
    with pytest.raises(FileFormatError, match=rf"tensor 'rare\.weight' .*{message}"):
        model["rare.weight"]


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (4, '"quantization" must be a JSON object'),
        ({"bits": "4"}, "\"bits\" for 'a' must be a positive integer, not '4'"),
        ({"bits": 0}, "positive integer, not 0"),
        ({"mode": 1}, "must be a string"),
        ({"a": [4]}, "the quantization of 'a' must be"),
    ],
)
def test_a_bad_mlx_config(quantization, message, path, normal):
    write_mlx(path, mlx_layer("a", normal(2, 64)), quantization)
    with pytest.raises(FileFormatError, match=rf"config\.json: .*{message}"):
        fastq4.load(path.parent)


def test_mlx_parts_stay_separate_without_a_config(path, normal):
    arrays = mlx_layer("a", normal(2, 64))
    mx.save_safetensors(str(path), arrays)
    assert_same_tensors(fastq4.load(path), {name: np.array(part) for name, part in arrays.items()})
