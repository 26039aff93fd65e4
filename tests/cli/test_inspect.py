"""`fastq4 inspect`."""

import json

import numpy as np
import pytest

import fastq4
from fastq4._cli import main
from support import model_files as files
from support.model_files import gguf_bytes, record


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
    records = [record("a", (1, 256), files.Q2_K), record("b", (4,), 999, 96)]
    path.write_bytes(gguf_bytes([], records, bytes(128)))
    assert set(rows(inspect(path))) >= {
        "a q2_k 1 x 256 84 B 2.62 unsupported",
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


def test_a_terminal_without_unicode(path, run_python):
    fastq4.save(path, {}, {"name": "日本"})
    script = "from fastq4._cli import main; assert main(['inspect', 'm.gguf']) == 0"
    assert r"'\u65e5\u672c'" in run_python(script, PYTHONIOENCODING="ascii")
