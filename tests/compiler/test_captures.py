"""A compiled function never uses a stale copy of something that it captured."""

import collections
import dataclasses
import functools
import io
import threading
import types
import zlib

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


def advancing_variable():
    position = 0

    def take():
        nonlocal position
        taken = position
        position = taken + 1
        return taken

    return take


def advancing_item():
    state = {"position": -1}

    def take():
        state["position"] += 1
        return state["position"]

    return take


def shrinking_list():
    positions = [2, 1, 0]
    return lambda: positions.pop()


@pytest.mark.parametrize("make", [advancing_variable, advancing_item, shrinking_list])
def test_state_that_the_function_changes_and_uses(make):
    take = make()
    compiled = fastq4.compile(lambda x: fastq4.rope(x, take()))
    for expected in range(3):
        np.testing.assert_array_equal(compiled(X), fastq4.rope(X, expected))


def test_a_setting_beside_counters_and_logs():
    state, counts, seen = {"factor": 2.0, "calls": 0, "log": []}, [0], {}
    model, calls = Model(), 0

    def function(x):
        nonlocal calls
        calls += 1
        state["calls"] += 1
        counts[0] += 1
        model.position += 1
        seen[key] = model.last = x
        return x * state["factor"]

    key, compiled = "x", fastq4.compile(function)
    for factor in (2.0, 2.0, 3.0, 3.0):
        state["factor"], model.last = factor, None
        state["log"].append(factor)
        np.testing.assert_array_equal(compiled(X), X * factor)
    assert calls == state["calls"] == counts[0] == model.position == 2


def test_a_value_kept_on_self_within_a_call():
    class Keeper:
        def __call__(self, x):
            self.h = x + x
            return self.h * 2.0

    compiled, traces = counting(Keeper())
    for _ in range(5):
        np.testing.assert_array_equal(compiled(X), 4 * X)
    assert len(traces) <= 2


def test_a_progress_bar_causes_no_new_trace():
    with pytest.importorskip("tqdm").tqdm(file=io.StringIO()) as bar:
        compiled, traces = counting(lambda x: (bar.update(), x + x)[1])
        for _ in range(3):
            np.testing.assert_array_equal(compiled(X), X + X)
    assert len(traces) == 1


class Odd(type):
    def __eq__(cls, other):
        raise AssertionError

    def __getattr__(cls, name):
        raise KeyError(name)


class Base:
    factor = 2.0

    def apply(self, x):
        return x * self.factor

    @classmethod
    def of_class(cls, x):
        return x * cls.factor


class Derived(Base):
    def apply(self, x):
        return super().apply(x)


class Proxy:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return getattr(self._target, name)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.apply,
        lambda o: lambda x: o.of_class(x),
        lambda o: lambda x: x * o.__class__.factor,
        lambda o: lambda x: x * getattr(o, "fac" + "tor"),
        lambda o: functools.partial(lambda proxy, x: x * proxy.factor, Proxy(o)),
    ],
)
def test_indirect_ways_to_an_attribute(make, monkeypatch):
    assert_follows(make(Derived()), lambda: monkeypatch.setattr(Base, "factor", 3.0))


@pytest.mark.parametrize("kind", [threading.local, Odd("Settings", (), {})], ids=["local", "odd"])
def test_unusual_objects(kind):
    settings = kind()
    settings.factor = 2.0
    assert_follows(lambda x: x * settings.factor, lambda: setattr(settings, "factor", 3.0))


def test_each_thread_has_its_own_thread_local_value():
    settings, results = threading.local(), []
    compiled = fastq4.compile(lambda x: x * settings.factor)

    def run(factor):
        settings.factor = factor
        results.append(compiled(X))

    run(2.0)
    (thread := threading.Thread(target=run, args=[3.0])).start()
    thread.join()
    np.testing.assert_array_equal(results, [2 * X, 3 * X])


def test_other_mappings():
    plain, user = {"factor": 2.0}, collections.UserDict(factor=2.0)
    chain, proxy, get = collections.ChainMap(plain), types.MappingProxyType(plain), plain.get
    assert_follows(lambda x: x * user["factor"], lambda: user.update(factor=3.0))
    assert_follows(lambda x: x * chain["factor"], lambda: plain.update(factor=3.0))
    assert_follows(lambda x: x * proxy["factor"], lambda: plain.update(factor=4.0))
    assert_follows(lambda x: x * get("factor"), lambda: plain.update(factor=5.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: fastq4.q4_matvec(w, x) * (1 / np.sqrt(64)),
        lambda x, w: fastq4.q4_matvec(w, x) * int(len(x) / 2),
        lambda x, w: fastq4.q4_matvec(w, fastq4.rope(x, np.arange(3))),
    ],
)
def test_a_computed_number_is_no_reason_to_read_all_the_weights(use, monkeypatch):
    w, sizes, crc32 = np.ones((1024, 64), "f4"), [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: sizes.append(len(data)) or crc32(data))
    assert_follows(lambda x: use(x, w), lambda: w.fill(3))
    assert sum(sizes) < w.nbytes / 10


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: fastq4.q4_matvec(w, x) * np.abs(w).max(),
        lambda x, w: fastq4.q4_matvec(w, x) + fastq4.q4_matvec(w * 2, x),
        lambda x, w: fastq4.q4_matvec(w, x + w[[5, 6]]),
        lambda x, w: x * float(w[5, 7]),
        lambda x, w: fastq4.q4_matvec(w, x) * float(w[5, 7]),
        lambda x, w: fastq4.q4_matvec(w, x) * w[5][7],
        lambda x, w: fastq4.q4_matvec(w, x) * w[len(x) + 2, 7],
    ],
)
def test_one_changed_element_of_large_weights(use):
    w = np.ones((1024, 64), "f4")
    assert_follows(lambda x: use(x, w), lambda: w.__setitem__((5, 7), 9))


def test_a_branch_on_a_large_array():
    mask = np.zeros(100_000)
    assert_follows(lambda x: x * (2 if mask[0] else 3), lambda: mask.fill(1))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.data, lambda t: t.detach().numpy()])
def test_a_parameter_that_gets_new_memory(view):
    torch = pytest.importorskip("torch")
    bias = torch.nn.Parameter(torch.ones(64))
    assert_follows(
        lambda x: fastq4.add(x, view(bias)), lambda: setattr(bias, "data", torch.zeros(64))
    )


def test_a_quantized_linear_layer_that_loads_new_weights():
    torch = pytest.importorskip("torch")
    from fastq4.torch import quantize_

    model, other = (torch.nn.Sequential(torch.nn.Linear(64, 8)) for _ in range(2))
    quantize_(model), quantize_(other)
    assert_follows(
        lambda x: x @ model[0].qtensor.T, lambda: model.load_state_dict(other.state_dict())
    )


def test_a_list_cannot_put_an_infinity_into_a_cache():
    cache, rows = fastq4.KVCache(4, 1, 2), [np.full((1, 2), 1e300)]
    captured = fastq4.compile(lambda: cache.append(rows, rows) and None)
    passed = fastq4.compile(lambda k: cache.append(k, k) and None)
    for call in (captured, lambda: passed(rows), lambda: passed([[[1e300, 1.0]]])):
        with pytest.raises(ValueError, match="too large"):
            call()
    assert cache.position == 0
