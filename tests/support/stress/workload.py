"""One call of every kind, each with the exact bytes that it must return under any stress."""

import pickle

import numpy as np

import fastq4


class Workload:
    """At the default width, the products use several threads but take only microseconds."""

    def __init__(self, width=256):
        rng = np.random.default_rng(0)
        self.values = rng.standard_normal((4 * width, width), dtype=np.float32)
        self.w = fastq4.quantize(self.values)
        square = fastq4.quantize(self.values[:width] / width).pack()
        weights = dict.fromkeys(["q", "k", "v", "o", "gate", "up", "down"], square)
        self.layer = fastq4.Layer(**weights, heads=4, kv_heads=4)
        self.x = self.values[:4]
        self.retrace()
        self.calls = {
            "vector": lambda: fastq4.q4_matvec(self.w, self.x[0]),
            "batch": lambda: self.x @ self.w.T,
            "vecmat": lambda: fastq4.q4_vecmat(self.values[:, 0], self.w),
            "quantize": lambda: self.x @ fastq4.quantize(self.values[:width], "q8_0").pack().T,
            "pickle": lambda: self.x @ pickle.loads(pickle.dumps(square)).T,
            "program": lambda: self.program(self.x),
            "other shape": lambda: self.program(self.x[:3]),
            "layer": self._decode,
            "bad index": self._bad_index,
            "bad value": self._bad_value,
        }
        with fastq4.options(threads=1):
            self.expected = {name: call().tobytes() for name, call in self.calls.items()}
        self.retrace()

    def retrace(self):
        """Replaces the compiled function, so that its next call traces it again."""
        self.program = fastq4.compile(lambda x: fastq4.rms_norm(x @ self.w.T) @ self.w)

    def check(self, name):
        assert self.calls[name]().tobytes() == self.expected[name], name

    def _decode(self):
        cache = fastq4.KVCache(8, 4, self.x.shape[1] // 4)
        fastq4.full_layer(self.layer, self.x, cache)
        return fastq4.full_layer(self.layer, self.x[:1], cache)

    def _bad_index(self):
        return _refusal(fastq4.dequantize, self.w, rows=[0, 1 << 20])

    def _bad_value(self):
        return _refusal(fastq4.quantize, np.full((2, 32), np.nan, np.float32))


def _refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except ValueError as error:
        return memoryview(str(error).encode())
    raise AssertionError("the call should have been refused")
