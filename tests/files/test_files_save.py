"""`save`: other readers can read its files, and a failure leaves the old file unchanged."""

import os
import threading
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

import fastq4
from fastq4._core import system
from fastq4._files import atomic, writer
from fastq4._tensor import matrix
from fastq4.testing import weights_like
from support import model_files as files
from support.model_files import assert_same_tensors, gguf_bytes, write_with_gguf
from support.systems import (
    CAN_REPLACE_MAPPED_FILES,
    except_on_windows,
    only_on_windows,
    special_file,
    symlink,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mon modèle.gguf"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(matrix, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(writer, "_CHUNK_ELEMENTS", 5)


def test_every_format_is_written_or_refused_by_name(format, layout, path, normal, small_chunks):
    stack = layout(weights_like(normal(3, 21, 256), format))
    tensors = {"stack": stack, "rows": stack[1, 3:20], "none": stack[0, :0], "last": stack[2]}
    if format not in (*files.GGML_FORMATS, "i2_s"):
        with pytest.raises(
            ValueError, match=f"tensor 'stack' is {format}, which GGUF cannot store"
        ):
            fastq4.save(path, tensors)
        return
    fastq4.save(path, tensors)
    model = fastq4.load(path)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(fastq4.dequantize(model[name]), fastq4.dequantize(tensor))


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_a_round_trip_gives_the_bytes_that_gguf_wrote(alignment, path, normal):
    def prepare(gguf_writer):
        files.add_every_type(gguf_writer)
        if alignment:
            gguf_writer.add_custom_alignment(alignment)

    tensors = {format: weights_like(normal(3, 256), format) for format in files.GGML_FORMATS}
    original = write_with_gguf(path, tensors | {"norm": normal(5)}, prepare).read_bytes()
    model = fastq4.load(path, mmap=CAN_REPLACE_MAPPED_FILES)
    for metadata in (model.metadata, dict(model.metadata) | {"u32": 7}):
        fastq4.save(path, model, metadata)  # over the file that they are mapped from
        assert path.read_bytes() == original


def test_arrays_of_any_layout(path, normal, small_chunks):
    w = normal(4, 6)
    tensors = {
        "fortran": w.T,
        "reversed": w[::-1, ::2],
        "broadcast": np.broadcast_to(w[0], (2, 6)),
        "big-endian": w.astype(">f4"),
        "bf16": w.astype(ml_dtypes.bfloat16).T,
        "half": w.astype("f2"),
        "list": [[1, 2]],
        "scalar": np.float32(3),
        "empty": w[:0],
        "é" * 31 + "x": w.reshape(1, 2, 3, 4),
    }
    fastq4.save(path, tensors)
    read = gguf.GGUFReader(path).tensors
    assert [tensor.name for tensor in read] == list(tensors)
    for tensor in read:
        found = tensor.data.view(ml_dtypes.bfloat16) if tensor.name == "bf16" else tensor.data
        np.testing.assert_array_equal(found, tensors[tensor.name])


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (7, "UINT32"),
        (-7, "INT32"),
        (2**40, "INT64"),
        (2**63, "UINT64"),
        (0.5, "FLOAT32"),
        (float("inf"), "FLOAT32"),
        (1e300, "FLOAT64"),
        (False, "BOOL"),
        ("é", "STRING"),
        (np.int8(7), "INT8"),
        (np.float64(0.1), "FLOAT64"),
        (np.array(7, np.uint16), "UINT16"),
        ([1, 2], "ARRAY INT32"),
        (range(3), "ARRAY INT32"),
        ((1, 2**40), "ARRAY INT64"),
        ([1, 0.5], "ARRAY FLOAT32"),
        ([True, False], "ARRAY BOOL"),
        ([np.uint8(1), np.uint8(2)], "ARRAY UINT8"),
        (["a", ""], "ARRAY STRING"),
        (np.array(["a", "bc"]), "ARRAY STRING"),
        (np.arange(6, dtype=">i2")[::2], "ARRAY INT16"),
    ],
    ids=repr,
)
def test_the_types_of_metadata(value, types, path):
    fastq4.save(path, {}, {"key": value})
    field = gguf.GGUFReader(path).fields["key"]
    assert " ".join(kind.name for kind in field.types) == types
    assert field.contents() == np.asarray(value).tolist()


def test_empty_arrays_and_invalid_utf8_round_trip(path):
    keys = [
        files.key("none", files.ARRAY, files.array(files.U16, 0)),
        files.key("no strings", files.ARRAY, files.array(files.STRING, 0)),
        files.key("tokens", files.ARRAY, files.array(files.STRING, 1, files.text(b"\xe2\x96"))),
        files.key("name", files.STRING, files.text(b"\xff")),
    ]
    path.write_bytes(gguf_bytes(keys))
    metadata = fastq4.load(path, mmap=CAN_REPLACE_MAPPED_FILES).metadata
    fastq4.save(path, {}, metadata | {"tokens": list(metadata["tokens"]), "no strings": []})
    assert path.read_bytes() == gguf_bytes(keys)


ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ([ONES], None, TypeError, "tensors must be a mapping, not list"),
        ({}, [], TypeError, "metadata must be a mapping"),
        ({1: ONES}, None, TypeError, "a tensor name must be a string, not 1"),
        ({"é" * 32: ONES}, None, ValueError, "name of 64 bytes, but llama.cpp reads at most 63"),
        ({"a\0": ONES}, None, ValueError, r"without NUL: 'a\\x00'"),
        ({"\udcff": ONES}, None, ValueError, "must be UTF-8"),
        ({"w": np.ones((1,) * 5)}, None, ValueError, "'w' has 5 dimensions"),
        ({"w": np.ones(2, np.uint8)}, None, TypeError, "'w' holds uint8.*from_buffer"),
        ({"w": np.ones(2, bool)}, None, TypeError, "'w' holds bool"),
        ({"w": None}, None, TypeError, "'w' holds object"),
        ({"w": [[1], []]}, None, ValueError, "'w' cannot be read as an array"),
        ({"w": np.ones((0, 2**41))}, None, ValueError, "'w' has shape .* the limit is"),
        ({}, {"": 1}, ValueError, "not empty"),
        ({}, {"k" * 70_000: 1}, ValueError, "the limit is 65535"),
        ({}, {"GGUF.version": 3}, ValueError, "cannot read a file with the key 'GGUF.version'"),
        ({}, {"k": None}, TypeError, "'k' .* no NoneType type"),
        ({}, {"k": {}}, TypeError, "'k' .* no dict type"),
        ({}, {"k": b"a"}, TypeError, "'k' .* no bytes type"),
        ({}, {"k": np.ones(2, "f2")}, TypeError, "'k' .* no float16 type"),
        ({}, {"k": [1, "a"]}, TypeError, "'k' .* mixes strings"),
        ({}, {"k": [1, True]}, TypeError, "'k' .* mixes bools"),
        ({}, {"k": [[1]]}, ValueError, "'k' .* array of arrays"),
        ({}, {"k": np.ones((2, 2))}, ValueError, "'k' .* array of arrays"),
        ({}, {"k": 2**64}, ValueError, "'k' .* no 64-bit integer type"),
        ({}, {"k": "\ud800"}, ValueError, "'k' .* surrogates"),
        ({}, {"general.alignment": 24}, ValueError, "power of two, not 24"),
        ({}, {"general.alignment": 2**31}, ValueError, "general.alignment must be at most"),
        ({}, {"general.alignment": "32"}, TypeError, "general.alignment must be an integer"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(
    tensors, metadata, error, message, path
):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        fastq4.save(path, tensors, metadata)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_the_alignment_is_always_uint32(path):
    fastq4.save(path, {"w": ONES}, {"general.alignment": np.int64(64)})
    assert gguf.GGUFReader(path).alignment == 64


def test_ctrl_c_leaves_the_old_file(path, monkeypatch):
    def interrupted(entry):
        yield entry.tensor
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(writer, "_chunks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fastq4.save(path, {"w": ONES})
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


@except_on_windows("Windows cannot limit a file's size")
def test_a_full_disk_leaves_the_old_file(run_python, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"old")
    printed = run_python("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        try:
            fastq4.save("m.gguf", {"w": np.ones(10_000)})
        except OSError as error:
            print(error)
    """)
    assert printed.endswith("File too large: 'm.gguf'")
    assert (tmp_path / "m.gguf").read_bytes() == b"old" and os.listdir(tmp_path) == ["m.gguf"]


@only_on_windows
def test_a_file_that_is_still_mapped_is_refused_and_kept(path, normal):
    tensors = {"w": normal(100, 100)}
    fastq4.save(path, tensors)
    old = fastq4.load(path)
    with pytest.raises(PermissionError, match=r"open or mapped.*mmap=False.*\.gguf"):
        fastq4.save(path, {})
    assert_same_tensors(old, tensors)
    assert os.listdir(path.parent) == [path.name]
    old = fastq4.load(path, mmap=False)
    fastq4.save(path, {"again": old["w"]})
    assert_same_tensors(fastq4.load(path), {"again": tensors["w"]})


@only_on_windows
def test_saving_waits_for_a_virus_scanner_to_close_the_new_file(path, monkeypatch):
    replace = system.replace

    def scan_and_replace(source, target):
        threading.Timer(0.3, source.open("rb").close).start()
        replace(source, target)

    monkeypatch.setattr(system, "replace", scan_and_replace)
    fastq4.save(path, {"w": ONES})
    assert_same_tensors(fastq4.load(path), {"w": ONES})


@only_on_windows
def test_a_file_that_a_program_opens_while_it_is_saved_is_kept(path, monkeypatch):
    fastq4.save(path, {"w": ONES})
    monkeypatch.setattr(system, "_SCAN_SECONDS", 0.1)
    with pytest.raises(PermissionError, match="open or mapped"), atomic.atomic_write(path):
        old = fastq4.load(path)
    assert_same_tensors(old, {"w": ONES})
    assert os.listdir(path.parent) == [path.name]


def test_a_name_in_any_script(tmp_path):
    (folder := tmp_path / "модели 模型 🙂").mkdir()
    fastq4.save(folder / "é.gguf", {"w": ONES})
    assert_same_tensors(fastq4.load(str(folder / "é.gguf")), {"w": ONES})


@except_on_windows("Windows cannot replace or delete a mapped file")
def test_tensors_of_the_replaced_file_keep_their_values(path, normal):
    tensors = {"w": normal(100, 100)}
    fastq4.save(path, tensors)
    old = fastq4.load(path)
    fastq4.save(path, {})
    assert_same_tensors(old, tensors)
    assert len(fastq4.load(path)) == 0


def test_permissions_and_symbolic_links_are_kept(path, tmp_path):
    (tmp_path / "plain").touch()
    fastq4.save(path, {})
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    link = tmp_path / "link"
    mode = path.stat().st_mode
    symlink(link, path)
    fastq4.save(link, {"w": ONES})
    assert link.is_symlink() and "w" in fastq4.load(path)
    assert path.stat().st_mode == mode


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no\W+m\.gguf'$"):
        fastq4.save(tmp_path / "no" / "m.gguf", {})
    with pytest.raises(IsADirectoryError):
        fastq4.save(tmp_path, {})
    with pytest.raises(ValueError, match="writes GGUF"):
        fastq4.save(tmp_path / "m.safetensors", {})
    with pytest.raises(TypeError, match="save: path must be a string or a Path, not dict"):
        fastq4.save({}, "m.gguf")
    special = special_file(tmp_path)
    with pytest.raises(OSError, match="Not a regular file"):
        fastq4.save(special, {})
    assert set(tmp_path.iterdir()) <= {special}


def test_no_tensor_is_copied_whole(path, monkeypatch):
    monkeypatch.setattr(matrix, "_CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(writer, "_CHUNK_ELEMENTS", 1 << 14)
    w = np.ones((2048, 1024), np.float32)
    tensors = {"packed": fastq4.quantize(w).pack(), "strided": w[:256].T}
    tracemalloc.start()
    fastq4.save(path, tensors)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < min(tensor.nbytes for tensor in tensors.values()) / 4


@pytest.mark.parametrize(
    ("bits", "symmetric", "written"),
    [
        *((bits, True, "q4_0") for bits in (2, 3, 4)),
        (5, True, "q5_0"),
        (6, True, "q8_0"),
        (8, True, "q8_0"),
        (3, False, "q4_1"),
        (4, False, "q4_1"),
        (5, False, "q5_1"),
        (8, False, None),
    ],
)
def test_affine_weights_are_written_if_a_format_holds_them_exactly(
    bits, symmetric, written, layout, path, rng, small_chunks
):
    codes = rng.integers(1 << 32, size=(2, 21, 4 * bits), dtype=np.uint32)
    scales = rng.uniform(-1, 1, (2, 21, 2)).astype(np.float16).astype(np.float32)
    biases = scales * -(1 << bits - 1)
    if not symmetric:
        biases[-1, -1, -1] = 0.5
    w = layout(fastq4.QTensor.from_affine(codes, scales, biases, bits=bits))
    if written:
        fastq4.save(path, {"w": w})
        [tensor] = gguf.GGUFReader(path).tensors
        assert tensor.tensor_type.name.lower() == written
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(values, fastq4.dequantize(w))
        biases[-1, -1, -1] = 1 / 3
    with pytest.raises(ValueError, match=f"affine{bits}, which GGUF cannot store"):
        fastq4.save(path, {"w": fastq4.QTensor.from_affine(codes, scales, biases, bits=bits)})
