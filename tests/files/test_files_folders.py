"""Which files `load` takes from a folder: those that transformers or mlx-lm would take."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import fastq4
from fastq4 import FileFormatError

INDEX, CONFIG = "model.safetensors.index.json", "config.json"
MLX = {CONFIG: {"quantization": {"bits": 4, "group_size": 64}}}


def shard(number, total):
    return f"model-{number:05}-of-{total:05}"


def index(**shards):
    weight_map = {tensor: f"{stem}.safetensors" for tensor, stem in shards.items()}
    return {INDEX: {"metadata": {}, "weight_map": weight_map}}


def write_folder(folder, files):
    """A .json file gets its value. Any other key is a shard, with one tensor for each letter."""
    for number, (name, content) in enumerate(files.items()):
        if name.endswith(".json"):
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        else:
            save_file({t: np.array(number) for t in content}, folder / f"{name}.safetensors")


ONE, TWO = shard(1, 2), shard(2, 2)
BOTH, FROM_BOTH = {ONE: "a", TWO: "b"}, {"a": ONE, "b": TWO}
FOUR_WAY = index(x=shard(1, 4), y=shard(2, 4), z=shard(4, 4))

LOADS = {
    "index of another split": (BOTH | FOUR_WAY, FROM_BOTH),
    "index of another split, MLX": (BOTH | FOUR_WAY | MLX, FROM_BOTH),
    "index of a single file": (BOTH | index(a="model", b="model"), FROM_BOTH),
    "index of renamed files": ({"model-q4": "ab"} | index(a=ONE), dict.fromkeys("ab", "model-q4")),
    "tensors in other shards": (BOTH | index(a=TWO, b=ONE), FROM_BOTH),
    "index lists a removed tensor": (BOTH | index(**FROM_BOTH, head=TWO), FROM_BOTH),
    "tensor in two shards": ({ONE: "ab", TWO: "b"} | index(**FROM_BOTH), FROM_BOTH),
    "leftover shards": (BOTH | {shard(1, 3): "a"} | index(**FROM_BOTH), FROM_BOTH),
    "leftover shards, MLX": (BOTH | {shard(1, 3): "ac"} | index(**FROM_BOTH) | MLX, FROM_BOTH),
    "unlisted file": (BOTH | {"model-mtp": "c"} | index(**FROM_BOTH), FROM_BOTH),
    "unlisted file, MLX": (
        BOTH | {"model-mtp": "c"} | index(**FROM_BOTH) | MLX,
        FROM_BOTH | {"c": "model-mtp"},
    ),
    "file that mlx-lm does not download": (BOTH | index(**FROM_BOTH, c="vision") | MLX, FROM_BOTH),
    "damaged index, single file": ({"model": "a", INDEX: "{"}, {"a": "model"}),
    "damaged index, MLX": (BOTH | {INDEX: ""} | MLX, FROM_BOTH),
    "damaged config": (BOTH | {CONFIG: "{"}, FROM_BOTH),
    "config names a file": (
        {"model": "a", "q": "b", CONFIG: {"transformers_weights": "q.safetensors"}},
        {"b": "q"},
    ),
    "config names an index": (
        BOTH | {"model": "c", CONFIG: {"transformers_weights": INDEX}} | index(**FROM_BOTH),
        FROM_BOTH,
    ),
    "numbered from zero": (
        {shard(0, 1): "a", shard(1, 1): "b"},
        {"a": shard(0, 1), "b": shard(1, 1)},
    ),
}


@pytest.mark.parametrize(("files", "sources"), LOADS.values(), ids=LOADS)
def test_each_tensor_comes_from_the_right_file(files, sources, tmp_path):
    write_folder(tmp_path, files)
    assert {name: list(files)[number] for name, number in fastq4.load(tmp_path).items()} == sources


@pytest.mark.parametrize("config", [{}, MLX], ids=["transformers", "mlx"])
@pytest.mark.parametrize(
    ("files", "missing"),
    [
        ({ONE: "a"} | index(**FROM_BOTH), TWO),
        ({TWO: "b"}, ONE),
        (index(**FROM_BOTH), ONE),
        ({ONE: "a"} | FOUR_WAY, TWO),
        ({ONE: "a", shard(1, 1): "ab"} | index(**FROM_BOTH), TWO),
        ({"adapter_model": "c", "consolidated": "ab"} | index(**FROM_BOTH), ONE),
        ({"model-mtp": "c"} | index(**FROM_BOTH, c="model-mtp"), ONE),
        ({"model-mtp": "c", ONE: "a"}, TWO),
        ({"model-1-of-10": "a", "model-10-of-10": "b"}, "model-2-of-10"),
        ({"model-00001-of-000163": "a"}, "model-00002-of-000163"),
    ],
)
def test_an_unfinished_download_is_refused_with_the_missing_shard(files, missing, config, tmp_path):
    write_folder(tmp_path, files | config)
    with pytest.raises(FileFormatError, match=f"the shard '{missing}.safetensors' is missing"):
        fastq4.load(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BOTH | {shard(1, 1): "ab"}, "tensor 'a' is also in model-00001-of-00001"),
        (BOTH | {INDEX: "{"}, "the index cannot be read as JSON"),
        ({CONFIG: {"transformers_weights": "../m.safetensors"}}, "lies outside the folder"),
        ({"pytorch_model.bin.index.json": {}}, "convert its PyTorch checkpoint"),
    ],
)
def test_an_ambiguous_or_unusable_folder_is_refused(files, message, tmp_path):
    write_folder(tmp_path, files)
    with pytest.raises(FileFormatError, match=message):
        fastq4.load(tmp_path)
