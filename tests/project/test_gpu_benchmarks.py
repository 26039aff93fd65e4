"""The benchmark suites on each GPU back end, with small cases in place of the real ones."""

import json
import sys

import pytest

from fastq4.testing import cases
from support import ROOT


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

    def test_the_gpu_suite(self, gpu, bench, monkeypatch):
        torch = pytest.importorskip("torch")
        for name, value in {"ROWS": 64, "COLS": 256, "SUBMISSION_BYTES": 50_000}.items():
            monkeypatch.setattr(f"suites.gpu.{name}", value)
        monkeypatch.setattr("suites.gpu._torch_device", lambda: (torch, "cpu", lambda: None))
        rows = {row["case"]: row for row in bench("gpu", "--backend", gpu)}
        ours, theirs = rows["q4_0 matvec"], rows["PyTorch float16 matvec"]
        assert ours["vs PyTorch"] == pytest.approx(theirs["us"] / ours["us"])
        assert ours["GB/s"] == pytest.approx(64 * 144 / ours["us"] / 1e3)
        assert ("device copy" in rows) == (gpu == "vulkan")
        assert max(row["of limit"] for row in rows.values()) == 1
