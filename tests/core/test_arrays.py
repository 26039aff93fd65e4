"""Arrays of every kind as activations, weights and `out`, and the errors for bad ones."""

import mmap
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fastq4
from fastq4 import Q8, QTensor
from fastq4.testing import cases, reference
from support.systems import ON_WINDOWS, forbid_access


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


class DLPackOnly:
    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


DISGUISES = {
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "padded rows": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "reversed rows": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype("f8"),
    "long double": lambda x: x.astype(np.longdouble),
    "float16": lambda x: x.astype("f2"),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "unaligned": unaligned,
    "list": lambda x: x.tolist(),
    "dlpack": DLPackOnly,
}


@pytest.fixture
def exact(rng):
    """Values that every float type holds exactly."""
    return lambda *shape: (rng.integers(-64, 64, shape) / 8).astype("f4")


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_any_array_gives_what_a_clean_copy_gives(disguise, exact):
    values, a = exact(20, 64), exact(3, 20)
    w = fastq4.quantize(values)
    np.testing.assert_array_equal(fastq4.quantize(disguise(values)).data, w.data)
    for x in (exact(64), exact(3, 64)):
        np.testing.assert_array_equal(fastq4.q4_matvec(w, disguise(x)), fastq4.q4_matvec(w, x))
        np.testing.assert_array_equal(fastq4.q4_matvec(disguise(values), x), x @ values.T)
        np.testing.assert_array_equal(fastq4.matmul_transb(x, disguise(values)), x @ values.T)
    np.testing.assert_array_equal(fastq4.q4_vecmat(disguise(a), disguise(values)), a @ values)
    np.testing.assert_array_equal(fastq4.dequantize(disguise(values)), values)
    compiled = fastq4.compile(lambda a, w: (fastq4.q4_vecmat(a, w), fastq4.scale(a, 2)))
    np.testing.assert_equal(compiled(disguise(a), disguise(values)), (a @ values, 2 * a))
    np.testing.assert_array_equal(fastq4.dequantize(disguise(values), [3, 1]), values[[3, 1]])


def test_broadcast_arrays(exact):
    w, x = np.broadcast_to(exact(64), (20, 64)), np.broadcast_to(exact(64), (2, 3, 64))
    np.testing.assert_array_equal(fastq4.q4_matvec(w, x), x @ w.T)


def test_bfloat16_through_dlpack_is_read_in_place(exact):
    mx = pytest.importorskip("mlx.core")
    values, x = exact(3, 64), exact(64)
    tensor = mx.array(values).astype(mx.bfloat16)
    np.testing.assert_array_equal(fastq4.scale(tensor, 2), 2 * values)
    for w in (tensor, QTensor.from_buffer(tensor, "bf16", (3, 64))):
        np.testing.assert_array_equal(fastq4.q4_matvec(w, x), values @ x)
        np.testing.assert_array_equal(fastq4.q4_matvec_pair(w, w, x)[1], values @ x)
    ours, theirs = fastq4.quantize(tensor, "affine4"), QTensor.from_affine(*mx.quantize(tensor))
    assert ours.nbytes == theirs.nbytes == 3 * 36
    np.testing.assert_array_equal(
        fastq4.dequantize(ours, scale=mx.array(2.0)), 2 * fastq4.dequantize(theirs)
    )


@pytest.mark.parametrize("key", [np.s_[:, 5:], np.s_[::-1, ::2], np.s_[..., :9], np.s_[..., ::2]])
def test_a_strided_stack_of_experts(key, exact):
    stack = exact(3, 10, 20)[key]
    x = exact(1, stack.shape[-1])

    def product(w, x):
        return fastq4.q4_matvec(w, x, experts=[2, 0])

    for function in (product, fastq4.compile(product)):
        np.testing.assert_array_equal(function(stack, x), stack[[2, 0]] @ x[0])


def test_plain_weights_are_read_afresh_and_do_not_round(normal):
    w, x = normal(9, 64), normal(64)
    first = fastq4.q4_matvec(w, x)
    np.testing.assert_allclose(first, w @ x, atol=1e-5)
    w *= 2
    np.testing.assert_array_equal(fastq4.q4_matvec(w, x), 2 * first)


@pytest.mark.parametrize(
    "kind", ["float32", "float16", "float64", "fortran", "padded rows", "unaligned"]
)
def test_weights_are_not_copied(kind):
    w = DISGUISES.get(kind, np.asarray)(np.ones((1024, 1024), "f4"))
    x = np.ones(1024, "f4")
    tracemalloc.start()
    fastq4.q4_matvec(w, x), fastq4.q4_vecmat(x, w), fastq4.q4_matvec_pair(w, w, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000


def guarded(array, at_end):
    """A copy that touches a page which cannot be read."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        forbid_access(memory.ctypes.data + offset, page)
    start = page + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guard(value, at_end):
    if isinstance(value, np.ndarray):
        return guarded(value, at_end)
    if isinstance(value, Q8):
        return Q8(*(guarded(part, at_end) for part in value))
    if isinstance(value, QTensor):
        value._matrix = value._matrix._make(guard(field, at_end) for field in value._matrix)
    return value


PRIMITIVE_CASES = [
    variant
    for case in cases("test")
    if case.operation not in ("full_layer", "multi_layer_ffn", "q4_matvec_pair")
    for variant in case.variants()
]


@pytest.mark.parametrize("case", PRIMITIVE_CASES, ids=str)
def test_every_output_is_written_and_nothing_beyond_a_buffer_is_touched(case, isa):
    call = case.call()
    expected = call()
    for at_end in (False, True):
        keywords = {name: guard(value, at_end) for name, value in call.keywords.items()}
        if case.operation not in ("quantize_q8", "top_k"):
            keywords["out"] = guarded(np.full_like(expected, np.nan), at_end)
        result = call.func(*(guard(value, at_end) for value in call.args), **keywords)
        assert result is keywords.get("out", result)
        np.testing.assert_equal(result, expected)


def test_offsets_beyond_32_bits(normal):
    rows, cols = 1 << 17, 1 << 15  # 2^32 weights in 2.4 GB, nearly all of it untouched zeros
    tail = fastq4.quantize(normal(20, cols))
    private = {} if ON_WINDOWS else {"flags": mmap.MAP_PRIVATE}
    data = np.frombuffer(mmap.mmap(-1, rows * 18432, **private), "u1").reshape(rows, -1)
    data[-20:] = tail.data
    w, x = QTensor.from_buffer(data, "q4_0", (rows, cols)), normal(cols)
    y = fastq4.q4_matvec(w, x)
    np.testing.assert_array_equal(y[-20:], fastq4.q4_matvec(tail, x))
    assert not y[:-20].any()
    np.testing.assert_array_equal(fastq4.dequantize(w, rows - 1), fastq4.dequantize(tail, 19))
    np.testing.assert_allclose(
        fastq4.q4_vecmat(y, w), reference.q4_vecmat(y[-20:], tail), atol=0.01
    )
    stack = QTensor.from_buffer(data, "q4_0", (rows // 32, 32, cols))
    last = fastq4.q4_matvec(stack, x[None], experts=[len(stack) - 1])
    np.testing.assert_array_equal(last[0], y[-32:])


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros(32), TypeError, "float32 NumPy array, not float64"),
        (np.zeros(32, ">f4"), TypeError, "float32"),
        ([0.0] * 32, TypeError, "not list"),
        (np.zeros(33, "f4"), ValueError, r"\(33,\), but the result has \(32,\)"),
        (np.zeros(64, "f4")[::2], ValueError, "contiguous"),
        (read_only(np.zeros(32, "f4")), ValueError, "read-only"),
    ],
)
def test_bad_out_is_refused_untouched(out, error, message, normal):
    with pytest.raises(error, match=message):
        fastq4.q4_matvec(fastq4.quantize(normal(32, 32)), normal(32), out=out)
    assert not np.any(out)


def test_out_may_not_overlap_unless_exactly_in_place_and_element_wise(normal):
    w, x = normal(32, 32), normal(40)
    before = x.copy()
    for name, call in (
        ("x", lambda: fastq4.q4_matvec(w, x[:32], out=x[:32])),
        ("w", lambda: fastq4.q4_matvec(w, x[:32], out=w[3])),
        ("gate", lambda: fastq4.geglu(x[:32], w[0], "silu", out=x[1:33])),
        ("b", lambda: fastq4.add(w, w[0], out=w)),
        ("a", lambda: fastq4.add(w.T, 1, out=w)),
        ("weight", lambda: fastq4.rms_norm(w[0], x[:32], out=x[:32])),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            call()
    np.testing.assert_array_equal(x, before)

    for operation in (
        lambda x, **out: fastq4.geglu(x, x, "silu", **out),
        lambda x, **out: fastq4.add(x, before[:32], **out),
        lambda x, **out: fastq4.multiply(before[:32], x, **out),
        lambda x, **out: fastq4.scale(x, 3, **out),
        lambda x, **out: fastq4.rms_norm(x, **out),
        lambda x, **out: fastq4.rope(x, 5, **out),
        lambda x, **out: fastq4.rope(x, 5, style="interleaved", **out),
    ):
        expected = operation(w)
        np.testing.assert_array_equal(operation(w, out=w), expected)


W = fastq4.quantize(np.ones((8, 64)))
STACK = fastq4.quantize(np.ones((3, 8, 64)))
X = np.ones(64, "f4")
BAD_CALLS = [
    (lambda: fastq4.q4_matvec(W, X[:50]), ValueError, "x has 50 elements, but w has 64 columns"),
    (lambda: fastq4.q4_matvec(W, 1.0), ValueError, "x is a scalar"),
    (lambda: fastq4.q4_matvec(W, None), TypeError, "x must hold real numbers, not NoneType"),
    (lambda: fastq4.q4_matvec(W, X * 1j), TypeError, "not complex64"),
    (lambda: fastq4.q4_matvec(W, [[1], [1, 2]]), ValueError, "x cannot be read as an array"),
    (lambda: fastq4.q4_matvec(W, DLPackOnly(X, device=2)), TypeError, "another device"),
    (lambda: fastq4.q4_matvec(X, W), ValueError, r"w must be \(..., rows, cols\)"),
    (lambda: fastq4.q4_matvec(W.data, X), TypeError, r'QTensor.from_buffer\(w, "q4_0"'),
    (lambda: fastq4.q4_matvec(bytes(36), X), TypeError, "from_buffer"),
    (lambda: fastq4.matmul(X, W.data), TypeError, "from_buffer"),
    (lambda: fastq4.q4_matvec(np.ones((8, 64), int), X), TypeError, "float array, not int64"),
    (lambda: fastq4.q4_matvec(W, X, precision="slow"), ValueError, "'fastest', not 'slow'"),
    (lambda: fastq4.q4_matvec(W, Q8(X, X[:2])), TypeError, "x.values must be int8"),
    (lambda: fastq4.q4_matvec(W, Q8(X.astype("i1"), X[:3])), ValueError, "one scale for each 32"),
    (lambda: fastq4.q4_matvec(STACK, X), ValueError, "pass experts"),
    (lambda: fastq4.q4_matvec(W, X[None], experts=[0]), ValueError, "needs a 3-D stack"),
    (lambda: fastq4.q4_matvec(STACK, X[None], experts=[3]), ValueError, r"holds 3.*range\(3\)"),
    (lambda: fastq4.q4_matvec(STACK, X[None], experts=[-1]), ValueError, "holds -1"),
    (lambda: fastq4.q4_matvec(STACK, X[None], experts=[0.5]), TypeError, "must hold integers"),
    (lambda: fastq4.q4_matvec(STACK, X, experts=[0, 1]), ValueError, r"\(1, 64\) or \(2, 64\)"),
    (lambda: W @ fastq4.quantize_q8(np.ones((64, 64))), ValueError, "a batch is x @ w.T"),
    (lambda: fastq4.q4_vecmat(fastq4.quantize_q8(X), W), TypeError, "not a Q8"),
    (lambda: fastq4.matmul(X, DLPackOnly(W.data)), TypeError, "b is raw bytes"),
    (lambda: fastq4.q4_matvec_pair(bytes(36), W, X), TypeError, "w1 is raw bytes"),
    (lambda: fastq4.dequantize(W, np.array([2**63], "u8")), ValueError, "9223372036854775808"),
    (lambda: fastq4.dequantize(W, scale=1e300), ValueError, "finite in float32"),
    (lambda: fastq4.rope(X[None], freq_factors=X[:32] * 0), ValueError, "positive"),
    (lambda: fastq4.q4_vecmat(X, W), ValueError, "a has 64 elements, but w has 8 rows"),
    (lambda: fastq4.matmul(X, np.ones((8, 2))), ValueError, "64 elements, but b has 8 rows"),
    (lambda: fastq4.dequantize(W, [0, 8]), ValueError, r"rows holds 8.*range\(8\)"),
    (lambda: fastq4.dequantize(W, 1 << 70), ValueError, "does not fit int64"),
    (lambda: fastq4.dequantize(W, scale="2"), TypeError, "scale must be a number"),
    (lambda: fastq4.quantize(np.ones((2, 40))), ValueError, "32 columns.* 40.*fit: f32, f16"),
    (lambda: fastq4.quantize(np.ones((2, 96)), "affine4"), ValueError, "q4_0.*group_size=32"),
    (lambda: fastq4.quantize(X), ValueError, r"\(..., rows, cols\)"),
    (lambda: fastq4.quantize(X[None], "q3"), ValueError, "unknown format 'q3'; choose from q4_0"),
    (lambda: fastq4.quantize(X[None], group_size=32), ValueError, "for the affine formats"),
    (lambda: fastq4.quantize(X[None], "affine4", group_size=16), ValueError, "32, 64 or 128"),
    (lambda: fastq4.quantize_q8(X[:40]), ValueError, "multiple of 32"),
    (lambda: fastq4.geglu(X, X, "gelu"), ValueError, "'gelu_tanh'"),
    (lambda: fastq4.geglu(X, X[:3], "silu"), ValueError, r"\(64,\), but up has \(3,\)"),
    (lambda: fastq4.add(X, X[:3]), ValueError, r"\(64,\), but b has \(3,\)"),
    (lambda: fastq4.rms_norm(X, X[:3]), ValueError, "x has 64 columns"),
    (lambda: fastq4.rms_norm(X, eps=-1), ValueError, "eps must be finite and at least 0"),
    (lambda: fastq4.rope(X[None, :3]), ValueError, "dim must be even"),
    (lambda: fastq4.rope(X[None], [1, 2]), ValueError, "x has 1 rows"),
    (lambda: fastq4.rope(X[None], freq_factors=X), ValueError, "32 pairs"),
    (lambda: QTensor.from_buffer(bytes(35), "q4_0", (1, 64)), ValueError, "35 bytes.*has 36"),
    (lambda: QTensor.from_buffer(bytes(36), "q4_0", (-1, -64)), ValueError, "at least 0"),
    (lambda: QTensor.from_buffer(W.data[::2], "q4_0", (4, 64)), ValueError, "contiguous"),
    (lambda: QTensor.from_buffer("text", "q4_0", (4, 64)), TypeError, "bytes or mmap"),
    (lambda: QTensor.from_buffer(b"", "affine4", (0, 64)), ValueError, "from_affine"),
    (lambda: QTensor.from_affine(X[None], X[None], X[None]), TypeError, "uint32"),
    (lambda: QTensor.from_affine(X[None].view("u4"), X, X), ValueError, r"need \(1, 8\)"),
    (lambda: QTensor.from_affine(X, X, X, bits=7), ValueError, "6 or 8"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
