"""`fastq4 quantize` and `fastq4 compare`."""

import json
import sys

import numpy as np
import pytest

from fastq4 import llm
from fastq4._cli import main
from support.tiny_models import tiny
from support.vocabularies import TEXT, trained, write_folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A float folder, a GGUF file of it, and a text."""
    folder = tmp_path_factory.mktemp("compare")
    source = write_folder(tiny("llama").write_folder(folder / "float"))
    llm.quantize(source, folder / "q.gguf", calibration=None)
    (folder / "text.txt").write_text(TEXT * 20, "utf-8")
    return source, folder / "q.gguf", folder / "text.txt"


def run(*arguments, status=0):
    assert main(list(map(str, arguments))) == status


@pytest.mark.parametrize("is_terminal", [False, True])
def test_quantize_shows_its_progress(is_terminal, tmp_path, capsys, monkeypatch):
    source = tiny("llama").write_folder(tmp_path / "float", max_position_embeddings=32)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run("quantize", source, tmp_path / "a.gguf", "--format", "Q5_0", "--tokens", 512, "--seed", 3)
    shown = capsys.readouterr().err
    assert "Wrote" in shown and ("\r" in shown if is_terminal else " left: Quantizing" in shown)
    llm.quantize(source, tmp_path / "b.gguf", format="q5_0", tokens=512, seed=3)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_compare_gives_the_figures_of_their_definitions(files, capsys):
    source, file, text = files
    run("compare", source, file, "q8_0", "--text", text, "--passages", 1, "--length", 300, "--json")
    reference, found, eight_bits = json.loads(capsys.readouterr().out)

    ids = trained().encode(TEXT * 20).ids[:300]
    models = llm.load(source, precision="float32"), llm.load(file)
    p, q = (np.exp(m.forward(ids[:-1], all_logits=True).astype(np.float64)) for m in models)
    p, q = (each / each.sum(axis=1, keepdims=True) for each in (p, q))
    kl = (p * np.log(p / q)).sum(axis=1)
    expected = {
        "bytes": file.stat().st_size,
        "bits": 8 * file.stat().st_size / sum(w.size for w in tiny("llama").weights.values()),
        "kl": kl.mean(),
        "kl_error": np.std([x.mean() for x in np.array_split(kl, 8)], ddof=1) / 8**0.5,
        "kl_99": np.quantile(kl, 0.99),
        "same_top_token": (p.argmax(axis=1) == q.argmax(axis=1)).mean(),
        "perplexity": np.exp(-np.log(q[np.arange(299), ids[1:]]).mean()),
        "tokens": 299,
    }
    assert found.pop("model") == str(file) and found == pytest.approx(expected, rel=1e-3)
    assert reference["kl"] == 0 and 0 < eight_bits["kl"] < found["kl"] / 10
    assert 8.5 < eight_bits["bits"] < 8.6


def test_compare_prints_a_table_and_a_plot(files, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    source, file, text = files
    plot = tmp_path / "plot.svg"
    run("compare", source, file, "--text", text, "--cache-dtype", "q8_0", "--plot", plot)
    heading, reference, row, *_ = capsys.readouterr().out.splitlines()
    assert "KL divergence" in heading and "100.0%" in reference and row.startswith(str(file))
    assert "q.gguf" in plot.read_text()


def test_compare_refuses_what_it_cannot_compare(files, tmp_path, capsys):
    source, file, _ = files
    weights = dict(tiny("llama").weights)
    weights[key] = weights[key := "model.embed_tokens.weight"][:300]
    (short := tmp_path / "short.txt").write_text("Hi")
    for arguments, message in [
        (
            [tiny("llama").write_folder(tmp_path / "other", weights)],
            "300 tokens, but the reference",
        ),
        ([file, "--text", short], "needs over 8"),
        ([source, "--engine", "llama.cpp"], "only GGUF files"),
    ]:
        run("compare", source, *arguments, status=1)
        assert message in capsys.readouterr().err
