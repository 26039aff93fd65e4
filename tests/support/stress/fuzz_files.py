"""An atheris fuzzer of `load`, for GGUF files, or for safetensors folders with their JSON files.

Usage: python -m support.stress.fuzz_files {gguf,safetensors} FOLDER [libFuzzer's options].
Each input must either raise FileFormatError, or open and be fully usable. It prints a dot for each
that opens.
"""

import json
import os
import random
import re
import struct
import sys
import warnings
from pathlib import Path

import atheris
import numpy as np

import fastq4
from fastq4._core.formats import BY_CODE

with atheris.instrument_imports(include=["fastq4._files", "fastq4._cli.inspect"]):
    from fastq4._cli import inspect
    from fastq4._files import FileFormatError, load, save
    from fastq4._files.gguf_values import Strings
    from fastq4.testing import weights_like

NEXT_FILE = b"\n--next--\n"
FILE_NAMES = {
    "gguf": ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"],
    "safetensors": ["model-1.safetensors", "config.json", "model.safetensors.index.json"],
}
# A placeholder for a safetensors header's length, which most mutations would otherwise invalidate.
TRUE_LENGTH, END_OF_HEADER = b"<length>", b"<data>"
JSON_TOKEN = re.compile(rb'"[^"]*"|[-\d.]+|true|false|null|\[[^][]*\]|\{[^{}]*\}')
NUMBERS = [0, 1, 2, 3, 4, 8, 9, 31, 32, 64, 256, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
JSON_VALUES = [*NUMBERS, -1, 2**64, 0.5, 1e999, None, True, False, [], {}, [0], [[1]], [2**39, 0]]
JSON_VALUES += ["", ".", "..", "\0", "\ud800", "\x1b", "x" * 300, "config.json", "a", "a.biases"]
JSON_VALUES += ["F16", "F64", "U16", "U32", "I8", "F6_E2M3", "mode", "bits", "group_size", "mxfp4"]


def mutate(data, most_bytes, seed):
    """Half the time it replaces a whole value, since random bytes seldom get past the parsers."""
    rng = random.Random(seed)
    place = rng.randrange(len(data) + 1)
    if rng.random() < 0.5:
        return atheris.Mutate(data, most_bytes)
    if token := JSON_TOKEN.search(data, place):
        (place, end), value = token.span(), json.dumps(rng.choice(JSON_VALUES)).encode()
    else:
        value = struct.pack("<Q", rng.choice(NUMBERS))[: rng.choice([4, 8])]
        end = place + len(value)
    return (data[:place] + value + data[end:])[:most_bytes]


def gguf_seeds(path):
    values = np.linspace(-1, 1, 256, dtype=np.float32)[None]
    numbers = {str(kind): np.ones((), kind) for kind in "bBhHiIqQfd?"}
    lists = {"words": ["a", "", "日本"], "ids": [1, -2], "flags": [True], "name": "x"}
    formats = [
        format.name for format in BY_CODE if format.ggml_type is not None and format.name != "f64"
    ]
    contents = [({"w": weights_like(values, name)}, {}) for name in formats]
    contents += [({}, numbers), ({"n": values[0, :3], "e": values[:0]}, lists)]
    for tensors, metadata in contents:
        save(path, tensors, metadata)
        yield path.read_bytes()

    def shard(keys, name):
        texts = [struct.pack("<Q", len(text)) + text for text in (*keys, name)]
        fields = [*keys.values(), struct.pack("<IQIQ", 1, 2, 0, 0)]
        header = struct.pack("<4sIQQ", b"GGUF", 3, 1, len(keys))
        header += b"".join(text + field for text, field in zip(texts, fields, strict=True))
        return header + bytes(-len(header) % 32 + 8)

    def whole(number):
        return struct.pack("<II", 4, number)

    nested = struct.pack("<IIQ", 9, 9, 2) + 2 * struct.pack("<IQB", 0, 1, 7)
    yield shard({b"general.alignment": whole(32), b"nested": nested}, b"a")
    split = {b"split.count": whole(2), b"split.tensors.count": whole(2)}
    yield NEXT_FILE.join(shard(split | {b"split.no": whole(n)}, b"t%d" % n) for n in range(2))


def safetensors_seeds(_):
    def file(*entries):
        header, end = {"__metadata__": {"format": "mlx"}}, 0
        for name, dtype, shape, size in entries:
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            end += size
        return TRUE_LENGTH + json.dumps(header).encode() + END_OF_HEADER + bytes(end)

    for dtype, bits in {"F32": 32, "BF16": 16, "BOOL": 8, "F4": 4, "C64": 64}.items():
        yield file(("m", dtype, [2, 4], bits), ("v", dtype, [8], bits), ("e", dtype, [0, 4], 0))
    for shape in ([2], [1, 2], [0]):
        rows = int(np.prod(shape))
        scales = [(f"a.{name}", "BF16", [*shape, 1], 2 * rows) for name in ("scales", "biases")]
        layer = file(("a.weight", "U32", [*shape, 8], 32 * rows), *scales)
        for config in ({"bits": 8, "group_size": 32}, {"a": {"mode": "affine"}}, {"a": False}):
            index = {"weight_map": {"a.weight": FILE_NAMES["safetensors"][0]}}
            others = [json.dumps(value).encode() for value in ({"quantization": config}, index)]
            yield NEXT_FILE.join([layer, *others])


def write_files(folder, names, data):
    parts = data.split(NEXT_FILE)
    for index, name in enumerate(names):
        (folder / name).unlink(missing_ok=True)  # truncating a mapped file would cause SIGBUS
        if index < len(parts):
            content = parts[index]
            if content.startswith(TRUE_LENGTH):
                header, _, rest = content.removeprefix(TRUE_LENGTH).partition(END_OF_HEADER)
                content = struct.pack("<Q", len(header)) + header + rest
            (folder / name).write_bytes(content)


def use_everything(model, file_bytes):
    report = inspect._build_report(model)
    json.dumps(report, allow_nan=False)
    assert all(line.isprintable() for line in inspect._lines(report))
    for name in (tensor["name"] for tensor in report["tensors"] if not tensor["error"]):
        tensor = model[name]
        assert tensor.nbytes <= 2 * file_bytes  # a bf16 vector doubles
        if isinstance(tensor, np.ndarray):
            assert len(tensor.tobytes()) == tensor.nbytes
        elif 0 not in tensor.shape:
            assert fastq4.dequantize(tensor.pack()).shape == tensor.shape
    for value in model.metadata.values():
        if isinstance(value, Strings):
            assert len(list(value)) == len(value)


def main(kind, folder, options):
    corpus, model, names = folder / "corpus", folder / "model", FILE_NAMES[kind]
    for made in (corpus, model):
        made.mkdir(parents=True, exist_ok=True)
    seeds = {"gguf": gguf_seeds, "safetensors": safetensors_seeds}[kind](folder / "seed.gguf")
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)

    @atheris.instrument_func
    def try_input(data):
        write_files(model, names, data)
        try:
            opened = load(model if kind == "safetensors" else model / names[0])
        except FileFormatError as error:
            assert str(error).isprintable()
        else:
            use_everything(opened, len(data))
            os.write(1, b".")  # libFuzzer ends the process itself, so nothing can be counted later

    warnings.simplefilter("error")
    options = [str(corpus), f"-artifact_prefix={folder}/", "-timeout=60", *options]
    atheris.Setup([sys.argv[0], *options], try_input, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
