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

import fastq4
from fastq4 import _fastq4
from fastq4._core import settings as _settings
from fastq4.testing._case import BoundCall
from support import ROOT
from support.sampling import EVERYTHING
from support.systems import except_on_windows
from support.tiny_models import tiny
from support.vocabularies import write_folder

BENCH = [sys.executable, str(ROOT / "bench" / "run.py")]
FOREIGN = "vulkan" if sys.platform == "darwin" else "metal"

pytestmark = pytest.mark.scripts


def run(command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=170)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "words", "count"),
    [
        ("main", "q4_matvec 6 vectors in-place", 1),
        ("ops", "dequantize affine4", 2),
        ("downloads", "nvfp4 128", 1),
        ("floats", "f32 6", 2),
        ("fusion", "affine", 1),
        ("strategies", "i2_s auto", 1),
        ("threads", "geglu", 1),
        ("sampling", "zipf", 5),
        ("loading", "desc_act", 1),
        ("peers", "9/3 prompt", None),
    ][: None if EVERYTHING else 2],
)
def test_each_suite_writes_its_files(suite, words, count, tmp_path):
    flags = ["--filter", words, "--threads", "3", "--backend", "cpu"]
    flags += ["--json", "--csv", "a.csv", "--plot"]
    printed = run([*BENCH, suite, *flags], tmp_path)
    assert f"{FOREIGN} is left out" in printed
    report = json.loads((tmp_path / f"{suite}.json").read_text("utf-8"))
    assert report["complete"] and report["machine"]["cpu"]
    assert "\nSummary\n  Measured " in printed and "Measured" in report["summary"]
    if suite == "peers":
        assert (len(report["rows"]) == 1) == ("PyTorch SDPA is left out" in printed)
    else:
        assert len(report["rows"]) == count
    lines = list(csv.reader((tmp_path / "a.csv").read_text("utf-8").splitlines()))
    assert len(lines) == 1 + len(report["rows"])
    if suite == "main":
        assert "python bench/run.py formats" in report["summary"]["llama.cpp"]
    if suite == "strategies":
        assert lines[0][:3] == ["Strategy", "Threads", "Throughput"]
        assert lines[1][:2] == ["auto", "3"] and float(lines[1][2]) > 0
    assert (tmp_path / f"{suite}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.thorough
def test_tune_compiles_and_checks_each_value_on_the_cpu(tmp_path):
    flags = ["--backend", "cpu", "--filter", "panel_ahead_bytes", "--json"]
    printed = run([*BENCH, "tune", *flags], tmp_path)
    rows = json.loads((tmp_path / "tune.json").read_text("utf-8"))["rows"]
    assert [row["value"] for row in rows] == [512, 1024, 2048]
    (chosen,) = [row for row in rows if row["chosen"]]
    assert chosen["speed-up"] >= 1
    assert (chosen["value"] == 1024) == ("No other value is faster" in printed)


def test_tune_says_why_it_cannot_tune_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    printed = run([*BENCH, "tune", "--backend", "cpu"], tmp_path, status=1)
    assert re.search("cannot tune the CPU: .*(`absent-cc` was not found|only on Linux)", printed)


@pytest.mark.llama_cpp
def test_the_formats_suite(tmp_path):
    pytest.importorskip("llama_cpp")
    run([*BENCH, "formats", "--filter", "q5_0 17", "--vectors", "1,17", "--json"], tmp_path)
    [row] = json.loads((tmp_path / "formats.json").read_text("utf-8"))["rows"]
    assert (row["weights"], row["vectors"]) == ("q5_0", 17)
    assert row["packed speed-up"] == pytest.approx(row["ggml ms"] / row["packed ms"])


@pytest.mark.llama_cpp
def test_the_experts_suite(tmp_path):
    pytest.importorskip("llama_cpp")
    run([*BENCH, "experts", "--filter", "q4_0 1", "--json"], tmp_path)
    [row] = json.loads((tmp_path / "experts.json").read_text("utf-8"))["rows"]
    assert (row["weights"], row["tokens"], row["limit"]) == ("q4_0", 1, "memory")


@pytest.mark.llama_cpp
def test_the_encoders_suite(tmp_path):
    pytest.importorskip("llama_cpp")
    run([*BENCH, "encoders", "--json"], tmp_path)
    rows = json.loads((tmp_path / "encoders.json").read_text("utf-8"))["rows"]
    assert {"q4_k", "tq1_0", "tq2_0"} < {row["weights"] for row in rows}
    [row] = (row for row in rows if row["weights"] == "q4_0")
    assert row["error / ggml's"] == 1 and 0.05 < row["error"] < 0.12  # Both write the same bytes.


@pytest.mark.slow
@pytest.mark.thorough
def test_the_suites_that_take_a_model(tmp_path):
    folder = tiny("llama").write_folder(tmp_path / "llama")
    printed = run([*BENCH, "model", folder, "--backend", "cpu", "--json"], tmp_path)
    rows = json.loads((tmp_path / "model.json").read_text("utf-8"))["rows"]
    assert len(rows) == (2 if "llama.cpp is left out" in printed else 4)
    assert all(row["tokens/s"] > 0 for row in rows)
    run([*BENCH, "caches", folder, "--filter", "sequences", "--backend", "cpu", "--json"], tmp_path)
    assert len(json.loads((tmp_path / "caches.json").read_text("utf-8"))["rows"]) == len(rows)
    flags = ["--model", folder, "--threads", "1,2", "--backend", "cpu", "--csv"]
    run([*BENCH, "strategies", *flags], tmp_path)
    assert len((tmp_path / "strategies.csv").read_text("utf-8").splitlines()) == 1 + 2 * 4
    assert "cannot load" in run([*BENCH, "model", tmp_path], tmp_path, 1)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_pytorch_rows_of_the_peers_suite(tmp_path):
    folder = tiny("llama").write_folder(tmp_path / "llama")
    for words, count in (("Linear", 3), ("transformers", 6)):
        flags = ["--filter", words, "--model", folder, "--threads", "1", "--json"]
        run([*BENCH, "peers", "--backend", "cpu", *flags], tmp_path)
        rows = json.loads((tmp_path / "peers.json").read_text("utf-8"))["rows"]
        assert len(rows) == count and all(row["packed speed-up"] > 0 for row in rows[2::3])


@except_on_windows("Windows sends Ctrl-C only to a whole console")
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
    report = json.loads((tmp_path / "ops.json").read_text("utf-8"))
    assert process.returncode == 130 and report["rows"] and not report["complete"]


@pytest.mark.slow
def test_bad_benchmark_flags(tmp_path):
    assert f"no {FOREIGN.title()} back end" in run([*BENCH, "--backend", FOREIGN], tmp_path, 1)
    assert "needs a working GPU" in run([*BENCH, "gpu", "--backend", "cpu"], tmp_path, 1)
    assert "No row matches" in run([*BENCH, "--filter", "nothing"], tmp_path, 1)
    assert "such as 1,2,4" in run([*BENCH, "--threads", "0"], tmp_path, 2)
    assert "only the formats and downloads suites" in run([*BENCH, "--vectors", "4"], tmp_path, 2)
    assert "cannot write" in run([*BENCH, "--csv", "no/folder.csv"], tmp_path, 2)


@pytest.mark.parametrize("streams", [1, 2, 8])
def test_the_memory_limit_reads_every_line(streams, rng):
    data = rng.integers(256, size=3_000_001, dtype=np.uint8)
    assert _fastq4.read_memory(data, streams, 1024, _settings.current()) == data[::64].sum()


class TestLimits:
    """The arithmetic from times to limits and to the summary, with made-up times."""

    @pytest.fixture(autouse=True)
    def bench_on_path(self, monkeypatch):
        monkeypatch.syspath_prepend(ROOT / "bench")

    def test_the_memory_probe_reads_the_kernels_own_buffers(self, normal, monkeypatch):
        from harness.limits import Probes

        calls = [
            BoundCall(fastq4.q4_matvec, fastq4.quantize(normal(32, 64)), normal(64))
            for _ in range(3)
        ]
        probes, read = Probes(threads=1), set()
        probes.add_memory(calls)
        monkeypatch.setattr(
            _fastq4, "read_memory", lambda data, *_: read.add((data.ctypes.data, data.nbytes))
        )
        next(iter(probes.workloads.values())).run()
        assert read == {(call.args[0].data.ctypes.data, 32 * 36) for call in calls}

    def test_the_limit_is_the_slower_of_the_fastest_read_and_the_peak(self, normal, monkeypatch):
        from harness import limits
        from harness.timing import Timing

        monkeypatch.setattr(limits, "can_measure_int8_peak", lambda: True)
        monkeypatch.setattr(_fastq4, "multiply_in_registers", lambda *_: 1000)
        probes = limits.Probes(threads=1)
        assert probes.limit({}) is None
        probes.add_memory([BoundCall(fastq4.q4_matvec, fastq4.quantize(normal(1, 32)))] * 4)
        probes.add_int8(100)
        times = {name: Timing(8.0 + i, 0) for i, name in enumerate(probes.workloads)}
        assert probes.limit(times | {"int8": Timing(10, 0)}) == ("memory", 2, 72 / 8 / 1e9)
        assert probes.limit(times | {"int8": Timing(40, 0)}) == ("int8", 4, 2000 / 40 / 1e9)

    def test_the_summary_names_losses_and_shares_above_the_limit(self):
        from suites.main import summarize

        row = {"case": "q4_matvec 10240 x 2560", "weights": "q4_0", "threads": 2, "cpu ms": 0.5}
        row |= {"of limit": 1.06, "limit": "memory", "limit rate": 28.0, "vs NumPy": 0.8}
        summary = summarize([row | {"fastest backend": "cpu"}])
        assert all(part in summary["One vector"] for part in ("0.500 ms", "106%", "28.0 GB/s"))
        assert "slower in: q4_matvec 10240 x 2560, q4_0 (0.80x)" in summary["All rows"]
        assert "above 100% in 1 row." in summary["All rows"]


def test_the_int8_probe_does_every_round_on_any_number_of_threads():
    def multiply_adds(rounds, threads):
        with fastq4.options(threads=threads):
            return _fastq4.multiply_in_registers(rounds, _settings.current())

    assert multiply_adds(10_001, threads=3) == 10_001 * multiply_adds(1, threads=1) > 0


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


def test_the_example_of_several_conversations(tmp_path):
    folder = write_folder(tiny("llama").write_folder(tmp_path / "llama"))
    printed = run([sys.executable, ROOT / "examples" / "conversations.py", folder], tmp_path)
    replies = re.findall(r"(?m)^assistant: (.*)", printed)
    assert len(set(replies)) == len(replies) == 8


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_code_in_the_docs_runs(page, run_python):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert run_python("\n".join([*blocks, "print('end')"])).endswith("end")
