"""Values at the edges: zeros, tiny and huge numbers, NaN, and codes at their extremes."""

import itertools

import gguf
import numpy as np
import pytest

import fastq4
from fastq4 import Q8, QTensor
from fastq4.testing import reference, weights_like

STRATEGIES = ["auto", "activation-parallel", "weight-parallel", "no-parallel"]


@pytest.mark.parametrize("tiny", [0, 1e-45, 1e-39, 1e-37, 1e-30])
def test_tiny_blocks_give_nearly_zero(tiny, writable_format, normal, layout, isa):
    small = np.sign(normal(20, 256)) * np.float32(tiny)
    w = layout(fastq4.quantize(small, writable_format))
    assert np.abs(fastq4.dequantize(w)).max() < 1e-29
    # MLX gives even zeros a scale of 1e-7, which cancels only to rounding where codes are signed.
    is_signed = writable_format == "affine5" or isa.startswith(("neon", "dotprod", "i8mm"))
    cancels = "affine" in writable_format and is_signed
    assert np.abs(fastq4.q4_matvec(w, normal(256))).max() < (1e-9 if cancels else 1e-27)
    w = layout(fastq4.quantize(normal(20, 256), writable_format))
    assert np.abs(fastq4.q4_matvec(w, small)).max() < 1e-27
    assert np.abs(fastq4.quantize_q8(small).values.astype(int)).max() <= 127


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "too large")]
)
def test_quantize_names_the_first_row_that_is_not_finite(value, cause, writable_format, isa):
    w = np.ones((900, 256))
    w[[417, 800], 77] = value
    with pytest.raises(ValueError, match=f"row 417 .*{cause}"):
        fastq4.quantize(w, writable_format)
    with pytest.raises(ValueError, match=r"row 117 of w\[1\]"):
        fastq4.quantize(w.reshape(3, 300, 256), writable_format)


@pytest.mark.parametrize(
    ("name", "fits", "overflows"),
    [
        ("q4_0", 524_000, 524_200),
        ("q4_1", 65519, 65520),
        ("q5_0", 1_048_000, 1_048_400),
        ("q5_1", 65519, 65520),
        ("q8_0", 8_321_000, 8_321_100),
        ("q2_k", 9e5, 1.2e6),
        ("q3_k", 6e6, 1e7),
        ("tq1_0", 65519, 65520),
        ("q4_k", 4e6, 5e6),
        ("q5_k", 4e6, 5e6),
        ("q6_k", 2e8, 3e8),
        ("iq4_nl", 7e6, 9e6),
        ("iq4_xs", 2e8, 3e8),
        ("iq4_xs", 1, 3e38),
        ("mxfp4", 3.4e38, 3.402823e38),
        ("f16", 65519, 65520),
        ("bf16", 3.38e38, 3.4e38),
        ("affine4", 1e38, 3e38),
        ("mxfp8", 3.29e38, 3.3e38),
    ],
)
def test_quantize_refuses_what_overflows_the_format(name, fits, overflows, isa):
    w = np.zeros((3, 256), "f4")
    w[2, :2] = fits, -fits
    assert np.isfinite(fastq4.dequantize(fastq4.quantize(w, name))).all()
    w[2, :2] = overflows, -overflows
    with pytest.raises(ValueError, match=f"row 2 .* overflows {name}"):
        fastq4.quantize(w, name)


@pytest.mark.parametrize("precision", ["fast", "float32"])
@pytest.mark.parametrize("batch", [1, 3, 20])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_activation_spoils_its_own_vector_only(
    value, batch, precision, format, normal, layout, isa
):
    w, x = layout(weights_like(normal(33, 256), format)), normal(batch, 256)
    good = fastq4.q4_matvec(w, x, precision=precision)
    x[-1, 45] = value
    y = fastq4.q4_matvec(w, x, precision=precision)
    assert not np.isfinite(y[-1]).any()
    np.testing.assert_array_equal(y[:-1], good[:-1])

    a = normal(batch, 33)
    good = fastq4.q4_vecmat(a, w)
    a[-1, 5] = value
    y = fastq4.q4_vecmat(a, w)
    assert not np.isfinite(y[-1]).any()
    np.testing.assert_array_equal(y[:-1], good[:-1])


@pytest.mark.parametrize("size", [5e3, 1e30])
def test_large_activations_stay_accurate(size, format, normal, layout, isa):
    w, x = layout(weights_like(normal(33, 256) + 1, format)), (normal(3, 256) + 3) * size
    np.testing.assert_allclose(fastq4.q4_matvec(w, x), reference.q4_matvec(w, x), atol=size * 1e-3)


ONE = np.float16(1).tobytes()
K_ONES = ONE + bytes(2) + bytes([1] * 4 + [0] * 4 + [1] * 4)
# The bytes before and after a block's codes, for scales of 1 and no bias.
AROUND_CODES = {
    "q4_0": (ONE, b""), "q5_0": (ONE, b""), "q8_0": (ONE, b""), "iq4_nl": (ONE, b""),
    "q4_1": (ONE + bytes(2), b""), "q5_1": (ONE + bytes(2), b""), "mxfp4": (bytes([128]), b""),
    "q4_k": (K_ONES, b""), "q5_k": (K_ONES, b""), "q6_k": (b"", bytes([1] * 16) + ONE),
    "iq4_xs": (ONE + bytes([0xAA] * 2 + [0x11] * 4), b""), "nvfp4": (bytes([0x40] * 4), b""),
    "q2_k": (bytes([1] * 16), ONE + bytes(2)), "q3_k": (b"", bytes([0x11] * 8 + [0xAA] * 4) + ONE),
    "tq1_0": (b"", ONE), "tq2_0": (b"", ONE),
}  # fmt: skip


def uniform_codes(name, byte, rows, cols):
    """Weights with a scale of 1, whose codes are this byte throughout."""
    if name == "i2_s":
        return QTensor.from_buffer(bytes([byte]) * (rows * cols // 4), name, (rows, cols), scale=1)
    if name.startswith("affine"):
        bits, ones = int(name[-1]), np.ones((rows, cols // 64), "f2")
        codes = np.full((rows, cols * bits // 8), byte, np.uint8)
        return QTensor.from_affine(codes.view("u4"), ones, 0 * ones, bits=bits)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    before, after = AROUND_CODES[name]
    block = before.ljust(size - len(after), bytes([byte])) + after
    return QTensor.from_buffer(block * (rows * cols // weights), name, (rows, cols))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("name", "byte", "value"),
    [
        ("q4_0", 0, -8), ("q4_0", 255, 7), ("q4_1", 255, 15), ("q4_k", 255, 15),
        ("q5_0", 0, -16), ("q5_0", 255, 15), ("q5_1", 0, 0), ("q5_1", 255, 31), ("q5_k", 0, 0),
        ("q5_k", 255, 31), ("q6_k", 0, -32), ("q6_k", 255, 31), ("q8_0", 128, -128),
        ("q8_0", 127, 127), ("iq4_nl", 0, -127), ("iq4_nl", 255, 113), ("iq4_xs", 0, -127),
        ("iq4_xs", 255, 113), ("mxfp4", 0x77, 12), ("mxfp4", 255, -12), ("affine4", 255, 15),
        ("affine8", 255, 255), ("i2_s", 0, -1), ("i2_s", 0xAA, 1), ("i2_s", 255, 2),
        ("affine2", 255, 3), ("affine3", 255, 7), ("affine5", 0, 0), ("affine5", 255, 31),
        ("affine6", 255, 63), ("nvfp4", 0x77, 12), ("nvfp4", 255, -12), ("q2_k", 255, 3),
        ("q3_k", 0, -4), ("q3_k", 255, 3), ("tq1_0", 255, 1), ("tq2_0", 0, -1), ("tq2_0", 255, 2),
    ],
)  # fmt: skip
@pytest.mark.every_set
def test_extreme_codes_give_the_exact_integer_sum(name, byte, value, strategy, layout, isa):
    w = uniform_codes(name, byte, 33, 256)
    patterns = [[127], [-127], [-128], [127, 127, -128, -128], [-128, -128, 127, 127], [127, -128]]
    values = np.array([np.resize(pattern, 256) for pattern in patterns] * 3, np.int8)
    for batch in (*np.split(values[:6], 6), values[:6], values):
        with fastq4.options(strategy=strategy):
            y = fastq4.q4_matvec(layout(w), Q8(batch, np.ones((len(batch), 8), "f4")))
        assert (y == value * batch.sum(axis=1, dtype=int, keepdims=True)).all()
    assert (fastq4.q4_matvec(layout(w), np.full(256, 127.0)) == value * 127 * 256).all()


def test_fast_precision_adds_only_the_rounding_of_activations(format, normal, isa):
    w, x = weights_like(normal(64, 512), format), normal(4, 512)
    steps = np.repeat(fastq4.quantize_q8(x).scales, 32, axis=1)
    bound = (steps / 2) @ np.abs(reference.dequantize(w)).T
    exact = reference.q4_matvec(w, x, precision="float32")
    assert (np.abs(fastq4.q4_matvec(w, x) - exact) <= bound).all()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu2"])
def test_activations_over_their_whole_range(activation, isa):
    gate = np.concatenate([np.linspace(-120, 120, 4001), [-3e38, -1e15, 1e15, 1e-30, 0]]).astype(
        "f4"
    )
    y = fastq4.geglu(gate, np.ones_like(gate), activation)
    np.testing.assert_allclose(y, reference.geglu(gate, 1, activation), rtol=1e-5, atol=1e-12)
    assert np.isnan(fastq4.geglu([np.nan], [1], activation)).all()


@pytest.mark.parametrize("size", [1e-30, 1e25])
def test_rms_norm_where_float32_squares_fail(size, normal, isa):
    x = normal(2, 37) * np.float32(size)
    np.testing.assert_allclose(fastq4.rms_norm(x, eps=0), reference.rms_norm(x, eps=0), rtol=1e-5)
    assert not fastq4.rms_norm(np.zeros(9)).any()


def test_rows_whose_factor_is_zero_do_not_reach_vecmat_but_do_reach_matmul(normal, isa):
    b, a = normal(40, 33), normal(3, 40)
    a[:, 7] = 0
    expected = a @ b
    b[7] = np.nan
    for batch in (np.s_[0], np.s_[:]):
        np.testing.assert_allclose(fastq4.q4_vecmat(a[batch], b), expected[batch], atol=1e-5)
        assert np.isnan(fastq4.matmul(a[batch], b)).all()


@pytest.mark.heavy
def test_a_vector_has_the_same_bits_alone_in_any_batch_and_layout(format, normal, isa):
    w, x, a = weights_like(normal(70, 1280), format), normal(140, 1280), normal(140, 70)
    for product, inputs, strategies in (
        (fastq4.q4_matvec, x, STRATEGIES),
        (lambda w, x: fastq4.q4_matvec(w, x, precision="float32"), x, ["auto"]),
        (lambda w, a: fastq4.q4_vecmat(a, w), a, ["auto"]),
    ):
        alone = np.array([product(w, vector) for vector in inputs])
        for tensor, strategy in itertools.product((w, w.pack()), strategies):
            for batch in (1, 2, 3, 7, 13, 140):
                with fastq4.options(strategy=strategy):
                    np.testing.assert_array_equal(product(tensor, inputs[:batch]), alone[:batch])
