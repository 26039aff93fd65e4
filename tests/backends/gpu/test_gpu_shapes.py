"""The kernels are right in every shape that tuning may choose, and with tiles of halves."""

import dataclasses

import numpy as np
import pytest

import fastq4
from fastq4._backends.gpu import open_device
from fastq4._backends.gpu.tuning import CANDIDATES, DEFAULTS
from fastq4.testing import Reference, weights_like
from support.gpus import BACKENDS, SAMPLED_FORMATS
from support.sampling import EVERYTHING

exact = Reference(rounds=False)


def check_half_tiles(w, x, **experts):
    """Each error is within float16's rounding of the terms, whatever their size."""
    y = fastq4.q4_matvec(w, x, precision="fastest", **experts)
    weights = fastq4.dequantize(w, backend="cpu").astype("f8")
    if experts:
        weights = weights[experts["experts"][:, 0]]
    terms = weights * x.reshape(len(x), 1, -1)
    errors = np.abs(y.reshape(len(x), -1) - terms.sum(-1))
    assert (errors <= 2e-3 * np.linalg.norm(terms, axis=-1)).all()
    return y


@pytest.mark.parametrize("name", SAMPLED_FORMATS)
def test_only_fastest_rounds_tiles_to_halves(name, normal, metal):
    w, x = weights_like(normal(70, 256), name), normal(41, 256)
    y, unrounded = check_half_tiles(w, x), fastq4.q4_matvec(w, x, precision="float32")
    np.testing.assert_array_equal(fastq4.q4_matvec(w, x), unrounded)
    if open_device("metal").properties.has_simd_groups:
        assert not np.array_equal(y, unrounded)


def test_half_tiles_keep_the_range_of_each_vector_and_row(normal, rng, metal):
    row_sizes, sizes = np.ones((70, 1), "f4"), np.ones((41, 1), "f4")
    row_sizes[[3, 40, 68], 0], sizes[[0, 17, 18, 19, 40], 0] = (
        (1e-5, 1e5, 0),
        (7e4, 1e-4, 1e30, 0, 1e-30),
    )
    w, x = fastq4.quantize(normal(70, 96) * row_sizes), normal(41, 96)
    usual, y = check_half_tiles(w, x), check_half_tiles(w, x * sizes)
    is_usual = sizes[:, 0] == 1
    np.testing.assert_array_equal(y[is_usual], usual[is_usual])

    stack = fastq4.quantize(normal(2, 70, 96) * row_sizes)
    check_half_tiles(stack, (x * sizes)[:, None], experts=rng.integers(2, size=(41, 1)))
    x[5, 7], x[6, 8] = np.nan, np.inf
    y = fastq4.q4_matvec(w, x, precision="fastest")
    assert not np.isfinite(y[5:7]).any()
    np.testing.assert_array_equal(y[7:], usual[7:])


@pytest.fixture(params=range(4 if EVERYTHING else 1))
def retuned(request, gpu):
    """Between them, four tunings have every candidate value of every shape."""
    device, turn = open_device(gpu), request.param
    candidates = enumerate(CANDIDATES[gpu].items())
    values = {name: each[(turn + shift) % len(each)] for shift, (name, each) in candidates}
    shaders = device.shaders
    device.retune(dataclasses.replace(DEFAULTS[gpu], **values))
    yield
    device.retune(shaders.tuning)
    device.shaders = shaders  # with the kernels that it has compiled


@pytest.mark.slow
@pytest.mark.parametrize("gpu", BACKENDS, indirect=True)
def test_every_candidate_shape_gives_the_right_results(retuned, normal, rng, gpu):
    def check(operation, *arguments, **keywords):
        got, wanted = (getattr(each, operation)(*arguments, **keywords) for each in (fastq4, exact))
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5, err_msg=operation)

    stack = fastq4.quantize(normal(2, 139, 96) / 8)
    for batch in (1, 7, 20, 75):
        x = normal(batch, 96)
        check("q4_matvec", stack[0], x)
        check("q4_matvec", stack, x[:, None], experts=rng.integers(2, size=(batch, 1)))
        check("q4_vecmat", normal(batch, 139), stack[0])
    check_half_tiles(fastq4.quantize(normal(139, 96) * np.logspace(-5, 4, 139)[:, None]), x * 1e5)
    gated = fastq4.compile(lambda x: fastq4.geglu(stack[0] @ x, stack[1] @ x, "silu"))
    np.testing.assert_array_equal(
        gated(x[0]), fastq4.geglu(stack[0] @ x[0], stack[1] @ x[0], "silu")
    )
    check("rms_norm", normal(2, 1500))
    check("causal_attention", normal(2, 3, 32), *normal(2, 600, 1, 32))
