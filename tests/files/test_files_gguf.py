"""`load` on GGUF files, as the gguf package and bitnet.cpp write them."""

import copy
import gc
import json
import os
import pickle
import struct
import sys
import tracemalloc
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np
import pytest

import fastq4
from fastq4 import FileFormatError, QTensor
from fastq4._files.ggml_types import GGML_TYPES
from fastq4._files.mapping import release_pages
from fastq4.testing import weights_like
from support import model_files as files
from support.model_files import assert_same_tensors, gguf_bytes, is_mapped, record, write_with_gguf
from support.systems import CAN_REPLACE_MAPPED_FILES, except_on_windows, is_open, symlink


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mon modèle 4.gguf"


@pytest.mark.parametrize("format", files.GGML_FORMATS)
def test_every_format_loads_in_place(format, path, normal):
    tensors = {
        "matrix": weights_like(normal(7, 512), format),
        "experts": weights_like(normal(3, 5, 256), format),
    }
    model = fastq4.load(write_with_gguf(path, tensors))
    for theirs in gguf.GGUFReader(path).tensors:
        ours = model[theirs.name]
        assert is_mapped(ours) and isinstance(ours, QTensor) == (format not in ("f32", "f16"))
        expected = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_allclose(fastq4.dequantize(ours), expected, atol=1e-6)
    x, ids = normal(1, 256), [2, 0]
    np.testing.assert_allclose(
        fastq4.q4_matvec(model["experts"], x, experts=ids, precision="float32"),
        fastq4.dequantize(tensors["experts"])[ids] @ x[0],
        atol=1e-3,
    )


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8"])
def test_plain_types_are_array_views(dtype, path):
    tensors = {"v": np.arange(5).astype(dtype), "m": np.arange(24).reshape(2, 3, 4).astype(dtype)}
    model = fastq4.load(write_with_gguf(path, tensors))
    assert_same_tensors(model, tensors)
    assert all(type(tensor) is np.ndarray and is_mapped(tensor) for tensor in model.values())


def test_one_dimensional_bf16_and_quantized_tensors(path, normal):
    row = fastq4.quantize(normal(1, 64))
    records = [record("bf16", (2,), files.BF16), record("q", (64,), files.Q4_0, 32)]
    path.write_bytes(gguf_bytes([], records, b"\x80\x3f\x20\xc0".ljust(32) + row.data.tobytes()))
    model = fastq4.load(path)
    assert_same_tensors(model, {"bf16": np.float32([1, -2.5]), "q": row})
    assert not model["bf16"].flags.writeable


def test_it_is_a_read_only_mapping(path, normal):
    model = fastq4.load(os.fsencode(write_with_gguf(path, {"b": normal(2), "a": normal(2)})))
    assert isinstance(model, Mapping) and list(model) == ["b", "a"] and len(model) == 2
    assert model["a"] is model["a"] and model.get("c") is None and "c" not in model
    assert repr(model) == f"<2 tensors from {str(path)!r}>"
    for target in (model, model.metadata):
        with pytest.raises(TypeError):
            target["a"] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        model["a"].flags.writeable = True


def test_metadata(path):
    metadata = fastq4.load(write_with_gguf(path, {}, files.add_every_type)).metadata
    scalars = {f"{sign}{bits}": 7 for sign in "ui" for bits in (8, 16, 32, 64)}
    scalars |= {"largest": 2**64 - 1, "negative": -128, "f32": 0.25, "f64": 0.1}
    scalars |= {"bool": True, "string": "naïve\n"}
    assert json.dumps({name: metadata[name] for name in scalars}) == json.dumps(scalars)
    strings = metadata["strings"]
    assert isinstance(strings, Sequence) and strings == ["a", "", "日本"] != strings[1:]
    assert (len(strings), strings[-1], strings.index("")) == (3, "日本", 1)
    for name, expected in {
        "ints": np.int32([1, -2, 3]),
        "floats": np.float32([0.5, -1]),
        "bools": np.array([True, False]),
        "bytes": np.uint8([1, 255]),
    }.items():
        np.testing.assert_array_equal(metadata[name], expected, strict=True)


def test_copied_metadata_keeps_its_types(path):
    write_with_gguf(path, {}, files.add_every_type)
    metadata = dict(fastq4.load(path, mmap=CAN_REPLACE_MAPPED_FILES).metadata)
    original = path.read_bytes()
    for copied in (copy.deepcopy(metadata), pickle.loads(pickle.dumps(metadata))):
        fastq4.save(path, {}, copied)
        assert path.read_bytes() == original


def test_nested_arrays(path):
    write_with_gguf(path, {}, lambda writer: writer.add_array("n", [[1, 2], [3]]))
    assert [list(inner) for inner in fastq4.load(path).metadata["n"]] == [[1, 2], [3]]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [1, 8, 24, 4096])
def test_versions_and_alignments(version, alignment, path, normal):
    w, second = normal(2, 32), 3 + -3 % alignment
    keys = [files.u32_key("general.alignment", alignment)]
    records = [record("a", (3,), 24), record("w", w.shape, offset=second)]
    data = b"\x01\x02\x03".ljust(second) + w.tobytes()
    path.write_bytes(gguf_bytes(keys, records, data, version=version, alignment=alignment))
    assert_same_tensors(fastq4.load(path), {"a": np.int8([1, 2, 3]), "w": w})


def test_i2_s_matches_the_layout_of_bitnet_cpp(path, rng):
    ternary = rng.integers(-1, 2, (3, 256))
    codes = (ternary + 1).reshape(-1, 4, 32) << np.array([6, 4, 2, 0])[:, None]
    tensor = codes.sum(1).astype(np.uint8).tobytes() + struct.pack("<f", 0.75) + b"\xaa" * 28
    records = [record("w", (3, 256), files.I2_S), record("odd", (4, 192), files.I2_S, len(tensor))]
    path.write_bytes(gguf_bytes([], records, 2 * tensor))
    model = fastq4.load(path)
    np.testing.assert_array_equal(fastq4.dequantize(model["w"]), 0.75 * ternary)
    with pytest.raises(FileFormatError, match=r"'odd'.*128 columns, but there are 192"):
        model["odd"]


def test_the_table_of_types_agrees_with_gguf():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.value <= max(GGML_TYPES):
            ours = GGML_TYPES[kind.value]
            assert ours.name == kind.name.lower()
            # The gguf package sizes Q8_1 with float32 scales, but ggml's are float16.
            assert (ours.block_weights, ours.block_bytes) == sizes or ours.name == "q8_1"
    assert sorted(GGML_TYPES) == list(range(len(GGML_TYPES)))


@pytest.mark.parametrize(
    ("type_id", "name"), [(42, "q2_0"), (41, "q1_0"), (4, "q4_2"), (999, "ggml type 999")]
)
def test_an_unsupported_type_raises_only_for_its_own_tensor(type_id, name, path):
    records = [record("rare", (1, 256), type_id), record("norm", (8,), offset=96)]
    path.write_bytes(gguf_bytes([], records, bytes(96) + np.ones(8, "f4").tobytes()))
    model = fastq4.load(path)
    assert "rare" in model and "rare" in model.keys() and model["norm"].sum() == 8  # noqa: SIM118
    with pytest.raises(FileFormatError, match=f"tensor 'rare' .* its type is {name},"):
        model["rare"]


@pytest.fixture
def split(path, normal):
    tensors = {f"t{n}": fastq4.quantize(normal(2, 32)) for n in range(5)}
    write_with_gguf(path, tensors, split_max_tensors=2, small_first_shard=True)
    shards = sorted(path.parent.iterdir())
    assert len(shards) == 4
    return shards, tensors


def test_any_shard_opens_the_whole_model(split):
    shards, tensors = split
    for shard in shards:
        model = fastq4.load(shard)
        assert_same_tensors(model, tensors)
        assert list(model) == list(tensors) and model.metadata["general.architecture"] == "llama"


def test_shards_may_be_links_to_blobs(split, tmp_path):
    shards, tensors = split
    for number, shard in enumerate(shards):
        symlink(shard, shard.rename(tmp_path / f"blob{number}"))
    assert_same_tensors(fastq4.load(shards[1]), tensors)


def test_saving_shards_makes_one_whole_file(split, path):
    shards, tensors = split
    model = fastq4.load(shards[0])
    fastq4.save(path, model, model.metadata)
    assert_same_tensors(fastq4.load(path), tensors)
    assert list(fastq4.load(path).metadata) == ["general.architecture"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s[2].unlink(), "the shard 'mon modèle 4-00003-of-00004.gguf' is missing"),
        (lambda s: s[0].unlink(), "00001-of-00004.gguf' is missing"),
        (lambda s: s[2].write_text("<html>"), "00003-of-00004.gguf: this is an HTML page"),
        (lambda s: os.truncate(s[3], 180), "00004-of-00004.gguf: the file is truncated"),
        (lambda s: s[3].replace(s[2]), "its header says that it is shard 4 of 4"),
        (lambda s: s[2].write_bytes(s[2].read_bytes().replace(b"t2", b"t0")), "'t0' is also in"),
        (
            lambda s: s[0].write_bytes(s[0].read_bytes().replace(b"\5\0\0\0\5", b"\5\0\0\0\6")),
            "hold 5 tensors, but split.tensors.count is 6",
        ),
    ],
)
def test_a_bad_shard_is_named(damage, message, split):
    shards, _ = split
    damage(shards)
    with pytest.raises(FileFormatError, match=message):
        fastq4.load(shards[1])


def test_a_renamed_shard(split, path):
    with pytest.raises(FileFormatError, match=r"must end in -00002-of-00004\.gguf"):
        fastq4.load(split[0][1].rename(path))


@except_on_windows("Windows cannot replace or delete a mapped file")
def test_a_tensor_outlives_its_file(path, normal):
    w = fastq4.quantize(normal(4, 64))
    loaded = fastq4.load(write_with_gguf(path, {"w": w}))["w"]
    path.unlink()
    np.testing.assert_array_equal(loaded.data, w.data)


def test_files_close_without_the_garbage_collector(path, normal):
    write_with_gguf(path, {"w": normal(4)}, files.add_every_type)
    gc.disable()
    try:
        w = fastq4.load(path)["w"]
        assert is_open(path)
        del w
        assert not is_open(path)
    finally:
        gc.enable()


def test_opening_decodes_no_vocabulary(path):
    tokens = [f"token{n}" for n in range(20_000)]
    fastq4.save(path, {}, {"tokens": tokens})
    tracemalloc.start()
    model = fastq4.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50_000 and model.metadata["tokens"] == tokens


def test_offsets_beyond_4_gib(path):
    records = [record("hole", (2**15, 2**15 + 1)), record("w", (8,), offset=2**32 + 2**17)]
    with path.open("wb") as stream:
        stream.write(gguf_bytes([], records))
        stream.seek(2**32 + 2**17, os.SEEK_CUR)
        stream.write(np.arange(8, dtype="f4").tobytes())
    assert fastq4.load(path)["w"].tolist() == list(range(8))
    path.unlink()


def resident_bytes(path):
    maps = Path("/proc/self/smaps").read_text()
    return 1024 * int(maps.partition(str(path))[2].partition("Rss:")[2].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_are_read_when_used_and_can_be_released(path):
    size = 16 << 20
    w = QTensor.from_buffer(np.full(size, 0x3C, np.uint8), "bf16", (4096, 2048))
    fastq4.save(path, {"w": w, "a": np.ones(size // 4, "f4")})
    model = fastq4.load(path)
    loaded, array = model["w"], model["a"]
    assert resident_bytes(path) < size / 4
    for _ in range(2):
        assert loaded.data.min() == 0x3C and array.min() == 1
        release_pages(loaded)
        assert 0.7 * size < resident_bytes(path) < 1.3 * size
        release_pages(array[::-1])
        assert resident_bytes(path) < size / 4


def test_releasing_other_memory_does_nothing(path, normal):
    path.write_bytes(bytes(1 << 16))
    private = np.memmap(path, np.uint8, "c")  # copy-on-write: dropping pages would lose the 7s
    private[:] = 7
    w = fastq4.quantize(normal(64, 256))
    before = w.data.copy()
    for other in (private, QTensor.from_buffer(private, "f16", (128, 256)), w, w.pack(), None, []):
        release_pages(other)
    assert private.min() == 7 and (w.data == before).all()
