"""NVFP4, MXFP8, NF4 and FP4 against their owners, and the scales that lie outside their blocks."""

import pickle
import statistics

import gguf
import numpy as np
import pytest

import fastq4
from fastq4 import QTensor
from fastq4._tensor import stacks
from fastq4.testing import reference
from support.model_files import is_mapped, write_with_gguf

NVFP4 = gguf.GGMLQuantizationType.NVFP4


def from_mlx(codes, scales, mode):
    codes, scales = np.array(codes).view("u1"), np.array(scales)
    shape = (len(codes), codes.shape[1] * (2 if mode == "nvfp4" else 1))
    if mode == "nvfp4":
        halves = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 2, 8)
        fields = scales.reshape(-1, 4), (halves[:, 0] | halves[:, 1] << 4).reshape(-1, 32)
    else:
        fields = scales.reshape(-1, 1), codes.reshape(-1, 32)
    return QTensor.from_buffer(np.hstack(fields), mode, shape)


@pytest.fixture
def varied(rng, normal):
    """Rows over many magnitudes, with zeros and values halfway between two levels."""
    w = normal(120, 256) * np.exp(rng.uniform(-16, 6, (120, 1))).astype("f4")
    w[0], w[1] = 0, -0.0
    w[2:30] = rng.integers(-24, 25, (28, 256)) / 4
    w[30:40] = rng.integers(-448, 449, (10, 256))
    return w


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp8"])
def test_bytes_and_values_are_those_of_mlx(mode, varied, layout, isa):
    mx = pytest.importorskip("mlx.core")
    codes, scales = mx.quantize(mx.array(varied), mode=mode)
    theirs, ours = from_mlx(codes, scales, mode), fastq4.quantize(varied, mode)
    assert ours.scales is None
    np.testing.assert_array_equal(ours.data, theirs.data)
    expected = mx.dequantize(codes, scales, mode=mode, dtype=mx.float32)
    np.testing.assert_array_equal(fastq4.dequantize(layout(theirs)), expected)


def test_every_mxfp8_code_and_exponent_decodes_as_in_mlx(layout, isa):
    mx = pytest.importorskip("mlx.core")
    every = np.arange(256, dtype="u1")
    codes, scales = np.tile(every, (256, 1)).view("u4"), every[:, None].repeat(8, axis=1)
    expected = mx.dequantize(mx.array(codes), mx.array(scales), mode="mxfp8", dtype=mx.float32)
    w = layout(from_mlx(codes, scales, "mxfp8"))
    np.testing.assert_array_equal(fastq4.dequantize(w), expected)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(reference.dequantize(w), expected)


@pytest.mark.owners
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("name", ["nf4", "fp4"])
def test_bytes_and_values_are_those_of_bitsandbytes(name, group_size, varied, layout, isa):
    import torch
    from bitsandbytes import functional

    values = torch.from_numpy(varied)
    codes, state = functional.quantize_4bit(values, blocksize=group_size, quant_type=name)
    ours = fastq4.quantize(varied, name, group_size=group_size)
    np.testing.assert_array_equal(ours.data.ravel(), codes.ravel())
    np.testing.assert_array_equal(ours.scales.ravel(), state.absmax)
    w = QTensor.from_buffer(codes, name, varied.shape, scale=state.absmax, group_size=group_size)
    expected = functional.dequantize_4bit(codes, state)
    np.testing.assert_array_equal(fastq4.dequantize(layout(w)), expected)


def every_level(name):
    """One row of the codes 0 to 15, twice, with a scale of 1."""
    data = bytes.fromhex("0123456789abcdef" * 2)
    return QTensor.from_buffer(data, name, (1, 32), scale=[1.0], group_size=32)


def test_nf4_levels_are_quantiles_of_the_normal_distribution(layout, isa):
    quantile = statistics.NormalDist().inv_cdf
    below, above = ([quantile(p) for p in np.linspace(0.9677083, 0.5, n)[:-1]] for n in (8, 9))
    expected = np.sort([*np.negative(below), 0, *above]) / above[0]
    values = fastq4.dequantize(layout(every_level("nf4")))
    np.testing.assert_allclose(values[0], np.tile(expected, 2), atol=1e-6)


@pytest.mark.parametrize(("name", "most"), [("nf4", 0.004), ("fp4", 0.0053)])
def test_only_fast_precision_rounds_the_levels(name, most, layout, isa):
    w, identity = layout(every_level(name)), np.eye(32, dtype="f4")
    levels = fastq4.dequantize(w).T
    np.testing.assert_array_equal(fastq4.q4_matvec(w, identity, precision="float32"), levels)
    error = fastq4.q4_matvec(w, identity) - levels
    assert 0.001 < np.abs(error).max() < most


@pytest.mark.parametrize("size", [1e-30, 1e-4, 0.02, 1, 1e4, 1e30])
def test_nvfp4_is_equally_accurate_at_any_magnitude(size, normal):
    values = normal(64, 256).astype("f8") * size
    error = fastq4.dequantize(fastq4.quantize(values, "nvfp4")) - values
    assert np.linalg.norm(error) / np.linalg.norm(values) < 0.1


@pytest.fixture
def stack(normal):
    return fastq4.quantize(normal(3, 21, 128), "nvfp4")


def with_factors(w, **factors):
    return QTensor.from_buffer(w.data, "nvfp4", w.shape, **factors)


@pytest.mark.parametrize("shape", [(), (3,), (3, 21)], ids=["tensor", "expert", "row"])
@pytest.mark.parametrize(("name", "apply"), [("scale", np.multiply), ("divisor", np.divide)])
def test_nvfp4_factors(name, apply, shape, stack, rng, normal, layout, isa):
    factors = rng.uniform(0.3, 3, shape).astype("f4")
    w = layout(with_factors(stack, **{name: factors}))

    # The owners apply the factor to the block's scale, and then multiply by the level.
    blocks = stack.data.reshape(3, 21, 2, 36).copy()
    scales = 2 * gguf.quants.NVFP4.ue4m3_to_fp32(blocks[..., :4]).astype("f4").reshape(3, 21, 8)
    blocks[..., :4] = 0x38  # 1.0
    levels = gguf.dequantize(blocks.reshape(3, 21, 72), NVFP4)
    each_row = factors.reshape(shape + (1,) * (3 - len(shape)))
    expected = levels * apply(scales, each_row).repeat(16, axis=-1)

    for same in (w, pickle.loads(pickle.dumps(w))):
        np.testing.assert_array_equal(fastq4.dequantize(same), expected)
    np.testing.assert_array_equal(reference.dequantize(w), expected)
    np.testing.assert_array_equal(fastq4.dequantize(w[1, 5:20]), expected[1, 5:20])
    for batch in (1, 3, 20):
        x, ids = normal(batch, 1, 128), rng.integers(3, size=(batch, 2))
        for precision in ("fast", "float32"):
            y = fastq4.q4_matvec(w, x, experts=ids, precision=precision)
            exact = reference.q4_matvec(w, x, experts=ids, precision=precision)
            np.testing.assert_allclose(y, exact, atol=1e-4)
        a = normal(batch, 21)
        np.testing.assert_allclose(a @ w[2], a @ expected[2], atol=1e-4)


def test_one_compiled_function_takes_weights_with_and_without_factors(stack, normal, layout):
    product, x = fastq4.compile(lambda w, x: w[1, 3:] @ x), normal(128)
    for w in (stack, with_factors(stack, scale=3), with_factors(stack, divisor=7), stack):
        np.testing.assert_array_equal(product(layout(w), x), w[1, 3:] @ x)


def test_experts_with_and_without_factors_form_a_stack(stack):
    experts = [stack[0], with_factors(stack[1], scale=3)]
    expected = [fastq4.dequantize(w) for w in experts]
    np.testing.assert_array_equal(fastq4.dequantize(stacks.stack(experts)), expected)


def test_gguf_stores_the_factor_as_a_sibling_tensor(stack, layout, tmp_path):
    scales = np.array([0.3, 1.7, 5], "f4")
    theirs = {"a.weight": stack, "a.scale": scales, "b.weight": stack[0], "b.scale": scales[:1]}
    original = write_with_gguf(tmp_path / "theirs.gguf", theirs)
    model = fastq4.load(original)
    assert list(model) == ["a.weight", "b.weight"] and is_mapped(model["a.weight"])
    expected = gguf.dequantize(stack.data, NVFP4) * scales[:, None, None]
    np.testing.assert_allclose(fastq4.dequantize(model["a.weight"]), expected, rtol=2e-7)
    np.testing.assert_allclose(fastq4.dequantize(model["b.weight"]), expected[0], rtol=2e-7)
    fastq4.save(tmp_path / "ours.gguf", {n: layout(w) for n, w in model.items()}, model.metadata)
    assert (tmp_path / "ours.gguf").read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    ("scale", "message"),
    [(np.ones(2, "f4"), "one value for each matrix"), (np.full(1, np.nan, "f4"), "finite")],
)
def test_a_damaged_sibling_is_refused(scale, message, stack, tmp_path):
    path = write_with_gguf(tmp_path / "a.gguf", {"a.weight": stack, "a.scale": scale})
    with pytest.raises(fastq4.FileFormatError, match=message):
        fastq4.load(path)["a.weight"]


def test_save_refuses_factors_that_gguf_cannot_hold(stack, rng, tmp_path):
    scaled = with_factors(stack, divisor=4)
    for message, tensors in {
        "can only multiply": {"a": with_factors(stack, divisor=3)},
        "different factors in its rows": {"a": with_factors(stack, scale=rng.random((3, 21)))},
        "clashes with 'a.scale'": {"a.weight": scaled, "a.scale": np.ones(3, "f4")},
        "clashes with 'a'": {"a.weight": scaled, "a": stack},
    }.items():
        with pytest.raises(ValueError, match=message):
            fastq4.save(tmp_path / "a.gguf", tensors)
    fastq4.save(tmp_path / "a.gguf", {"a": scaled})
    loaded = fastq4.load(tmp_path / "a.gguf")["a"]
    np.testing.assert_array_equal(fastq4.dequantize(loaded), fastq4.dequantize(stack) / 4)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("nf4", {}, r"scale must have the shape \(2, 2\) .* but it is None"),
        ("nf4", {"scale": np.ones(8)}, r"for each 64 weights, but it is \(8,\)"),
        ("nf4", {"scale": np.ones(1), "group_size": 256}, "32, 64 or 128, not 256"),
        ("nf4", {"scale": np.ones(4, "u1")}, "must hold floats, not uint8"),
        ("nf4", {"scale": np.ones(4), "divisor": 2}, "divisor is for nvfp4"),
        ("nvfp4", {"scale": np.ones(3)}, "one for each matrix or one for each row"),
        ("nvfp4", {"scale": 1e39}, "scale must be finite"),
        ("nvfp4", {"divisor": 0}, "divisor must be finite, and not 0"),
        ("nvfp4", {"group_size": 64}, "group_size is for"),
    ],
)
def test_from_buffer_refuses_wrong_scales(name, keywords, message):
    data = bytes(128 if name == "nf4" else 144)
    with pytest.raises((TypeError, ValueError), match=message):
        QTensor.from_buffer(data, name, (2, 128), **keywords)
