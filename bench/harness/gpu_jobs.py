"""The small programs that tuning a GPU times. Each spends its time in one kind of kernel.

As in a model, each step reads the result of the one before, so the launches cannot overlap.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fastq4
from harness import weights

FORMATS = ("q4_0", "q4_k", "q6_k")  # what most downloads hold
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
EXPERTS, EXPERTS_CHOSEN = 32, 4
REPEATS = 16  # of a short kernel, so that the cost of a submission does not hide it
_MEMORY_BOUND_VECTORS = 32


class Job:
    """A function of `x`, with the result that it has on the CPU in float32."""

    def __init__(
        self, function: Callable[[Any], Any], x: Any, rewind: Callable[[], None] = lambda: None
    ) -> None:
        self._function, self._x, self._rewind = function, x, rewind

    def compile(self, backend: str) -> Callable[[], Any]:
        program = fastq4.compile(self._function, backend=backend)

        def run() -> Any:
            self._rewind()
            return program(self._x)

        return run

    @functools.cached_property
    def expected(self) -> Any:
        return self.compile("cpu")()


def _normal(*shape: int) -> Any:
    return np.random.default_rng(1).standard_normal(shape, dtype=np.float32)


def chain(matrices: Iterable[Any], vectors: int, precision: str = "float32") -> Job:
    """Multiplies by each matrix in turn."""
    ordered = list(matrices)

    def function(x: Any) -> Any:
        for w in ordered:
            x = fastq4.q4_matvec(w, x, precision=precision)
        return x

    return Job(function, _normal(vectors, ordered[0].shape[1]))


@functools.cache
def _ffn_matrices() -> list[list[fastq4.QTensor]]:
    """Layers that go up and back down once in each format: more than any cache holds."""
    up, down = (
        weights.random_matrix(*shape)
        for shape in ((weights.ROWS, weights.COLS), (weights.COLS, weights.ROWS))
    )
    layer = [fastq4.quantize(values, format) for format in FORMATS for values in (up, down)]
    count = weights.copies_to_overflow_cache(sum(w.nbytes for w in layer))
    return [layer, *(copy.deepcopy(layer) for _ in range(count - 1))]


def products(vectors: int) -> Job:
    layers = _ffn_matrices()[: None if vectors <= _MEMORY_BOUND_VECTORS else 1]
    return chain(itertools.chain(*layers), vectors)


def vecmat() -> Job:
    def function(a: Any) -> Any:
        for w in itertools.chain(*_ffn_matrices()):
            a = fastq4.q4_vecmat(a, w)
        return a

    return Job(function, _normal(weights.ROWS))


def experts(tokens: int) -> Job:
    values = weights.random_matrix(weights.COLS, weights.COLS)
    data = np.tile(fastq4.quantize(values).data, (EXPERTS, 1))
    stack = fastq4.QTensor.from_buffer(data, "q4_0", (EXPERTS, *values.shape))
    scores = np.random.default_rng(2).random((4, tokens, EXPERTS))
    choices = list(scores.argsort()[..., :EXPERTS_CHOSEN].copy())

    def function(x: Any) -> Any:
        for ids in choices:
            x = fastq4.q4_matvec(stack, x, experts=ids, precision="float32")
        return x

    return Job(function, _normal(tokens, EXPERTS_CHOSEN, weights.COLS))


def attention(keys: int) -> Job:
    """Decodes one token over caches that hold `keys` positions, and have room for as many more."""
    k, v = _normal(2, keys, KV_HEADS, HEAD_DIM)
    caches = [fastq4.KVCache(2 * keys, KV_HEADS, HEAD_DIM) for _ in range(REPEATS)]
    with fastq4.options(backend="cpu"):
        for cache in caches:
            cache.append(k, v)

    def function(q: Any) -> Any:
        for cache in caches:
            q = q + fastq4.causal_attention(q, *cache.append(k[-1:], v[-1:]))
        return q

    def rewind() -> None:
        for cache in caches:
            cache.truncate(keys - 1)

    return Job(function, _normal(1, HEADS, HEAD_DIM), rewind)


def norms(vectors: int) -> Job:
    def function(x: Any) -> Any:
        for _ in range(4 * REPEATS):
            x = fastq4.rms_norm(x)
        return x

    return Job(function, _normal(vectors, weights.COLS))
