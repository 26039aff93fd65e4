"""A large batch is multiplied in passes, so its workspace does not grow with it."""

import numpy as np
import pytest

import fastq4
from support.systems import PEAK_BYTES

VECTORS, COLS = 550, 4096  # several passes on one thread, whatever the activations' type


def in_small_batches(function, *arrays):
    starts = range(0, len(arrays[0]), 100)
    return np.concatenate([function(*(a[i : i + 100] for a in arrays)) for i in starts])


@pytest.mark.parametrize("format", ["q4_0", "f16"])
def test_passes_give_the_results_of_small_batches(format, normal):
    w, up = fastq4.quantize(normal(5, COLS), format), fastq4.quantize(normal(5, COLS), "q8_0")
    functions = [
        lambda x: fastq4.q4_matvec(w, fastq4.quantize_q8(x)),
        fastq4.compile(lambda x: fastq4.add(x @ w.T, x @ up.T)),
        fastq4.compile(lambda x: fastq4.geglu(x @ w.T, x @ up.T, "silu")),
    ]
    x = normal(VECTORS, COLS)
    with fastq4.options(threads=1, backend="cpu"):
        for function in functions:
            np.testing.assert_array_equal(function(x), in_small_batches(function, x))


@pytest.mark.parametrize("precision", ["fast", "float32"])
def test_passes_over_experts_give_the_results_of_small_batches(precision, normal, rng):
    experts, x = fastq4.quantize(normal(9, 5, COLS)), normal(300, COLS)
    ids = rng.choice(9, (300, 2), p=[0.1, 0, 0.5, 0.1, 0.1, 0.1, 0, 0.1, 0])  # 2 fills a pass

    def function(x, ids):
        return fastq4.q4_matvec(experts, x[:, None], experts=ids, precision=precision)

    with fastq4.options(threads=1, backend="cpu"):
        np.testing.assert_array_equal(function(x, ids), in_small_batches(function, x, ids))


def test_the_workspace_does_not_grow_with_the_batch(run_python):
    script = """
        experts = fastq4.quantize(np.ones((4, 1, 1024)))
        x, ids = np.ones((8192, 1024), "f4"), np.tile(np.arange(4), (8192, 1))
        before = peak_bytes()
        fastq4.q4_matvec(experts[0], x), fastq4.q4_matvec(experts, x[:, None], experts=ids)
        print(peak_bytes() - before)
    """
    growth = int(run_python(PEAK_BYTES + script, FASTQ4_THREADS="1"))
    assert growth < 6 << 20  # x alone is 32 MiB
