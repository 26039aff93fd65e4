"""The grids of the IQ1, IQ2 and IQ3 formats."""

import runpy

import gguf
import numpy as np
import pytest

import fastq4
from fastq4 import Q8, QTensor
from support import ROOT

NAMES = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]


def test_the_committed_grids_are_those_of_gguf():
    for path, text in runpy.run_path(ROOT / "csrc/formats/make_grids.py")["files"]().items():
        assert path.read_text() == text, "run csrc/formats/make_grids.py"


@pytest.mark.parametrize("name", NAMES)
def test_the_largest_sums_do_not_overflow(name, layout, isa):
    """A block of one repeated byte repeats its entries, and each vector has one row's signs."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = np.repeat(np.arange(256, dtype=np.uint8)[:, None], gguf.GGML_QUANT_SIZES[kind][1], 1)
    if name == "iq1_m":
        data[:, -1] &= 0x3F  # the top of the scale's exponent
    else:
        data[:, :2] = np.float16([1]).view(np.uint8)
    values = gguf.dequantize(data, kind).astype(np.float64)
    sizes = np.abs(values).sum(axis=1)
    rows = np.argsort(sizes / np.maximum(np.abs(values).min(axis=1), 1e-30))[np.r_[:4, -4:0]]
    signs = np.sign(values[[*rows, *np.argsort(sizes)[-4:]]])
    x = np.where(np.vstack([signs, -signs]) > 0, 127, -128).astype(np.int8)

    w = layout(QTensor.from_buffer(data, name, (256, 256)))
    together = fastq4.q4_matvec(w, Q8(x, np.ones((len(x), 8), "f4")))
    assert (np.abs(together - x @ values.T) <= 1e-6 * 128 * sizes).all()
    for vector, expected in zip(x, together, strict=True):
        np.testing.assert_array_equal(fastq4.q4_matvec(w, Q8(vector, np.ones(8, "f4"))), expected)


@pytest.mark.parametrize("name", NAMES)
def test_quantize_refuses_them(name):
    assert name not in fastq4.formats()
    with pytest.raises(ValueError, match=name):
        fastq4.quantize(np.ones((1, 256)), name)
