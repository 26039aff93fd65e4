"""A QTensor's pickles: what they hold, what they refuse, and that old ones still open."""

import copy
import pickle
import pickletools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import fastq4
from fastq4 import QTensor
from fastq4.testing import weights_like
from support import TESTS


def assert_same(twin, w):
    assert repr(twin) == repr(w)
    for name in ("data", "scales", "biases"):
        np.testing.assert_array_equal(getattr(twin, name), getattr(w, name), strict=True)


@pytest.mark.parametrize("key", [np.s_[:], np.s_[1, 3:20], np.s_[0, :0]])
def test_every_protocol_gives_the_same_tensor(key, format, normal, layout):
    w = layout(weights_like(normal(2, 21, 256), format))[key]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert_same(pickle.loads(pickle.dumps(w, protocol)), w)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_affine_scales_keep_their_type(dtype, normal, layout):
    w = layout(fastq4.quantize(normal(5, 256).astype(dtype), "affine8", group_size=32))
    assert_same(pickle.loads(pickle.dumps(w)), w)


def test_bfloat16_scales_load_without_ml_dtypes(normal, monkeypatch):
    w = fastq4.quantize(normal(5, 64).astype(ml_dtypes.bfloat16), "affine4")
    stored = pickle.dumps(w)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    np.testing.assert_array_equal(fastq4.dequantize(pickle.loads(stored)), fastq4.dequantize(w))


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_holds_the_standard_bytes_and_names_only_the_class(protocol, normal, layout):
    w = layout(fastq4.quantize(normal(100, 256)))[7:47]
    stored = pickle.dumps(w.T, protocol)
    assert w.data.tobytes() in stored and len(stored) < w.data.nbytes + 250
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert {"fastq4", "QTensor", "version"} <= words
    assert not [word for word in words if word.startswith(("numpy", "fastq4.", "_"))]
    assert_same(pickle.loads(stored).T, w)


@pytest.mark.parametrize("writable", [True, False])
def test_protocol_5_copies_nothing(writable, format, normal):
    w, buffers = weights_like(normal(40, 256), format), []
    w._matrix.data.flags.writeable = writable
    stored = pickle.dumps(w, 5, buffer_callback=buffers.append)
    twin = pickle.loads(stored, buffers=buffers)
    assert len(stored) < 250
    assert_same(twin, w)
    for name in ("data", "scales", "biases"):
        assert getattr(w, name) is None or np.shares_memory(getattr(twin, name), getattr(w, name))


def test_a_deep_copy_has_memory_of_its_own(format, normal, layout):
    w = layout(weights_like(normal(40, 256), format))[3:]
    twin = copy.deepcopy(w)
    assert_same(twin, w)
    assert not np.shares_memory(twin._matrix.data, w._matrix.data)


def test_a_packed_tensor_loads_under_another_instruction_set(isa, normal):
    x = normal(3, 256)
    with fastq4.options(isa="scalar"):
        w = fastq4.quantize(normal(37, 256))
        stored = pickle.dumps(w.pack())
    twin = pickle.loads(stored)
    assert twin.is_packed and stored == pickle.dumps(w.pack())
    np.testing.assert_array_equal(x @ twin.T, x @ w.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3, "format": "new"}, "version 3, but .* up to version 2; upgrade fastq4"),
        ({"version": None}, "no known version"),
        ({"format": "q7_k"}, "unknown format 'q7_k'"),
        ({"shape": [5, 128]}, r"data has 256 bytes, but affine4 of shape \(5, 128\) has 320"),
        ({"shape": [4, 96]}, "multiple of 64 columns"),
        ({"group_size": 32}, "scales has 32 bytes"),
        ({"scale_type": "float8"}, "scale_type must be one of"),
        ({"biases": None}, "affine4 needs biases"),
    ],
)
def test_a_newer_or_damaged_pickle_is_refused(change, message, normal):
    make, arguments, state = fastq4.quantize(normal(4, 128), "affine4").__reduce_ex__(4)
    with pytest.raises(ValueError, match=f"unpickling a QTensor: .*{message}"):
        make(*arguments).__setstate__(state | change)


def test_version_1_still_opens():
    """The file was written by the first release, and must never be made again."""
    stored = pickle.loads((TESTS / "data" / "qtensors-v1.pickle").read_bytes())
    assert [(w.format, w.is_packed) for w, _ in stored] == [
        ("q4_0", False),
        ("q4_0", True),
        ("affine4", True),
        ("affine8", False),
        ("i2_s", False),
    ]
    for w, values in stored:
        assert type(w) is QTensor and fastq4.dequantize(w).astype("<f4").tobytes() == values


@pytest.mark.slow
@pytest.mark.scripts
@pytest.mark.thorough
def test_the_dask_example(tmp_path):
    command = [sys.executable, TESTS.parent / "examples" / "dask_shards.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "the same bits as one process" in done.stdout, done.stderr
