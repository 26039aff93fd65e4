"""The benchmark suites on each GPU back end, with small cases in place of the real ones."""

import json
import sys

import pytest

from fastq4._backends.gpu import device, open_device
from fastq4._backends.gpu.shaders import Variant
from fastq4._backends.gpu.tuning import CANDIDATES, DEFAULTS
from fastq4.testing import cases
from support import ROOT
from support.gpus import BACKENDS, break_kernels
from support.sampling import EVERYTHING


class TestBenchmarks:
    @pytest.fixture
    def bench(self, monkeypatch, tmp_path):
        """Runs a suite on a few small cases, and returns its rows."""
        monkeypatch.syspath_prepend(ROOT / "bench")
        import run

        monkeypatch.setattr("fastq4.testing.cases", lambda suite: self.small_cases())
        monkeypatch.setattr("suites.peers.add_pytorch_rows", lambda request: None)
        monkeypatch.setattr("harness.weights.UNCACHED_BYTES", 1)

        def rows_of(*arguments):
            report = tmp_path / "rows.json"
            monkeypatch.setattr(sys, "argv", ["run.py", *arguments, "--json", str(report)])
            assert run.main() == 0
            return json.loads(report.read_text())["rows"]

        return rows_of

    def small_cases(self):
        products = [case for case in cases() if case.size.get("rows") == 49]
        attention = [case for case in cases() if case.size.get("keys") == 258]
        return [case for case in products if case.size["precision"] == "fast"] + attention

    def test_metal_runs_beside_mlx(self, metal, bench):
        pytest.importorskip("mlx.core")
        peers = {row["peer"] for row in bench("peers", "--backend", "metal")}
        assert peers == {"fastq4", "fastq4 packed", "MLX"}
        names = {row["case"] for row in bench("main", "--backend", "metal")}
        assert names == {case.name for case in self.small_cases()}

    def test_ops_has_each_shader_with_resident_and_new_weights(self, gpu, bench):
        rows = bench("ops", "--backend", gpu, "--filter", "q4_0 in-place float32")[:4]
        assert rows[0]["kernel"].startswith("matvec/q4_0/")
        assert all(row["first call us"] > 0 and row["calls"] == 1 for row in rows)
        resident = {row["kernel"] for row in rows[1:] if row["resident us"]}
        assert resident == {"transfer/in", "transfer/out"}
        assert {row["kernel"] for row in rows[1:]} - resident == {"transfer/weights"}

    @pytest.fixture
    def small_gpu_suite(self, bench, monkeypatch):
        for name, value in {"ROWS": 64, "COLS": 128, "SUBMISSION_BYTES": 9000, "LAYERS": 1}.items():
            monkeypatch.setattr(f"suites.gpu.{name}", value)
        monkeypatch.setattr("suites.model.PROMPT_TOKENS", 12)
        monkeypatch.setattr("suites.model.GENERATED_TOKENS", 2)
        monkeypatch.setattr("fastq4._info.gpu_check.HARDWARE_SIZE", 32)
        monkeypatch.setattr("harness.timing.time_interleaved.__defaults__", (1,))

    def test_the_gpu_suite(self, gpu, bench, small_gpu_suite, monkeypatch, tmp_path):
        torch = pytest.importorskip("torch")
        monkeypatch.setattr("suites.gpu._torch_device", lambda: (torch, "cpu", lambda: None))
        every_row = bench("gpu", "--backend", gpu)
        rows = {row["case"]: row for row in every_row if "GB/s" in row}
        ours, theirs = rows["q4_0 matvec"], rows["PyTorch float16 matvec"]
        assert ours["vs PyTorch"] == pytest.approx(theirs["us"] / ours["us"])
        assert ours["GB/s"] == pytest.approx(64 * 72 / ours["us"] / 1e3)
        assert ("device copy" in rows) == (gpu == "vulkan")
        assert max(row["of limit"] for row in rows.values()) == 1

        report = json.loads((tmp_path / "rows.json").read_text())
        assert report["gpu-check"]["backend"] == gpu and "torch" in report["versions"]
        assert {"Bandwidth", "Prompt of 12", "Generating 2"} <= report["summary"].keys()
        races_mlx = gpu == "metal" and "mlx" in report["versions"]
        assert bool(ours["vs MLX"]) == ("MLX" in report["summary"]) == races_mlx

    @pytest.mark.llama_cpp
    def test_the_gpu_suite_races_llama_cpp(self, metal, bench, small_gpu_suite, monkeypatch):
        monkeypatch.setattr("llama_cpp.llama_supports_gpu_offload", lambda: True)
        rows = bench("gpu", "--backend", "metal", "--filter", "model")
        assert [row["run by"] for row in rows] == ["fastq4", "llama.cpp"] * 2

    @pytest.mark.parametrize("broken", ["/q4_0/", "device"])
    def test_a_failure_is_in_the_report(
        self, broken, double, bench, small_gpu_suite, monkeypatch, tmp_path
    ):
        double.configure(
            name="Stand-in GPU", default_device=broken != "device", listed_device=False
        )
        break_kernels(monkeypatch, lambda launch: broken in launch.name)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["run.py", "gpu", "--filter", "bandwidth"])
        assert sys.modules["run"].main() == 1
        report = json.loads((tmp_path / "gpu.json").read_text())
        assert report["gpu-check"]["verdict"] == "FAIL" and report["complete"]
        assert ("bandwidth failure" in report) == (broken != "device")

    @pytest.fixture
    def small_sweep(self, bench, monkeypatch, tmp_path):
        """Returns the tuning file."""
        sizes = {"weights.ROWS": 256, "weights.COLS": 256, "gpu_jobs.FORMATS": ["q4_0"]}
        sizes |= {f"gpu_jobs.{name}": 1 for name in ("HEADS", "KV_HEADS", "REPEATS")}
        sizes |= {"gpu_jobs.EXPERTS": 2, "gpu_jobs.EXPERTS_CHOSEN": 1, "gpu_jobs.HEAD_DIM": 32}
        for name, value in sizes.items():
            monkeypatch.setattr(f"harness.{name}", value)
        monkeypatch.setattr("suites.gpu_tuning.THRESHOLD_SIDE", 32)
        monkeypatch.setattr("harness.timing.time_interleaved.__defaults__", (1,))
        monkeypatch.setattr("suites.gpu_tuning.all_variants", lambda _: [("scale", Variant())])
        monkeypatch.setenv("FASTQ4_TUNING", str(tmp_path / "tuning.json"))
        return tmp_path / "tuning.json"

    def test_tune_saves_the_fastest_value_that_is_right(
        self, double, bench, small_sweep, monkeypatch
    ):
        def time_by_value(workloads):
            return {value: Timing(1 / int(value), 0.0) for value in workloads}

        def is_broken(launch):
            return open_device("metal").shaders.tuning.max_small_batch == 24

        Timing = sys.modules["harness.timing"].Timing
        monkeypatch.setattr("suites.gpu_tuning.time_interleaved", time_by_value)
        break_kernels(monkeypatch, is_broken)
        rows = bench("tune", "--backend", "metal", "--filter", "max_small_batch")
        assert [(row["value"], row["chosen"]) for row in rows] == [(8, ""), (16, "yes")]
        assert rows[1]["speed-up"] == pytest.approx(2)
        device._known.clear()
        assert open_device("metal").shaders.tuning.max_small_batch == 16

    def test_tune_saves_nothing_if_a_kernel_is_wrong(self, double, bench, small_sweep, monkeypatch):
        monkeypatch.setitem(CANDIDATES["metal"], "max_norm_threads", (1024,))
        break_kernels(monkeypatch, lambda launch: launch.name == "scale")
        with pytest.raises(SystemExit, match=r"nothing was saved.*scale"):
            bench("tune", "--backend", "metal", "--filter", "max_norm_threads")
        assert not small_sweep.exists()

    @pytest.mark.slow
    @pytest.mark.parametrize("gpu", BACKENDS[: None if EVERYTHING else 1], indirect=True)
    def test_tune_sweeps_every_setting(self, gpu, bench, small_sweep, monkeypatch):
        """Without FASTQ4_TEST_ALL, each setting has only its default, which needs no compile."""
        for field in () if EVERYTHING else CANDIDATES[gpu]:
            monkeypatch.setitem(CANDIDATES[gpu], field, (getattr(DEFAULTS[gpu], field),))
        monkeypatch.setitem(CANDIDATES[gpu], "auto_multiply_adds", (2**11, 2**12))
        rows = bench("tune", "--backend", gpu)
        chosen = {row["setting"]: row["value"] for row in rows if row["chosen"]}
        assert [chosen] == list(json.loads(small_sweep.read_text())[gpu].values())
        for field, values in CANDIDATES[gpu].items():
            timed = tuple(row["value"] for row in rows if row["setting"] == field)
            assert timed == values or field == "auto_multiply_adds"  # that ends at the first win
