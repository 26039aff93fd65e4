"""Planning a GPU program and calling it take work and memory in proportion to its size."""

import numpy as np
import pytest

import fastq4
from fastq4._backends import gpu as gpu_layer
from support.counting import lines_run


def gpu_lines_run(function):
    return lines_run(function, gpu_layer.__path__[0])


def independent_steps(count):
    return lambda x: [fastq4.scale(x, factor) for factor in range(count)]


def many_weights(count):
    weights = [fastq4.quantize(np.full((1, 32), i, "f4")) for i in range(count)]
    return lambda x: [fastq4.q4_matvec(w, x) for w in weights]


@pytest.mark.parametrize("make", [independent_steps, many_weights])
def test_four_times_the_steps_run_four_times_the_lines(make, metal):
    x, first, later = np.ones(32, "f4"), [], []
    fastq4.compile(make(1))(x)  # compiles the kernel
    for count in (100, 400):
        compiled = fastq4.compile(make(count))
        first.append(gpu_lines_run(lambda: compiled(x)))  # noqa: B023
        later.append(gpu_lines_run(lambda: compiled(x)))  # noqa: B023
    assert first[1] < 5 * first[0] and later[1] < 5 * later[0]


def test_steps_share_their_temporaries_even_if_each_needs_more(double):
    w = fastq4.quantize(np.ones((1, 1024), "f4"))
    x = fastq4.quantize_q8(np.ones((40, 1024), "f4"), backend="cpu")
    batches = [fastq4.Q8(x.values[:n], x.scales[:n]) for n in range(1, 41)]
    compiled = fastq4.compile(lambda: [fastq4.q4_matvec(w, x) for x in batches], backend="metal")
    np.testing.assert_allclose(np.vstack(compiled()), 1024, rtol=1e-5)
    every_temporary = sum(4 * batch.values.size for batch in batches)
    [(recording, _)] = gpu_layer.open_device("metal").memory._recordings.values()
    assert recording.scratch_bytes < every_temporary / 2
