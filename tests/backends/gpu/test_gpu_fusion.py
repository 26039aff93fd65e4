"""Steps that a GPU runs as one launch give the bits of the same steps in direct calls."""

import numpy as np
import pytest

import fastq4
from fastq4 import KVCache, add, geglu, q4_matvec, rms_norm, rope, scale
from fastq4._backends.gpu import open_device


def launches(function, *arguments):
    """The results, and the names of the launches without their formats, sorted."""
    with fastq4.profile() as measured:
        results = function(*arguments)
    names = [kernel.name.split("/")[0] for kernel in measured.kernels for _ in range(kernel.calls)]
    return results, sorted(name for name in names if name != "transfer")


def check(function, make_arguments, expected_launches):
    fused, names = launches(fastq4.compile(function), *make_arguments())
    for got, wanted in zip(fused, function(*make_arguments()), strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert names == sorted(expected_launches.split())


NORMS = {
    "add_rms_norm": lambda x, r, w: [y := add(x, r), rms_norm(y, w)],
    "rms_norm_add": lambda x, r, w: [add(r, rms_norm(x, w))],
    "rms_norm_add_rms_norm": lambda x, r, w: [y := add(rms_norm(x, eps=1), w), rms_norm(y, w)],
    # The first norm's result is needed again, and the add broadcasts along the wrong axis.
    "rms_norm combine": lambda x, r, w: [y := rms_norm(x), add(y, r)],
    "combine rms_norm": lambda x, r, w: [rms_norm(add(x, w[:3, None]))],
}


@pytest.mark.parametrize("cols", [37, 1500])
@pytest.mark.parametrize("names", NORMS)
def test_norms_and_an_add(names, cols, normal, gpu_in_any_order):
    x, r, w = normal(3, cols), normal(3, cols), normal(cols)
    check(NORMS[names], lambda: (x, r, w), names)


@pytest.mark.parametrize(
    ("vectors", "addend", "names"),
    [(1, (9,), "matvec_add"), (3, (9,), "matvec_add"), (3, (3, 9), "matvec_add"),
     (3, (3, 1), "matvec combine"), (9, (9,), "matvec combine")],
)  # fmt: skip
def test_a_product_and_an_add(vectors, addend, names, normal, gpu):
    w, x, addend = fastq4.quantize(normal(9, 64)), normal(vectors, 64), normal(*addend)
    check(lambda x, addend: [add(addend, q4_matvec(w, x))], lambda: (x, addend), names)


@pytest.mark.parametrize(
    ("tokens", "up_format", "names"),
    [
        (1, "q4_0", "gated_expert_matvec"),
        (2, "q4_0", "sort_slots gated_expert_matvec"),
        (20, "q4_0", "sort_slots gated_expert_matvec"),
        (1, "f32", "expert_matvec expert_matvec geglu"),
    ],
)
def test_the_gate_and_up_of_experts(tokens, up_format, names, normal, rng, gpu):
    gate, up = fastq4.quantize(normal(6, 7, 64)), fastq4.quantize(normal(6, 7, 64), up_format)
    x, ids = normal(tokens, 1, 64), rng.integers(3, 6, size=(tokens, 2))

    def function(x, ids):
        return [geglu(q4_matvec(gate, x, experts=ids), q4_matvec(up, x, experts=ids), "silu")]

    check(function, lambda: (x, ids), names)
    expected = q4_matvec(gate, x, experts=ids, precision="float32", backend="cpu")
    np.testing.assert_allclose(q4_matvec(gate, x, experts=ids), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("dim", "dtype", "style", "rows"),
    [(8, "float16", "half", 1), (140, "float32", "interleaved", 3)],
)
def test_heads(dim, dtype, style, rows, normal, gpu_in_any_order):
    (k, v, k_bias, v_bias), q = normal(4, rows, 2, dim), normal(rows, 4, dim)
    weight, factors, known = normal(dim), 2 + normal(dim // 2) ** 2, normal(2, 5, 2, dim)

    def function(q, k, v, cache):
        def rotate(heads):
            return rope(heads, cache.position, style=style, freq_factors=factors)

        q = scale(rotate(rms_norm(q, weight)), 1.25)
        k = rotate(rms_norm(add(k, k_bias[0])))
        return [q, fastq4.causal_attention(q, *cache.append(k, add(v, v_bias)))]

    def arguments():
        caches.append(cache := KVCache(9, 2, dim, dtype))
        with fastq4.options(backend="cpu"):
            cache.append(*known)
        return q, k, v, cache

    caches = []
    check(function, arguments, "prepare_heads attention")
    fused, direct = (cache.append(k[:0], v[:0]) for cache in caches)
    np.testing.assert_array_equal(fused, direct)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [rope(x, 3), rope(x, 4)],
        lambda x: [rope(x, 3), rope(x, 3, base=100)],
        lambda x: [rope(x, 3), rope(x.reshape(2, 2, 12), 3)],
        lambda x: [y := rope(x, 3), rope(y, 3)],
        lambda x: [rope(rope(x, 3), 3)],
    ],
)
def test_ropes_that_differ_or_depend_on_each_other_stay_apart(function, normal, metal):
    x = normal(2, 3, 8)
    check(function, lambda: (x,), "rope rope")


def test_arrays_too_large_to_bind_run_step_by_step(normal, metal, monkeypatch):
    monkeypatch.setattr(open_device("metal"), "single_step_programs", {})
    monkeypatch.setattr(open_device("metal").memory, "max_binding_bytes", 600)
    x, r, w = normal(3, 64), normal(3, 64), normal(64)
    check(NORMS["add_rms_norm"], lambda: (x, r, w), "combine combine rms_norm rms_norm")
