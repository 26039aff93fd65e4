"""Compares bytes and values with those of the packages that define the formats."""

import ctypes
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import fastq4
from fastq4 import QTensor
from fastq4.testing import reference

GGML = {
    name: gguf.GGMLQuantizationType[name.upper()]
    for name in fastq4.formats(readable=True)
    if name.upper() in gguf.GGMLQuantizationType.__members__
}
# gguf has no encoder for these. With each, the relative error of ggml's own on normal values,
# which a test with llama-cpp-python checks.
GGML_ERRORS = {
    "q2_k": 0.2964,
    "q3_k": 0.1509,
    "q4_k": 0.0713,
    "q5_k": 0.0361,
    "q6_k": 0.0177,
    "iq4_nl": 0.0760,
    "iq4_xs": 0.0767,
}


def relative_error(data, name, w):
    return np.linalg.norm(gguf.quants.dequantize(data, GGML[name]) - w) / np.linalg.norm(w)


def encode_with_ggml(w, name):
    import llama_cpp

    ggml = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))
    data = np.empty_like(fastq4.quantize(w, name).data)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (w, data)]
    sizes = [ctypes.c_int64(size) for size in (0, *w.shape)]
    ggml.ggml_quantize_chunk(int(GGML[name]), *pointers, *sizes, None, None)
    return data


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture
def awkward(rng, normal):
    """Rows over many magnitudes, with zeros, ties of either sign, and halfway values."""
    w = normal(300, 256) * np.exp(rng.uniform(-22, 8, (300, 1))).astype("f4")
    w[0] = 0
    w[1] = np.resize([-3, 3, 1], 256)
    w[2] = np.resize([3, -3, 1], 256)
    w[3:50] = rng.integers(-16, 17, (47, 256)) / 2
    w[50] = -0.0
    return w


@pytest.mark.parametrize(
    "name", [name for name in fastq4.formats() if name in GGML.keys() - {*GGML_ERRORS, "nvfp4"}]
)
def test_bytes_are_those_of_gguf(name, awkward, isa):
    expected = gguf.quants.quantize(awkward, GGML[name])
    assert fastq4.quantize(awkward, name).data.tobytes() == expected.tobytes()


def test_mxfp4_exponents_next_to_each_power_of_two(isa):
    powers = np.exp2(np.arange(-120, 125)).astype("f4")
    peaks = (powers.view("i4")[:, None] + np.arange(-3, 2, dtype="i4")).view("f4").reshape(-1, 1)
    w = peaks * np.linspace(-1, 1, 32, dtype="f4")
    assert fastq4.quantize(w, "mxfp4").data.tobytes() == gguf.quantize(w, GGML["mxfp4"]).tobytes()


@pytest.mark.parametrize("name", GGML_ERRORS)
class TestSearchingEncoders:
    @pytest.mark.heavy
    def test_the_error_is_below_that_of_ggml(self, name, normal, isa):
        w = normal(128, 2048)
        assert relative_error(fastq4.quantize(w, name).data, name, w) < 0.99 * GGML_ERRORS[name]

    def test_every_instruction_set_writes_the_same_bytes(self, name, awkward, isa):
        data = fastq4.quantize(awkward, name).data
        with fastq4.options(isa="scalar"):
            np.testing.assert_array_equal(fastq4.quantize(awkward, name).data, data)

    @pytest.mark.parametrize("value", [-3, 0.02, 500])
    def test_constant_and_lone_values_are_kept(self, name, value):
        w = np.full((2, 256), value, "f4")
        w[1, 1:] = 0
        values = fastq4.dequantize(fastq4.quantize(w, name))
        np.testing.assert_allclose(values, w, atol=0.01 * abs(value))

    @pytest.mark.llama_cpp
    def test_beside_ggml_itself(self, name, normal, rng):
        w = normal(128, 2048)
        error = relative_error(encode_with_ggml(w, name), name, w)
        assert error == pytest.approx(GGML_ERRORS[name], rel=0.005)
        for other in (
            w * 0.002,
            w + 1,
            w * (rng.random(w.shape) < 0.1),
            rng.standard_t(3, w.shape).astype("f4"),
            rng.uniform(-2, -1, w.shape).astype("f4"),
            fastq4.dequantize(fastq4.quantize(w)),
        ):
            ours, theirs = fastq4.quantize(other, name).data, encode_with_ggml(other, name)
            assert relative_error(ours, name, other) <= relative_error(theirs, name, other)


@pytest.mark.parametrize("name", GGML)
def test_random_bytes_decode_as_in_gguf(name, rng, layout, isa):
    block, size = gguf.GGML_QUANT_SIZES[GGML[name]]
    data = rng.integers(256, size=(600, 256 // block * size), dtype=np.uint8)
    w = layout(QTensor.from_buffer(data, name, (600, 256)))
    with np.errstate(invalid="ignore", over="ignore"):
        expected = gguf.quants.dequantize(data, GGML[name])
        np.testing.assert_array_equal(reference.dequantize(w), expected)
    values = fastq4.dequantize(w)
    np.testing.assert_array_equal(values, expected)
    assert (np.signbit(values) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    "name", [name for name in GGML if gguf.GGML_QUANT_SIZES[GGML[name]][0] > 1]
)
def test_products_with_random_bytes(name, rng, normal, layout, isa):
    """Encoders leave much of a format unused, such as negative scales."""
    block, size = gguf.GGML_QUANT_SIZES[GGML[name]]
    blocks = rng.integers(256, size=(4000, size), dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        peaks = np.abs(gguf.quants.dequantize(blocks, GGML[name])).max(axis=1)
    data = rng.choice(blocks[(peaks > 0.1) & (peaks < 1000)], 70 * 512 // block)
    w = layout(QTensor.from_buffer(data, name, (70, 512)))
    for batch in (1, 5, 20):
        x, a = normal(batch, 512), normal(batch, 70)
        for precision in ("fast", "float32"):
            expected = reference.q4_matvec(w, x, precision=precision)
            np.testing.assert_allclose(
                fastq4.q4_matvec(w, x, precision=precision), expected, atol=0.02
            )
        np.testing.assert_allclose(fastq4.q4_vecmat(a, w), reference.q4_vecmat(a, w), atol=0.02)


def test_every_f16_survives_and_halfway_values_round_to_even(isa):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype("f4")
    values = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2])[None]
    values = np.concatenate([values, -values])
    assert fastq4.quantize(values, "f16").data.tobytes() == values.astype("f2").tobytes()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
class TestAffine:
    def mlx_arrays(self, mx, w, dtype, group_size, bits):
        floats = mx.array(w.astype("f4")).astype(getattr(mx, np.dtype(dtype).name))
        codes, scales, biases = mx.quantize(floats, group_size=group_size, bits=bits)
        return np.array(codes), *(
            np.array(a.astype(mx.float32)).astype(dtype) for a in (scales, biases)
        )

    def test_encoding_is_that_of_mlx(self, mx, awkward, dtype, group_size, bits, isa):
        w = awkward.astype(dtype)
        codes, scales, biases = self.mlx_arrays(mx, w, dtype, group_size, bits)
        ours = fastq4.quantize(w, f"affine{bits}", group_size=group_size)
        assert ours.scales.dtype == dtype
        np.testing.assert_array_equal(ours.scales.astype("f4"), scales.astype("f4"))
        np.testing.assert_array_equal(ours.biases.astype("f4"), biases.astype("f4"))
        np.testing.assert_array_equal(ours.data.view(np.uint32), codes)

    def test_products_match_mlx(self, mx, normal, dtype, group_size, bits, layout, isa):
        codes, scales, biases = self.mlx_arrays(mx, normal(37, 1152), dtype, group_size, bits)
        assert (scales < 0).any()
        wide = [mx.array(codes), mx.array(scales.astype("f4")), mx.array(biases.astype("f4"))]
        expected = np.array(mx.dequantize(*wide, group_size=group_size, bits=bits))
        w = layout(QTensor.from_affine(codes, scales, biases, group_size=group_size, bits=bits))
        np.testing.assert_allclose(fastq4.dequantize(w), expected, atol=1e-6)
        for batch in (1, 3, 20):
            x = fastq4.quantize_q8(normal(batch, 1152))
            np.testing.assert_allclose(
                fastq4.q4_matvec(w, x), reference.q4_matvec(expected, x), atol=2e-4
            )


def test_uint16_scales_are_bfloat16_bits(normal):
    w = fastq4.quantize(normal(5, 64).astype(ml_dtypes.bfloat16), "affine4")
    bits = QTensor.from_affine(w.data.view("u4"), w.scales.view("u2"), w.biases.view("u2"))
    np.testing.assert_array_equal(fastq4.dequantize(bits), fastq4.dequantize(w))


def test_i2_s_layout_byte_by_byte(layout, isa):
    data = bytearray([0b01010101] * 32) + np.float32(0.5).tobytes() + bytes(28)
    data[3] = 0b10_00_01_10
    expected = np.zeros((1, 128), "f4")
    expected[0, [3, 35, 99]] = 0.5, -0.5, 0.5
    w = layout(QTensor.from_buffer(data, "I2_S", (1, 128)))
    np.testing.assert_array_equal(fastq4.dequantize(w), expected)
    assert (w.scales, w.biases) == (0.5, None)
    assert fastq4.quantize(expected, "i2_s").data.tobytes() == data[:32]
    without_trailer = QTensor.from_buffer(data[:32], "i2_s", (1, 128), scale=2)
    np.testing.assert_array_equal(fastq4.dequantize(without_trailer), 4 * expected)
    with pytest.raises(ValueError, match="trailer"):
        QTensor.from_buffer(data[:32], "i2_s", (1, 128))


def test_i2_s_rounds_other_weights_to_their_mean_magnitude(normal, isa):
    w = normal(9, 256)
    step = np.abs(w).mean()
    expected = np.clip(np.rint(w / step), -1, 1) * step
    np.testing.assert_allclose(fastq4.dequantize(fastq4.quantize(w, "i2_s")), expected, rtol=1e-6)


def test_a_tensor_can_be_requantized(normal, layout):
    w = layout(fastq4.quantize(normal(2, 9, 64), "affine8"))
    expected = fastq4.quantize(fastq4.dequantize(w))
    np.testing.assert_array_equal(fastq4.quantize(w).data, expected.data)
