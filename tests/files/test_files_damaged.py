"""`load` on damaged or wrong files: it quickly raises FileFormatError with the cause."""

import contextlib
import gzip
import json
import os
import pickle
import random
import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

import fastq4
from fastq4 import FileFormatError, QTensor
from fastq4._cli import inspect
from support import model_files as files
from support.model_files import (
    ARRAY,
    STRING,
    array,
    entry,
    gguf_bytes,
    key,
    record,
    safetensors_bytes,
)
from support.systems import special_file

HUGE = 2**64 - 1
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 91893088\n"


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def assert_refused(path, message, memory=1 << 20):
    for mmap in (True, False):
        with allocating_under(memory), pytest.raises(FileFormatError, match=message) as caught:
            fastq4.load(path, mmap=mmap)
        assert str(caught.value).startswith(str(path)) and len(str(caught.value)) < 1000


def by_message(cases):
    return pytest.mark.parametrize(("content", "message"), cases, ids=[case[1] for case in cases])


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
@by_message(
    [
        (b"", "the file is empty"),
        (LFS, "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html>", "an HTML page"),
        (b"\xef\xbb\xbf<HTML>", "HTML page, not the weights"),
        (b'<?xml version="1.0"?><Error>', "an XML page"),
        (b"Entry not found", "this is text.*'Entry not found'"),
        (b'{"a":   {}}', "this is text"),
        (b"PK\3\4" + bytes(40), "PyTorch checkpoint"),
        (pickle.dumps({"w": [1.0]}), "a pickle"),
        (gzip.compress(gguf_bytes()), "gzip"),
        (b"tjgg\3\0\0\0", "from before GGUF"),
        (bytes(5000), "starts with zeros"),
        (b"GG", "truncated"),
    ]
)
def test_the_error_says_what_kind_of_file_it_is(content, message, name, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, message)


def test_other_wrong_paths(tmp_path):
    files.write_with_gguf(tmp_path / "big", {}, endianess=gguf.GGUFEndian.BIG)
    assert_refused(tmp_path / "big", "big-endian")
    (tmp_path / "picture").write_bytes(b"\x89PNG\r\n\x1a\n" * 9)
    assert_refused(tmp_path / "picture", "neither GGUF nor safetensors: .*PNG")
    assert_refused(special_file(tmp_path), "not a regular file")
    with pytest.raises(FileNotFoundError, match="absent"):
        fastq4.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="load: path must be a string or a Path, not int"):
        fastq4.load(0)
    with pytest.raises(ValueError, match="load: path is empty"):
        fastq4.load("")


def one_key(code, payload):
    return gguf_bytes([key("k", code, payload)])


def tensors(*records):
    return gguf_bytes([], records, bytes(128))


@by_message(
    [
        (gguf_bytes(version=1), "version 1, and fastq4 reads 2 and 3"),
        (gguf_bytes(version=4), "version 4"),
        (b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0), "tensors; the limit is 131072"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE), "keys and inner arrays; the limit is 65536"),
        (gguf_bytes([struct.pack("<Q", HUGE)]), "the name of key 0 claims .* limit is 65535"),
        (one_key(STRING, struct.pack("<Q", HUGE)), "truncated .* key 'k' needs"),
        (one_key(ARRAY, array(files.U64, HUGE)), "truncated or damaged"),
        (one_key(ARRAY, array(STRING, HUGE)), "strings; the limit is 4194304"),
        (one_key(ARRAY, array(STRING, 2**22)), "is truncated"),
        (one_key(ARRAY, array(STRING, 2, struct.pack("<Q", HUGE))), "file is truncated"),
        (one_key(ARRAY, array(ARRAY, HUGE)), "key 'k' claims .* inner arrays"),
        (one_key(ARRAY, array(ARRAY, 1) * 5000), "9 levels of nesting; the limit is 8"),
        (one_key(13, b""), "unknown value type 13"),
        (one_key(files.BOOL, b"\2"), "holds 2 as a bool"),
        (gguf_bytes([files.u32_key("k", 1)] * 2), "key 'k' appears twice"),
        (gguf_bytes([files.u32_key("general.alignment", 0)]), "general.alignment is 0"),
        (gguf_bytes([files.u32_key("general.alignment", 12)]), "general.alignment is 12"),
        (
            gguf_bytes([key("split.count", STRING, files.text("2"))]),
            "non-negative integer, not '2'",
        ),
        (tensors(record("w", (1,)), record("w", (1,), offset=32)), "tensor 'w' appears twice"),
        (tensors(files.text("w") + b"\xff" * 4), "4294967295 dimensions; the limit is 8"),
        (tensors(record("w", (2**32, 2**32))), "the limit is 1099511627776 elements"),
        (tensors(record("w", (HUGE, 0))), "'w' has shape"),
        (tensors(record("w", (2, 33), files.Q4_0)), "33 columns, but q4_0 needs a multiple of 32"),
        (tensors(record("w", (1,), offset=4)), "not aligned to 32"),
        (tensors(record("w", (1,), offset=HUGE - 31)), "tensor 'w' needs 18446744073709551"),
        (tensors(record("w", (2, 256), files.Q2_K)), "has 224 bytes, but tensor 'w' needs 264"),
        (tensors(record("w", (4, 128), files.I2_S)), "has 224 bytes, but tensor 'w' needs 256"),
        (tensors(record("a", (9,)), record("b", (1,), offset=32)), "'a' and 'b' overlap"),
    ]
)
def test_bad_gguf(content, message, tmp_path):
    (tmp_path / "m").write_bytes(content)
    assert_refused(tmp_path / "m", message)


def one_tensor(*fields):
    return safetensors_bytes({"w": entry(*fields)}, bytes(16))


@by_message(
    [
        (struct.pack("<Q", HUGE) + b"{}", "truncated .* the header needs"),
        (b"\1\2\3", "it has 3 bytes"),
        (safetensors_bytes(b'{"w": '), "cannot be read as JSON: Expecting value"),
        (safetensors_bytes(b'{"\xff": 1}'), "cannot be read as JSON: 'utf-8'"),
        (safetensors_bytes(b"[1]"), "the header must be a JSON object"),
        (safetensors_bytes(b'{"w":' + b"[" * 20_000), "levels of nesting; the limit is 64"),
        (safetensors_bytes(b'{"w": {}, "w": {}}'), "'w' appears twice"),
        (safetensors_bytes({"__metadata__": []}), "__metadata__ must be a JSON object"),
        (safetensors_bytes({"__metadata__": {"a": 1}}), "object of strings, not {'a': 1}"),
        (safetensors_bytes({"w" * 9000: "x" * 9000}), "needs a dtype, a shape and two"),
        (one_tensor("F32", [-1, -4], 0, 16), r"but has .*-1, -4"),
        (one_tensor("F32", [4.0], 0, 16), r"but has .*4\.0"),
        (one_tensor("F32", [True], 0, 4), "but has .*True"),
        (one_tensor("F32", [0], 8, 4), "ascending data_offsets"),
        (one_tensor("F32", [1] * 9, 0, 4), "9 dimensions; the limit is 8"),
        (one_tensor("F32", [2**62, 0], 0, 0), "the limit is 1099511627776 elements"),
        (one_tensor("F32", [3], 0, 16), r"has 16 bytes, but F32 of shape \(3,\) has 12"),
        (one_tensor("F32", [5], 0, 20), "truncated .* tensor 'w' needs"),
        (safetensors_bytes(dict.fromkeys("ab", entry("U8", [1], 0, 1)), b"1"), "overlap"),
    ]
)
def test_bad_safetensors(content, message, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(content)
    assert_refused(tmp_path / "m.safetensors", message)


@by_message(
    [
        (one_key(STRING, struct.pack("<Q", 2**29)), "bytes of header; the limit is 268435456"),
        (one_key(ARRAY, array(STRING, 2**26)), "strings; the limit is"),
        (struct.pack("<Q", 2**29) + b"{", "536870912 bytes; the limit is 67108864"),
    ]
)
def test_limits_apply_even_if_the_file_is_large_enough(content, message, tmp_path):
    (tmp_path / "m").write_bytes(content)
    os.truncate(tmp_path / "m", 2**30)
    assert_refused(tmp_path / "m", message)
    (tmp_path / "m").unlink()


def test_a_large_truncated_file_is_refused_before_its_tensors_are_read(tmp_path):
    (tmp_path / "m").write_bytes(
        tensors(record("a", (2**26,)), record("b", (2**26,), offset=2**28))
    )
    os.truncate(tmp_path / "m", 2**29)
    assert_refused(tmp_path / "m", "truncated .* tensor 'b' needs")
    (tmp_path / "m").unlink()


def test_json_with_too_many_values_is_refused_before_parsing(tmp_path):
    (tmp_path / "m").write_bytes(safetensors_bytes(b'{"w": [' + b"[]," * 1_500_000 + b"[]]}"))
    assert_refused(tmp_path / "m", "brackets and commas; the limit is 4194304", memory=30 << 20)


def gguf_sample(folder, normal):
    weights = {name: fastq4.quantize(normal(2, 1, 128), name) for name in ("q4_0", "bf16", "i2_s")}
    metadata = {"general.alignment": 8, "s": "é", "t": ["a", "bc"], "b": [True], "f": np.ones(2)}
    fastq4.save(folder / "m.gguf", weights | {"norm": normal(2)}, metadata)
    return folder / "m.gguf"


def split_sample(folder, normal):
    files.write_with_gguf(folder / "m.gguf", {"a": normal(8), "b": normal(8)}, split_max_tensors=1)
    return folder / "m-00002-of-00002.gguf"


def folder_sample(folder, normal):
    header = {
        "__metadata__": {"format": "mlx"},
        "a.weight": entry("U32", [2, 8], 0, 64),
        "a.scales": entry("BF16", [2, 1], 64, 68),
        "a.biases": entry("BF16", [2, 1], 68, 72),
        "norm": entry("BF16", [4], 72, 80),
    }
    config = {"quantization": {"bits": 8, "a": {"mode": "affine", "bits": 4, "group_size": 64}}}
    (folder / "part").write_bytes(safetensors_bytes(header, normal(20).tobytes()))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"norm": "part"}}')
    return folder


def rewrite(path, content):
    path.unlink()  # overwriting in place would invalidate any map that is still alive
    path.write_bytes(content)


@pytest.mark.parametrize(("sample", "name"), [(gguf_sample, "m.gguf"), (folder_sample, "part")])
def test_a_file_truncated_at_any_length_is_refused(sample, name, tmp_path, normal):
    model = sample(tmp_path, normal)
    whole = (tmp_path / name).read_bytes()
    for size in [*range(1, 300), *range(300, len(whole), 37), len(whole) - 1]:
        rewrite(tmp_path / name, whole[:size])
        with pytest.raises(FileFormatError, match="truncated" if size > 8 else None):
            fastq4.load(model)


EDGES = [0, 1, 2, 8, 9, 30, 32, 36, 255, 2**16, 2**22, 2**31, 2**32 - 1, 2**40, 2**63, HUGE]
JSON_TOKEN = re.compile(rb'"[^"]*"|\[[^][]*\]|\{[^{}]*\}|\d+')
JSON_VALUES = [*EDGES, -1, 0.5, 1e999, None, True, False, "", "\x1b", "..", "F32", "U32", "F4"]
JSON_VALUES += [[], [0], [8], [1, 2, 8], [2**39, 0], [[1]], [0, 0], {}, {"bits": 3}]


def mutate(content, rng):
    place = rng.randrange(min(len(content), 400))  # the header
    match rng.randrange(6):
        case 0:
            return content[:place] + bytes([rng.randrange(256)]) + content[place + 1 :]
        case 1:
            noise = rng.randbytes(rng.randrange(1, 9))
            return content[:place] + noise + content[place + rng.randrange(9) :]
    if content.startswith(b"GGUF"):
        size = rng.choice([1, 4, 8])
        number = rng.choice(EDGES).to_bytes(8, "little")[:size]
        return content[:place] + number + content[place + size :]
    # Random bytes rarely give valid JSON, so replace one whole value with another.
    is_json_file = content.startswith(b"{")
    end = len(content) if is_json_file else 8 + int.from_bytes(content[:8], "little")
    header = content[0 if is_json_file else 8 : end]
    if token := JSON_TOKEN.search(header, rng.randrange(len(header) + 1)):
        value = json.dumps(rng.choice(JSON_VALUES)).encode()
        header = header[: token.start()] + value + header[token.end() :]
    return header if is_json_file else safetensors_bytes(header, content[end:])


def use_everything(model, file_bytes):
    report = inspect._build_report(model)
    assert all(line.isprintable() for line in inspect._lines(report))
    for name in (tensor["name"] for tensor in report["tensors"] if not tensor["error"]):
        tensor = model[name]
        assert tensor.nbytes <= 2 * file_bytes  # a bf16 vector is widened to float32
        if isinstance(tensor, QTensor) and 0 not in tensor.shape:
            assert fastq4.dequantize(tensor).shape == tensor.shape
        elif isinstance(tensor, np.ndarray):
            assert len(tensor.tobytes()) == tensor.nbytes


@pytest.mark.parametrize("sample", [gguf_sample, split_sample, folder_sample])
def test_random_mutations_load_or_raise_file_format_error(sample, tmp_path, normal):
    model, rng = sample(tmp_path, normal), random.Random(0)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    rounds, refusals = int(os.environ.get("MUTATIONS", 600)), 0
    with allocating_under(4 << 20):
        for _ in range(rounds):
            path, content = rng.choice(list(originals.items()))
            for _ in range(rng.choice([1, 1, 2, 3])):
                content = mutate(content, rng)
            rewrite(path, content)
            try:
                opened = fastq4.load(model, mmap=rng.random() < 0.5)
            except FileFormatError as error:
                assert str(error).isprintable()
                refusals += 1
            else:
                use_everything(opened, sum(map(len, originals.values())))
                del opened  # Windows cannot delete a mapped file
            rewrite(path, originals[path])
    assert 0.05 * rounds < refusals < 0.95 * rounds
