"""A compiled function never uses a stale copy of something that it captured."""

import dataclasses
import functools
import types

import numpy as np
import pytest

import fastq4

X = np.random.default_rng(0).standard_normal((3, 2, 64), dtype="f4")
FACTOR = 2.0


def assert_follows(function, change):
    compiled = fastq4.compile(function)
    before = compiled(X)
    np.testing.assert_array_equal(before, function(X))
    change()
    np.testing.assert_array_equal(compiled(X), function(X))
    assert not np.array_equal(compiled(X), before)


def counting(function):
    traces = []
    return fastq4.compile(lambda *x: (traces.append(1), function(*x))[1]), traces


@pytest.mark.parametrize(
    "use",
    [
        lambda x, a: fastq4.add(x, [a, a]),
        lambda x, a: fastq4.add(x, [[a], [a], [a]]),
        lambda x, a: fastq4.add(x, [a[0]]),
        lambda x, a: fastq4.add(x, a * 2),
        lambda x, a: fastq4.add(fastq4.add(x, a), np.tanh(a)),
        lambda x, a: fastq4.add(x, a) * a.max(),
        lambda x, a: fastq4.add(x, a) * float(a[5]),
        lambda x, a: fastq4.add(x, a.tolist()),
        lambda x, a: fastq4.rms_norm(x, a, eps=a[:1].reshape(())),
        lambda x, a: fastq4.rope(x, 3, base=a[:1].reshape(())),
        lambda x, a: fastq4.rope(x, 3, freq_factors=a[:32]),
        lambda x, a: fastq4.causal_attention(x, x, x, scale=a[0] / 100),
        lambda x, a: fastq4.q4_matvec(fastq4.quantize(a[None]), x),
        lambda x, a: fastq4.scale(x, 2 if a[0] > 2 else 3),
        lambda x, a: a + 1,
    ],
)
def test_an_array_changed_in_place(use):
    a = np.ones(64, "f4")
    assert_follows(lambda x: use(x, a), lambda: a.fill(3))


def test_an_integer_array_as_a_setting():
    window = np.array(1)
    assert_follows(
        lambda x: fastq4.causal_attention(x, x, x, scale=0.01, window=window),
        lambda: window.fill(3),
    )


@pytest.mark.parametrize("library", ["torch", "mlx.core"])
@pytest.mark.parametrize(
    "use",
    [fastq4.add, lambda x, t: fastq4.add(x, t * 2), lambda x, t: fastq4.rms_norm(x, eps=t[0])],
)
def test_a_tensor_changed_in_place(library, use):
    tensor = pytest.importorskip(library).ones(64)
    assert_follows(lambda x: use(x, tensor), lambda: tensor.__iadd__(2))


def test_a_closure_variable():
    w = fastq4.quantize(X[0])

    def change():
        nonlocal w
        w = fastq4.quantize(X[1])

    assert_follows(lambda x: x @ w.T, change)


def scaled(x):
    return [fastq4.scale(row, FACTOR) for row in x]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, fastq4.compile, functools.partial, lambda f: lambda x, f=f: f(x)]
)
def test_a_global_of_a_function_that_it_calls(wrap, monkeypatch):
    inner = wrap(scaled)
    assert_follows(lambda x: inner(x), lambda: monkeypatch.setitem(globals(), "FACTOR", 3.0))


def test_lists_and_dictionaries():
    positions, settings = [0, 1, 2], {"rope": {"base": 10.0}}

    def function(x):
        return fastq4.rope(x, positions, **settings["rope"])

    assert_follows(function, positions.reverse)
    assert_follows(function, lambda: settings["rope"].update(base=20.0))
    assert_follows(function, lambda: settings["rope"].update(style="interleaved"))


@dataclasses.dataclass(slots=True)
class Block:
    factor: float

    def __call__(self, x):
        return fastq4.scale(x, self.factor)


class Model:
    eps = 1e-6

    def __init__(self):
        self.blocks, self.config = [Block(2.0)], types.SimpleNamespace(shift=1.0)
        self.position = 0

    @property
    def shift(self):
        return self.config.shift

    def step(self, x):
        for block in self.blocks:
            x = block(x)
        return fastq4.rms_norm(fastq4.add(x, self.shift), eps=self.eps)

    def attend(self, x, cache):
        return fastq4.rope(self.step(x), cache.position)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks.append(Block(3.0)),
        lambda model: setattr(model.blocks[0], "factor", 5.0),
        lambda model: setattr(model.config, "shift", 5.0),
        lambda model: setattr(model, "eps", 5.0),
        lambda model: setattr(type(model), "eps", 5.0),
    ],
)
def test_the_attributes_of_a_model(change):
    model = type("Subclass", (Model,), {})()
    assert_follows(model.step, lambda: change(model))


def test_a_variable_that_the_function_advances():
    position = 0

    def step(x):
        nonlocal position
        position += 1
        return fastq4.rope(x, position)

    compiled = fastq4.compile(step)
    for expected in (1, 2, 3):
        np.testing.assert_array_equal(compiled(X), fastq4.rope(X, expected))


def test_a_traced_value_kept_for_the_next_call_is_refused():
    total = 0.0

    def accumulate(x):
        nonlocal total
        total = x + total

    compiled = fastq4.compile(accumulate)
    compiled(X)
    with pytest.raises(TypeError, match="traced in another compiled function"):
        compiled(X)


def test_a_replaced_cache():
    cache = fastq4.KVCache(8, 2, 64)
    append = fastq4.compile(lambda x: cache.append(x, x) and None)
    append(X)
    first, cache = cache, fastq4.KVCache(8, 2, 64)
    append(X)
    assert first.position == cache.position == 3


def test_changes_that_need_no_new_trace():
    model, cache, a, factor = Model(), fastq4.KVCache(8, 2, 64), np.ones(64, "f4"), 2.0
    attend = model.attend
    compiled, traces = counting(lambda x: fastq4.add(attend(x, cache), [a, a]) * factor)
    for _ in range(3):
        np.testing.assert_array_equal(compiled(X), (attend(X, cache) + a) * factor)
        cache.append(X[:1], X[:1])
        a += 1
        model.position += 1  # the code reads cache.position, but not this
        factor = factor * 1.0
    assert len(traces) == 1


def test_frequency_factors_are_checked_on_each_call():
    factors = np.ones(32, "f4")
    captured = fastq4.compile(lambda x: fastq4.rope(x, freq_factors=factors))
    passed = fastq4.compile(lambda x, f: fastq4.rope(x, freq_factors=f))
    captured(X), passed(X, factors)
    factors[3] = 0
    for call in (lambda: captured(X), lambda: passed(X, factors)):
        with pytest.raises(ValueError, match="freq_factors must be positive, but holds 0"):
            call()
