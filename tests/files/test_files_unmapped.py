"""`load(mmap=False)`: the same values as a memory map, whatever happens to the file afterwards."""

import json
import os
import tracemalloc

import numpy as np
import pytest

import fastq4
from fastq4 import FileFormatError
from fastq4._files import gguf as gguf_reader
from fastq4._files import gguf_header
from fastq4._files.mapping import release_pages
from support import model_files as files
from support.model_files import assert_same_tensors, entry, safetensors_bytes, write_with_gguf
from support.systems import is_open


def single_gguf(folder, normal):
    tensors = {"w": fastq4.quantize(normal(512, 64)), "norm": normal(5000), "none": normal(0)}
    return write_with_gguf(folder / "m.gguf", tensors, files.add_every_type)


def split_gguf(folder, normal):
    tensors = {name: fastq4.quantize(normal(512, 64)) for name in "abc"}
    write_with_gguf(folder / "m.gguf", tensors, files.add_every_type, split_max_tensors=1)
    return folder / "m-00002-of-00003.gguf"


def mlx_folder(folder, normal):
    w = fastq4.quantize(normal(512, 64), "affine4")
    parts = {"weight": ("U32", w.data.view("u4")), "scales": ("F32", w.scales)}
    parts |= {"biases": ("F32", w.biases)}
    for number, (part, (dtype, array)) in enumerate(parts.items(), 1):
        header = {
            f"a.{part}": entry(dtype, array.shape, 0, array.nbytes),
            "__metadata__": {"a": "b"},
        }
        content = safetensors_bytes(header, array.tobytes())
        (folder / f"model-0000{number}-of-00003.safetensors").write_bytes(content)
    (folder / "config.json").write_text(json.dumps({"quantization": {"bits": 4}}))
    return folder


def single_safetensors(folder, normal):
    return mlx_folder(folder, normal) / "model-00002-of-00003.safetensors"


@pytest.mark.parametrize("make", [single_gguf, split_gguf, mlx_folder, single_safetensors])
def test_values_survive_overwriting_the_files(make, tmp_path, tmp_path_factory, normal):
    path, saved = make(tmp_path, normal), tmp_path_factory.mktemp("saved")
    mapped = fastq4.load(path)
    expected = {name: files.values(tensor).copy() for name, tensor in mapped.items()}
    fastq4.save(saved / "mapped", {}, mapped.metadata)

    del mapped
    model = fastq4.load(path, mmap=False)
    assert not any(map(is_open, tmp_path.iterdir()))
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xff" * file.stat().st_size)
    for tensor in model.values():
        release_pages(tensor)
        with pytest.raises(ValueError, match="WRITEABLE"):
            (tensor.data if isinstance(tensor, fastq4.QTensor) else tensor).flags.writeable = True
    assert_same_tensors(model, expected)
    fastq4.save(saved / "read", {}, model.metadata)
    assert (saved / "read").read_bytes() == (saved / "mapped").read_bytes()


def test_it_takes_the_size_of_the_file_and_frees_dropped_tensors(tmp_path):
    path, tokens = tmp_path / "m.gguf", [f"{n:200}" for n in range(5000)]
    fastq4.save(path, {name: np.ones(1 << 18, "f4") for name in "abc"}, {"tokens": tokens})
    tracemalloc.start()
    try:
        kept = fastq4.load(path, mmap=False)["b"]
        current, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.02 * path.stat().st_size and kept.nbytes < current < 1.02 * kept.nbytes


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("window", [8, 13, 64])
def test_strings_may_span_the_reads_that_scan_them(window, mmap, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_header, "_SCAN_BYTES", window)
    metadata = {"tokens": ["x" * (n * n % 91) for n in range(100)] + [""] * 9, "after": 7}
    fastq4.save(tmp_path / "m.gguf", {}, metadata)
    assert fastq4.load(tmp_path / "m.gguf", mmap=mmap).metadata == metadata


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 9000), lambda path: os.utime(path, (1, 1))]
)
def test_a_file_that_changes_during_the_load_is_refused(change, tmp_path, normal, monkeypatch):
    path, read = single_gguf(tmp_path, normal), gguf_reader.read_tensors
    monkeypatch.setattr(gguf_reader, "read_tensors", lambda found: change(path) or read(found))
    with pytest.raises(FileFormatError, match=r"m\.gguf: the file changed while it was being read"):
        fastq4.load(path, mmap=False)
