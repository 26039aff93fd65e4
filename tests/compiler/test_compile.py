"""`compile`: tracing, run-time inputs, fusion and buffers."""

import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastq4
from fastq4 import KVCache, _fastq4
from fastq4._compiler import compile as _compile
from fastq4.testing import weights_like


class Counted:
    """A compiled function that counts its traces."""

    def __init__(self, function):
        self.traces = 0

        def traced(*args, **keywords):
            self.traces += 1
            return function(*args, **keywords)

        self.run = fastq4.compile(traced)

    def __call__(self, *args, **keywords):
        return self.run(*args, **keywords)


def kernels_of(function, *args):
    with fastq4.profile() as measured:
        result = fastq4.compile(function)(*args)
    np.testing.assert_equal(result, function(*args))
    return sorted(k.name.split("/")[0] for k in measured.kernels for _ in range(k.calls))


def test_traces_once_for_each_shape_and_keeps_results(normal):
    double, x = Counted(lambda x: x + x), normal(3, 4)
    results = [double(row) for row in x]
    np.testing.assert_array_equal(results, 2 * x)
    assert double.traces == 1
    double(x), double(x[0])
    assert double.traces == 2


def test_traces_are_bounded():
    double = Counted(lambda x: x * 2)
    for size in range(_compile.MAX_TRACES + 1):
        double(np.ones(size))
    double(np.ones(_compile.MAX_TRACES))
    assert double.traces == _compile.MAX_TRACES + 1
    double(np.ones(0))
    assert double.traces == _compile.MAX_TRACES + 2


def test_a_call_is_one_dispatch(normal, monkeypatch):
    w = fastq4.quantize(normal(32, 32))
    compiled = fastq4.compile(lambda x: fastq4.rms_norm(w @ (w @ x)) + x)
    dispatches, native = [], _fastq4.NativeProgram.run
    monkeypatch.setattr(
        _fastq4.NativeProgram, "run", lambda *a: (dispatches.append(1), native(*a))[1]
    )
    monkeypatch.setattr(_fastq4, "run", None)
    monkeypatch.setattr(_fastq4, "plain_matvec", None)
    compiled(normal(32))
    assert dispatches == [1]


def test_nested_arguments_and_results(normal):
    def function(pair, *, factor, q8):
        a, [b] = pair
        total = a + b
        return (
            [total, (total, a, None)],
            {"scaled": total * factor, "q8": fastq4.quantize_q8(a)},
            q8.scales,
        )

    a, b = normal(2, 32)
    args, keywords = ((a, [b]),), {"factor": 0.5, "q8": fastq4.quantize_q8(b)}
    result = fastq4.compile(function)(*args, **keywords)
    np.testing.assert_equal(result, function(*args, **keywords))
    assert type(result[0]) is list and type(result[1]["q8"]) is fastq4.Q8
    assert not np.shares_memory(result[0][0], result[0][1][0])
    assert not np.shares_memory(result[0][1][1], a)


def test_integers_are_run_time_inputs(normal):
    table, stack = fastq4.quantize(normal(9, 32)), fastq4.quantize(normal(3, 32, 32))

    def function(tokens, position, experts):
        x = fastq4.rope(fastq4.dequantize(table, tokens[::-1]), 2 * position + 1)
        x = fastq4.q4_matvec(stack, x[:, None], experts=experts)
        return fastq4.scale(x, position) + fastq4.dequantize(table, position, scale=position)

    compiled = Counted(function)
    for position in range(3):
        args = np.array([position, 8], "i4"), position, np.array([[position], [0]], "u1")
        np.testing.assert_array_equal(compiled(*args), function(*args))
    assert compiled.traces == 1


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
def test_captured_arrays_are_read_afresh(dtype, normal):
    w, norm, x = normal(8, 8).astype(dtype), normal(16).astype(dtype)[::2], normal(8)

    def function(x):
        return fastq4.rms_norm(fastq4.q4_matvec(w, x), norm) + fastq4.dequantize(w, 0)

    compiled = fastq4.compile(function)
    for _ in range(2):
        np.testing.assert_array_equal(compiled(x), function(x))
        w += 1
        norm *= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1],
        lambda x: x[-1, 2],
        lambda x: x[..., 3],
        lambda x: x[::-1, 1:, ::2] * 2,
        lambda x: x[:, None, 1:1],
        lambda x: (x + 1)[1:].reshape(-1, 6),
        lambda x: x.T.reshape(6, -1) + 2,
        lambda x: x * x[0, 0],
        lambda x: x[:, :1] * x,
        lambda x: 1 - x,
        lambda x: np.float32(3) * x,
        lambda x: np.arange(6, dtype="f4") + x,
        lambda x: x[0] @ x[1].T,
        lambda x: x[0, 0] @ x[1, 1],
        lambda x: np.ones((2, 4), "f4") @ x[0],
        lambda x: x @ np.ones(6, "f4"),
        lambda x: x[0].T @ x[1],
        lambda x: sum(row for row in x),
        lambda x: x[0, 0, 0] * x,
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_traced_values_behave_like_arrays(function, dtype):
    x = np.arange(72, dtype="f4").reshape(3, 4, 6)
    np.testing.assert_array_equal(
        fastq4.compile(function)(x.astype(dtype)), function(x), strict=True
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: np.tanh(x), "NumPy call np.tanh"),
        (lambda x, n: np.concatenate([x, x]), "NumPy call np.concatenate"),
        (lambda x, n: np.asarray(x), "NumPy call"),
        (lambda x, n: x.sum(), "NumPy call .sum"),
        (lambda x, n: x if x[0] else 2 * x, "branch"),
        (lambda x, n: x if n == 1 else 2 * x, "branch"),
        (lambda x, n: x if n > 0 else 2 * x, "branch"),
        (lambda x, n: x[:n], "Python number"),
        (lambda x, n: x[n], "indexing"),
        (lambda x, n: [x for _ in range(n)], "Python number"),
        (lambda x, n: fastq4.scale(x, 2, out=np.ones(32, "f4")), "out"),
        (lambda x, n: fastq4.quantize(x[None]), "NumPy call"),
        (lambda x, n: KVCache(1, 1, 1), "creating a KVCache"),
    ],
)
def test_what_cannot_be_traced_says_so(function, message):
    with pytest.raises(TypeError, match=f"{message}.* cannot be traced"):
        fastq4.compile(function)(np.ones(32, "f4"), 1)
    assert fastq4.scale([1], 2) == 2


@pytest.mark.parametrize("captured", [False, True], ids=["argument", "captured"])
def test_decoding_does_not_retrace_and_a_failed_call_leaves_the_cache(captured, normal):
    table, own = fastq4.quantize(normal(9, 64)), KVCache(4, 2, 32)

    def step(token, cache, extra):
        x = fastq4.rope(fastq4.dequantize(table, token).reshape(1, 2, 32), cache.position)
        y = fastq4.causal_attention(x, *cache.append(x, x * 2))
        return y + fastq4.dequantize(table, extra)[:32], cache.position

    compiled = Counted((lambda token, _, extra: step(token, own, extra)) if captured else step)
    eager = KVCache(4, 2, 32)
    for token in (3, 1, 4, 1):
        with pytest.raises(ValueError, match="rows holds 9"):
            compiled(0, None if captured else own, 9)
        assert own.position == eager.position
        np.testing.assert_equal(
            compiled(token, None if captured else own, 0), step(token, eager, 0)
        )
    with pytest.raises(ValueError, match="cache is full"):
        compiled(0, None if captured else own, 0)
    assert (compiled.traces, own.position) == (1, 4)


def test_more_queries_than_cached_positions(normal):
    attend = fastq4.compile(
        lambda q, cache: fastq4.causal_attention(q, *cache.append(q[:1], q[:1]))
    )
    cache = KVCache(4, 1, 8)
    with pytest.raises(ValueError, match="2 positions, but k has only 1"):
        attend(normal(2, 8), cache)
    assert cache.position == 0


def test_weights_passed_as_arguments_are_not_kept(normal, format, layout):
    product, x = Counted(lambda w, x: w[3:] @ x), normal(256)
    for _ in range(2):
        w = layout(weights_like(normal(20, 256), format))
        np.testing.assert_array_equal(product(w, x), w[3:] @ x)
        memory = weakref.ref(w._matrix.data)
        del w
        gc.collect()
        assert memory() is None
    assert product.traces == 1


def test_fusions(normal):
    a, b, c = (fastq4.quantize(normal(40, 64), name) for name in ("q4_0", "affine4", "f16"))
    x = normal(3, 64)

    def gated(x, again=False):
        gate = x @ a.T
        y = fastq4.geglu(gate, x @ b.T, "silu")
        return (y, gate) if again else y

    assert kernels_of(lambda x: (x @ a.T, x @ b.T, x @ c.T, x @ a.T), x) == ["matvec", "matvec3"]
    assert kernels_of(lambda x: (a @ x[0], a @ x[1]), x) == ["matvec", "matvec"]
    assert kernels_of(gated, x) == ["gated_matvec"]
    assert kernels_of(gated, x, True) == ["geglu", "matvec2"]
    assert kernels_of(lambda i: fastq4.scale(fastq4.dequantize(b, i), 1.5), 2) == [
        "scaled_dequantize"
    ]
    computed_weights = kernels_of(lambda x: (x @ a.T, fastq4.q4_matvec(fastq4.scale(x, 2), x)), x)
    assert computed_weights == ["matvec", "matvec", "scale"]


def test_buffers_are_reused(monkeypatch):
    sizes, program = [], _fastq4.NativeProgram
    monkeypatch.setattr(_fastq4, "NativeProgram", lambda *a: (sizes.append(a[2]), program(*a))[1])

    def chain(x):
        for _ in range(50):
            x = x + x
        return x

    assert (fastq4.compile(chain)(np.ones(1024)) == 2**50).all()
    assert sizes == [2 * 4096]


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, 7), st.integers(0, 99), st.integers(0, 99)),
        min_size=1,
        max_size=25,
    )
)
def test_random_programs_give_the_bits_of_direct_calls(instructions):
    rng = np.random.default_rng(0)
    w = [
        fastq4.quantize(rng.normal(0, 0.1, (64, 64)), name) for name in ("q4_0", "affine4", "bf16")
    ]
    operations = [
        lambda a, b, i: a @ w[i % 3].T,
        lambda a, b, i: fastq4.geglu(a @ w[i % 3].T, a @ w[0].T, "silu"),
        lambda a, b, i: fastq4.geglu(a, b, "gelu_tanh"),
        lambda a, b, i: fastq4.add(a, b[i % 3]),
        lambda a, b, i: fastq4.rms_norm(a[::-1]),
        lambda a, b, i: fastq4.dequantize(w[i % 3], [i % 64, 1, 2]),
        lambda a, b, i: fastq4.scale(a, 0.3),
        lambda a, b, i: fastq4.q4_matvec(w[0], fastq4.quantize_q8(a)),
    ]

    def function(x):
        values = [x]
        for code, i, j in instructions:
            values.append(
                operations[code](values[-1 - i % 3 % len(values)], values[j % len(values)], j)
            )
        return values[::-4]

    x = rng.standard_normal((3, 64), dtype="f4")
    np.testing.assert_equal(fastq4.compile(function)(x), function(x))


def test_in_place_operators_work_unless_another_name_would_miss_them(normal):
    def residual(x, position):
        position += 1
        y = x * 2
        y += x
        y *= position
        y -= 1
        return y

    def through_a_view(x):
        y = x * 2
        head = y[:2]
        head *= 5
        return y

    def on_an_argument(x):
        x += 1

    x = normal(4)
    np.testing.assert_array_equal(fastq4.compile(residual)(x, 2), residual(x, 2))
    for function in (through_a_view, on_an_argument):
        with pytest.raises(TypeError, match=r"in place.* cannot be traced"):
            fastq4.compile(function)(x)


def test_subtracting_unsigned_and_changing_arrays():
    other = np.array([1, 2, 3], "u1")
    compiled = fastq4.compile(lambda x, n: (x - other, n - np.uint32(7)))
    for _ in range(2):
        np.testing.assert_equal(compiled(np.ones(3), 5), (1.0 - other, -2))
        other += 1


def test_lists_of_numbers_are_run_time_arrays(normal):
    table = fastq4.quantize(normal(9, 32))

    def function(tokens, x):
        return fastq4.dequantize(table, [*tokens, 0]) + fastq4.scale(x, 2)

    compiled = Counted(function)
    for token in range(3):
        args = [token, 8], normal(3, 32).tolist()
        np.testing.assert_array_equal(compiled(*args), function(*args))
    assert compiled.traces == 1


def test_dataclasses_go_in_and_out_and_other_objects_are_refused():
    @dataclasses.dataclass(slots=True)
    class State:
        x: np.ndarray
        width: int

    result = fastq4.compile(lambda s: State(s.x[: s.width] * 2, s.width))(State(np.ones(3), 2))
    np.testing.assert_equal((result.x, result.width), ([2, 2], 2))
    with pytest.raises(TypeError, match="returning a SimpleNamespace cannot be traced"):
        fastq4.compile(lambda x: types.SimpleNamespace(x=x))(np.ones(3))
    with pytest.raises(TypeError, match="type SimpleNamespace cannot be traced"):
        fastq4.compile(lambda x: x)(types.SimpleNamespace())
    with pytest.raises(TypeError, match="causal_attention: window cannot be traced"):
        fastq4.compile(lambda x, n: fastq4.causal_attention(x, x, x, window=n))(np.ones((2, 2)), 1)


def test_shifting_a_cache_onto_itself(normal):
    cache = KVCache(64, 2, 8, "float32")
    keys, values = cache.append(*normal(2, 64, 2, 8))
    expected = values[1:].copy(), keys[1:].copy()
    cache.reset()
    fastq4.compile(lambda c, k, v: c.append(k, v) and None)(cache, values[1:], keys[1:])
    np.testing.assert_equal((keys[:-1], values[:-1]), expected)


def test_a_dropped_function_frees_what_it_captured(normal):
    def make(w):
        return fastq4.compile(lambda x: w @ x), weakref.ref(w._matrix.data)

    gc.disable()
    try:
        compiled, memory = make(fastq4.quantize(normal(8, 32)))
        compiled(normal(32))
        del compiled
        assert memory() is None
    finally:
        gc.enable()
