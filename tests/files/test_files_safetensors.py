"""`load` on safetensors files and model folders, as the safetensors package writes them."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fastq4
from fastq4 import FileFormatError
from support.model_files import assert_same_tensors, entry, is_mapped, safetensors_bytes
from support.systems import symlink

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def test_plain_types_are_array_views(path):
    dtypes = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bool"]
    tensors = {dtype: np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes}
    tensors |= {"scalar": np.array(2.5, "f4"), "empty": np.zeros((0, 3), "f4")}
    save_file(tensors, path, {"format": "pt"})
    for model in (fastq4.load(path), fastq4.load(path.parent)):
        assert_same_tensors(model, tensors)
        assert all(type(tensor) is np.ndarray and is_mapped(tensor) for tensor in model.values())
        assert model.metadata == {"format": "pt"}


def test_bfloat16(path, normal):
    shapes = {"scalar": (), "vector": (5,), "matrix": (3, 5), "stack": (2, 3, 5)}
    tensors = {name: normal(*shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, path)
    model = fastq4.load(path)
    assert_same_tensors(model, {name: tensor.astype("f4") for name, tensor in tensors.items()})
    assert model["matrix"].format == model["stack"].format == "bf16" and is_mapped(model["stack"])
    assert type(model["vector"]) is np.ndarray and model.metadata == {}


@pytest.mark.parametrize("length", [0x3C + 256, 0x7B + 256, 0x280, 0x8B1F, 301, 302])
def test_a_header_of_any_length_loads_in_place(length, path, normal, isa):
    """The first four lengths start with the same bytes as HTML, JSON, a pickle and gzip."""
    w, x = normal(5, 64), normal(64)
    header = json.dumps({"w": entry("F32", [5, 64], 0, w.nbytes)}).encode()
    path.write_bytes(safetensors_bytes(header.ljust(length), w.tobytes()))
    loaded = fastq4.load(path)["w"]
    assert is_mapped(loaded) and loaded.flags.aligned == (length % 4 == 0)
    np.testing.assert_array_equal(fastq4.q4_matvec(loaded, x), fastq4.q4_matvec(w, x))


def test_brackets_in_strings_are_not_nesting(path):
    metadata = {"a": "\\", "template": '"[{' * 200}
    save_file({}, path, metadata)
    assert fastq4.load(path).metadata == metadata


@pytest.mark.parametrize(("dtype", "named"), [("F8_E4M3", "f8_e4m3"), ("Q4_0", "dtype 'Q4_0'")])
def test_an_unsupported_type_raises_only_for_its_own_tensor(dtype, named, path):
    header = {"rare": entry(dtype, [1, 32], 0, 32), "ids": entry("U8", [2], 32, 34)}
    path.write_bytes(safetensors_bytes(header, bytes(range(34))))
    model = fastq4.load(path)
    assert "rare" in model and model["ids"].tolist() == [32, 33]
    with pytest.raises(FileFormatError, match=f"tensor 'rare' .* its type is {named},"):
        model["rare"]


def write_index(folder, places, encoding="utf-8"):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}), encoding)


@pytest.fixture
def sharded(folder, normal):
    tensors = {"a": normal(3), "b": normal(2, 2)}
    save_file({"a": tensors["a"]}, folder / FIRST)
    save_file({"b": tensors["b"]}, folder / SECOND)
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / f"._{FIRST}").write_bytes(b"\0\5\x16\7")
    write_index(folder, {"a": FIRST, "b": SECOND})
    return tensors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", None])
def test_shards_with_or_without_an_index(encoding, folder, sharded):
    if encoding:
        write_index(folder, {"a": FIRST, "b": f"./{SECOND}"}, encoding)
    else:
        (folder / INDEX).unlink()
    assert_same_tensors(fastq4.load(folder), sharded)
    assert list(fastq4.load(folder / SECOND)) == ["b"]
    (folder / SECOND).unlink()
    with pytest.raises(FileFormatError, match=f"the shard '{SECOND}' is missing"):
        fastq4.load(folder)


def test_shards_may_be_links_to_blobs(folder, sharded, tmp_path):
    symlink(folder / FIRST, (folder / FIRST).rename(tmp_path / "blob"))
    assert_same_tensors(fastq4.load(folder), sharded)


def test_a_single_file_takes_priority_over_a_stale_index(folder, path):
    save_file({"whole": np.ones(1)}, path)
    write_index(folder, {"a": FIRST})
    assert list(fastq4.load(folder)) == ["whole"]


@pytest.mark.parametrize("name", ["../out", "sub/../../out", "..\\out", "C:out", None])
def test_a_shard_cannot_leave_the_folder(name, folder, tmp_path):
    save_file({"a": np.ones(1)}, tmp_path / "out")
    write_index(folder, {"a": name or str(tmp_path / "out")})
    with pytest.raises(FileFormatError, match="lies outside the folder"):
        fastq4.load(folder)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"a": INDEX}, "this is text"),
        *(({"a": FIRST, "b": n}, "is missing") for n in ("", ".", "a\0b", "\ud800", "x" * 5000)),
        *((places, 'needs a "weight_map"') for places in (None, [FIRST], {"a": 1}, {"a": []})),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_index(places, message, folder, sharded):
    write_index(folder, places)
    with pytest.raises(FileFormatError, match=message):
        fastq4.load(folder)


def test_a_folder_without_weights(folder):
    with pytest.raises(FileFormatError, match=r"no \.safetensors file$"):
        fastq4.load(folder)
    fastq4.save(folder / "q4.gguf", {})
    with pytest.raises(FileFormatError, match=r"name one of \['q4.gguf'\]"):
        fastq4.load(folder)
