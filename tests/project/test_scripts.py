"""The benchmarks, the example and the code in the docs, run as a user would."""

import csv
import json
import re
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fastq4 import _fastq4
from fastq4._core import settings as _settings
from support import ROOT
from support.tiny_models import tiny

BENCH = [sys.executable, str(ROOT / "bench" / "run.py")]
FOREIGN = "vulkan" if sys.platform == "darwin" else "metal"

pytestmark = pytest.mark.scripts


def run(command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=170)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("suite", "words", "count"),
    [
        ("main", "q4_matvec 6 vectors in-place", 1),
        ("ops", "dequantize affine4", 2),
        ("fusion", "affine", 1),
        ("strategies", "i2_s auto", 1),
        ("threads", "geglu", 1),
        ("peers", "9/3 prompt", None),
    ],
)
def test_each_suite_writes_its_files(suite, words, count, tmp_path):
    flags = ["--filter", words, "--threads", "3", "--backend", "cpu"]
    flags += ["--json", "--csv", "a.csv", "--plot"]
    printed = run([*BENCH, suite, *flags], tmp_path)
    assert f"{FOREIGN} is left out" in printed
    report = json.loads((tmp_path / f"{suite}.json").read_text())
    assert report["complete"] and report["machine"]["cpu"]
    if suite == "peers":
        assert (len(report["rows"]) == 1) == ("PyTorch SDPA is left out" in printed)
    else:
        assert len(report["rows"]) == count
    lines = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert len(lines) == 1 + len(report["rows"])
    if suite == "strategies":
        assert lines[0][:3] == ["Strategy", "Threads", "Throughput"]
        assert lines[1][:2] == ["auto", "3"] and float(lines[1][2]) > 0
    assert (tmp_path / f"{suite}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.llama_cpp
def test_the_formats_suite(tmp_path):
    pytest.importorskip("llama_cpp")
    run([*BENCH, "formats", "--filter", "q5_ 128", "--json"], tmp_path)
    rows = json.loads((tmp_path / "formats.json").read_text())["rows"]
    assert [row["weights"] for row in rows] == ["q5_0", "q5_1", "q5_k"]


def test_the_suites_that_take_a_model(tmp_path):
    folder = tiny("llama").write_folder(tmp_path / "llama")
    printed = run([*BENCH, "model", folder, "--backend", "cpu", "--json"], tmp_path)
    rows = json.loads((tmp_path / "model.json").read_text())["rows"]
    assert len(rows) == (2 if "llama.cpp is left out" in printed else 4)
    assert all(row["tokens/s"] > 0 for row in rows)
    flags = ["--model", folder, "--threads", "1,2", "--backend", "cpu", "--csv"]
    run([*BENCH, "strategies", *flags], tmp_path)
    assert len((tmp_path / "strategies.csv").read_text().splitlines()) == 1 + 2 * 4
    assert "cannot load" in run([*BENCH, "model", tmp_path], tmp_path, 1)


@pytest.mark.slow
def test_the_pytorch_rows_of_the_peers_suite(tmp_path):
    folder = tiny("llama").write_folder(tmp_path / "llama")
    for words, count in (("Linear", 3), ("transformers", 6)):
        flags = ["--filter", words, "--model", folder, "--threads", "1", "--json"]
        run([*BENCH, "peers", "--backend", "cpu", *flags], tmp_path)
        rows = json.loads((tmp_path / "peers.json").read_text())["rows"]
        assert len(rows) == count and all(row["packed speed-up"] > 0 for row in rows[2::3])


def test_an_interrupted_benchmark_leaves_its_rows(tmp_path):
    def allow_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [*BENCH, "ops", "--json", "--backend", "cpu"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=allow_ctrl_c,
    ) as process:
        next(line for line in process.stdout if line.startswith("q4_matvec"))
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in process.stdout.read()
    report = json.loads((tmp_path / "ops.json").read_text())
    assert process.returncode == 130 and report["rows"] and not report["complete"]


def test_bad_benchmark_flags(tmp_path):
    assert f"no {FOREIGN.title()} back end" in run([*BENCH, "--backend", FOREIGN], tmp_path, 1)
    assert "needs a hardware GPU" in run([*BENCH, "gpu", "--backend", "cpu"], tmp_path, 1)
    assert "No row matches" in run([*BENCH, "--filter", "nothing"], tmp_path, 1)
    assert "such as 1,2,4" in run([*BENCH, "--threads", "0"], tmp_path, 2)
    assert "cannot write" in run([*BENCH, "--csv", "no/folder.csv"], tmp_path, 2)


@pytest.mark.parametrize("streams", [1, 2, 8])
def test_the_memory_limit_reads_every_line(streams, rng):
    data = rng.integers(256, size=3_000_001, dtype=np.uint8)
    assert _fastq4.read_memory(data, streams, 1024, _settings.current()) == data[::64].sum()


def test_example(normal, tmp_path):
    tensors = {
        "model.layers.0.mlp.up_proj.weight": normal(96, 64),
        "model.layers.0.post_attention_layernorm.weight": normal(64),
        "model.embed_tokens.weight": normal(80, 64),
    }
    save_file({k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()}, tmp_path / "model")
    printed = run([sys.executable, ROOT / "examples" / "quantize_layer.py", "model"], tmp_path)
    errors = [float(error) for error in re.findall(r"error ([\d.]+)%.*speed-up", printed)]
    assert len(errors) == 2 and all(5 < error < 12 for error in errors)


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, run_python):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run_python("\n".join([*blocks, "print('end')"])).endswith("end")
