"""`fastq4 inspect`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fastq4
from fastq4._cli import main
from support import model_files as files
from support.counting import lines_run
from support.model_files import entry, gguf_bytes, record, safetensors_bytes
from support.systems import only_on_windows


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        assert main(["inspect", *map(str, arguments)]) == status
        return capsys.readouterr()[status]

    return run


@pytest.fixture
def path(tmp_path, normal):
    tensors = {"w": fastq4.quantize(normal(2, 30, 64)), "norm": normal(64)}
    metadata = {"eps": 1e-5, "tokens": list("abcdefg"), "odd": np.float32([1, np.nan])}
    fastq4.save(tmp_path / "m.gguf", tensors, metadata)
    return tmp_path / "m.gguf"


def rows(printed):
    return [" ".join(line.split()) for line in printed.splitlines()]


def test_the_tables(path, inspect):
    assert set(rows(inspect(path))) >= {
        "eps 1e-05",
        "tokens 7 items: ['a', 'b', 'c', 'd', 'e', ...]",
        "w q4_0 2 x 30 x 64 2.2 kB 4.50",
        "norm f32 64 256 B 32.00",
        "q4_0 1 3,840 2.2 kB 4.50",
        "total 2 3,904 2.4 kB 4.95",
    }


def test_json(path, inspect):
    report = json.loads(inspect(path, "--json"), parse_constant=pytest.fail)
    sizes = {"weights": 3840, "bytes": 2160, "bits_per_weight": 4.5}
    named = {"name": "w", "format": "q4_0", "shape": [2, 30, 64], "error": None}
    assert report["tensors"][0] == named | sizes
    assert report["formats"]["q4_0"] == {"tensors": 1} | sizes and report["total"]["bytes"] == 2416
    assert report["metadata"]["tokens"] == {"length": 7, "first": list("abcde")}
    assert report["metadata"]["odd"]["first"] == [1, "nan"]


def test_unsupported_types_are_listed(path, inspect):
    records = [record("a", (1, 256), files.Q1_0), record("b", (4,), 999, 96)]
    path.write_bytes(gguf_bytes([], records, bytes(128)))
    assert set(rows(inspect(path))) >= {
        "a q1_0 1 x 256 36 B 1.12 unsupported",
        "b ggml type 999 4 ? ? unsupported",
        "total 2 260 ? ?",
    }


def test_control_characters_are_escaped(path, inspect):
    name = "a\x1b[2J\r\n\x7f\x9b\u202eé"
    fastq4.save(path, {name: np.ones(1)}, {name: name, "list": [name]})
    printed, as_json = inspect(path), inspect(path, "--json")
    assert printed.count(r"a\x1b[2J\r\n\x7f\x9b\u202eé") == 4
    assert json.loads(as_json)["tensors"][0]["name"] == name
    path.write_bytes(gguf_bytes([], [record(name, (9,))]))
    refusal = inspect(path, status=1)
    assert "truncated" in refusal and (printed + as_json + refusal).replace("\n", "").isprintable()


def save_gguf(folder, names):
    fastq4.save(folder / "m.gguf", dict.fromkeys(names, np.ones(1)), dict.fromkeys(names, "a"))
    return folder / "m.gguf"


def save_mlx_shards(folder, names):
    parts = {"weight": entry("U32", [1, 8], 0, 32), "scales": entry("F16", [1, 1], 32, 34)}
    parts |= {"biases": entry("F16", [1, 1], 34, 36)}
    for number, name in enumerate(names, 1):
        content = safetensors_bytes(
            {f"{name}.{key}": part for key, part in parts.items()}, bytes(36)
        )
        (folder / f"model-{number}-of-{len(names)}.safetensors").write_bytes(content)
    (folder / "config.json").write_text(json.dumps({"quantization": dict.fromkeys(names, True)}))
    return folder


@pytest.mark.parametrize("save", [save_gguf, save_mlx_shards])
def test_saving_loading_and_listing_cost_is_linear_in_the_names(save, inspect, tmp_path_factory):
    def cost(count):
        folder, names = tmp_path_factory.mktemp("model"), [f"t{n}" for n in range(count)]
        return lines_run(lambda: inspect(save(folder, names)))

    cost(1)  # runs the lazy imports
    fixed = cost(1)
    assert cost(101) - fixed < 10.5 * (cost(11) - fixed)


def test_a_terminal_without_unicode(path, run_python):
    fastq4.save(path, {}, {"name": "日本"})
    script = "from fastq4._cli import main; assert main(['inspect', 'm.gguf']) == 0"
    assert r"'\u65e5\u672c'" in run_python(script, PYTHONIOENCODING="ascii")


@only_on_windows
def test_piped_output_is_utf8(tmp_path):
    fastq4.save(tmp_path / "日本.gguf", {}, {"name": "日本"})
    command = [sys.executable, "-m", "fastq4", "inspect", tmp_path / "日本.gguf"]
    assert "'日本'" in subprocess.check_output(command, encoding="utf-8")
