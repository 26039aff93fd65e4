"""QTensor: views, packing, slices, `@` and lifetime."""

import copy
import gc
import mmap
import pickle
import weakref

import numpy as np
import pytest

import fastq4
from fastq4 import QTensor
from fastq4.testing import reference, weights_like


def test_attributes(normal):
    w = fastq4.quantize(normal(5, 64), "Q4_0")
    assert (w.shape, w.format, w.group_size, w.nbytes) == ((5, 64), "q4_0", 32, 180)
    assert (w.data.shape, w.data.dtype, w.scales, w.biases) == ((5, 36), np.uint8, None, None)
    assert (w.is_packed, w.pack().is_packed, w.T.shape) == (False, True, (64, 5))
    assert repr(w.pack()) == "QTensor(q4_0, shape=(5, 64), packed)"
    affine = fastq4.quantize(normal(2, 5, 128), "affine4")
    assert (affine.group_size, affine.scales.shape, affine.nbytes) == (64, (2, 5, 2), 800)


@pytest.mark.parametrize("shape", [(1, 256), (33, 256), (5, 7, 256), (0, 256)])
def test_packing_is_lossless_and_small(shape, format, normal):
    w = weights_like(normal(*shape), format)
    for packed in (w.pack(), w.pack().pack()):
        for name in ("data", "scales", "biases"):
            np.testing.assert_array_equal(getattr(packed, name), getattr(w, name), strict=True)
        assert packed.nbytes <= w.nbytes + weights_like(normal(15, shape[-1]), format).nbytes
    assert not w.is_packed


@pytest.mark.parametrize(
    "key",
    [1, -1, np.s_[1:], np.s_[2, 3:30], np.s_[1, 16:32], np.s_[0, -1:], np.s_[1, 9:4], np.s_[:2, :]],
)
def test_slices_are_views_of_the_same_values(key, format, normal, layout, isa):
    stack = layout(weights_like(normal(3, 37, 256), format))
    part, values = stack[key], fastq4.dequantize(stack)[key]
    np.testing.assert_array_equal(fastq4.dequantize(part), values, strict=True)
    np.testing.assert_array_equal(part.data, stack.data[key])
    np.testing.assert_array_equal(fastq4.dequantize(part.pack()), values)
    assert part.is_packed == stack.is_packed
    assert values.size == 0 or np.shares_memory(part._matrix.data, stack._matrix.data)
    for x in (normal(256), normal(256, 3), normal(256, 20)):
        np.testing.assert_array_equal(part @ x, (stack @ x)[key])


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (3, IndexError),
        (np.s_[::2], ValueError),
        (np.s_[0, :, :32], ValueError),
        ([0], TypeError),
        ((0, 0), TypeError),
    ],
)
def test_other_indices_are_refused(key, error, normal):
    with pytest.raises(error, match="QTensor"):
        fastq4.quantize(normal(3, 4, 64))[key]


@pytest.mark.parametrize("lead", [(), (3,)], ids=["matrix", "stack"])
@pytest.mark.parametrize("batch", [None, (), (1,), (2, 3)])
def test_at_means_what_it_means_in_numpy(lead, batch, normal):
    w = fastq4.quantize(normal(*lead, 7, 64), "f16")
    values = fastq4.dequantize(w)
    for tensor, array in [(w, values)] + ([] if lead else [(w.T, values.T)]):
        rows, cols = array.shape[-2:]
        x = normal(cols) if batch is None else normal(*batch, cols, 5)
        a = normal(rows) if batch is None else normal(*batch, 5, rows)
        for ours, expected in ((tensor @ x, array @ x), (a @ tensor, a @ array)):
            assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_at_is_the_fast_product(normal):
    w, x = fastq4.quantize(normal(7, 64)), normal(3, 64)
    np.testing.assert_array_equal(x @ w.T, fastq4.q4_matvec(w, x))
    np.testing.assert_array_equal(w @ fastq4.quantize_q8(x[0]), w @ x[0])
    np.testing.assert_array_equal(x[0] @ w.T, w @ x[0])
    for wrong in (x, x[0, :3]):
        with pytest.raises(ValueError, match=r"matmul \(@\).* 3 elements, but w has 64 columns"):
            w @ wrong


def test_from_buffer_views_read_only_unaligned_memory_and_keeps_it(normal, tmp_path, isa):
    original, x = fastq4.quantize(normal(40, 64)), normal(64)
    path = tmp_path / "weights"
    path.write_bytes(b"\0" + original.data.tobytes())
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    w = QTensor.from_buffer(memoryview(mapped)[1:], "q4_0", (40, 64))[3:]
    with pytest.raises(BufferError):
        mapped.close()
    alive = weakref.ref(mapped)
    del mapped
    gc.collect()
    np.testing.assert_array_equal(w @ x, (original @ x)[3:])
    del w
    assert alive() is None


def test_data_is_a_view_of_the_source(normal):
    data = fastq4.quantize(normal(4, 64)).data
    assert np.shares_memory(QTensor.from_buffer(data, "q4_0", (4, 64))[1:].data, data)


def test_copies_and_pickles(format, normal, layout):
    w = layout(weights_like(normal(2, 21, 256), format))[1:]
    for twin in (copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert repr(twin) == repr(w)
        np.testing.assert_array_equal(reference.dequantize(twin), reference.dequantize(w))
