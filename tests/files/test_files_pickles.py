"""What `load` returns can be pickled and copied, and pickles from version 1 still load."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import fastq4
from fastq4 import FileFormatError
from support import TESTS
from support import model_files as files
from support.model_files import assert_same_tensors, gguf_bytes, record, write_with_gguf
from support.systems import CAN_REPLACE_MAPPED_FILES

COPIES = {"copy": copy.copy, "deepcopy": copy.deepcopy} | {
    f"protocol {n}": lambda value, n=n: pickle.loads(pickle.dumps(value, n)) for n in (0, 2, 4, 5)
}
every_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


@pytest.fixture
def path(tmp_path, normal):
    tensors = {"w": fastq4.quantize(normal(3, 64)), "norm": normal(5)}
    return write_with_gguf(tmp_path / "m.gguf", tensors, files.add_every_type)


@every_copy
@pytest.mark.parametrize("mmap", [True, False])
def test_copies_save_the_same_file(mmap, duplicate, path):
    original, model = path.read_bytes(), fastq4.load(path, mmap=mmap)
    if CAN_REPLACE_MAPPED_FILES:
        path.unlink()
    path = path.with_name("copy.gguf")
    each_value = {key: duplicate(value) for key, value in model.metadata.items()}
    for metadata in (duplicate(model).metadata, duplicate(model.metadata), each_value):
        fastq4.save(path, duplicate(model), metadata)
        assert path.read_bytes() == original
    assert repr(duplicate(model)) == repr(model)
    with pytest.raises(TypeError):
        duplicate(model.metadata)["u8"] = 1


def test_a_deep_copy_does_not_depend_on_the_file(path):
    expected, model = fastq4.load(path, mmap=False), copy.deepcopy(fastq4.load(path))
    path.write_bytes(b"\xff" * path.stat().st_size)
    assert_same_tensors(model, expected)
    assert model.metadata["strings"] == ["a", "", "日本"] and model.metadata["ints"][1] == -2


@every_copy
def test_an_unsupported_tensor_still_raises_only_when_accessed(duplicate, path):
    records = [record("rare", (1, 256), 999), record("norm", (8,))]
    path.write_bytes(gguf_bytes([], records, np.ones(8, "f4").tobytes()))
    model = duplicate(fastq4.load(path))
    assert list(model) == ["rare", "norm"] and model["norm"].sum() == 8 and model.get("x") is None
    with pytest.raises(FileFormatError, match=r"m\.gguf: tensor 'rare' .* ggml type 999") as caught:
        model["rare"]
    assert repr(duplicate(caught.value)) == repr(caught.value)


def test_metadata_has_the_read_only_methods_of_a_dict(path):
    fastq4.save(path, {}, {"a": 1, "b": 2})
    metadata = fastq4.load(path).metadata
    assert metadata | {"a": 3} == {"a": 3, "b": 2} and {"a": 3} | metadata == {"a": 1, "b": 2}
    assert type(metadata.copy()) is dict and list(reversed(metadata)) == ["b", "a"]


def test_a_worker_process_takes_and_returns_them(path, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = pool.submit(fastq4.load, path).result()
        pool.submit(fastq4.save, tmp_path / "again", model, model.metadata).result()
        with pytest.raises(FileFormatError, match="this is text"):
            pool.submit(fastq4.load, __file__).result()
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_metadata_pickled_by_version_1_keeps_its_types(tmp_path):
    """The first release wrote this file, with NumPy 2. Never regenerate it."""
    pytest.importorskip("numpy", "1.26.1")
    metadata, saved, error = pickle.loads((TESTS / "data" / "metadata-v1.pickle").read_bytes())
    numbers = {"u8": 3, "i64": -5, "u32": 7, "f64": 0.1, "f32": 0.25}
    assert metadata == numbers | {"words": ["a", "日本"], "read": ["b"]}
    fastq4.save(tmp_path / "m.gguf", {}, metadata)
    assert (tmp_path / "m.gguf").read_bytes() == saved
    assert type(error) is FileFormatError and str(error) == "m.gguf: the file is empty"
