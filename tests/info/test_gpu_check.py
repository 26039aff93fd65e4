"""The GPU self-check, as `fastq4 gpu-check` reports it."""

import json
import sys

import pytest

import fastq4
from fastq4._cli import main

HARDWARE = "Stand-in GPU"  # a name that the self-check does not take for a software device


class TestGpuCheck:
    def test_an_emulated_device_is_named_and_fails_after_its_probes(self, double, capsys):
        assert main(["gpu-check", "--probe", "70"]) == 2
        printed = capsys.readouterr().out
        assert printed.count("matches the CPU") == 3 and "70 x 70" in printed
        assert (
            "FAIL: fastq4 emulated device is emulated or software" in printed
            and "Remedy" in printed
        )

    @pytest.mark.parametrize(
        ("name", "options", "size", "kernels"),
        [("software", [], 64, 3), ("software", ["--probe", "40"], 40, 8), (HARDWARE, [], 48, 8)],
    )
    def test_only_a_software_device_gets_quick_probes_and_only_by_default(
        self, name, options, size, kernels, double, capsys, monkeypatch
    ):
        monkeypatch.setattr("fastq4._info.gpu_check.HARDWARE_SIZE", 48)
        double.configure(name=name)
        with fastq4.profile() as measured:
            main(["gpu-check", "--json", *options])
        report = json.loads(capsys.readouterr().out)
        assert [probe["matches_cpu"] for probe in report["probes"].values()] == [True] * 3
        names = [k.name for k in measured.kernels if k.backend == "metal"]
        launched = [name for name in names if not name.startswith(("transfer/", "attention/merge"))]
        assert (report["probe_size"], len(launched)) == (size, kernels)

    def test_hardware_passes(self, double, capsys):
        double.configure(name=HARDWARE)
        assert main(["gpu-check", "--probe", "70", "--json", "--backend", "metal"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["verdict"], report["device"]["name"]) == ("PASS", HARDWARE)
        assert report["shaders"]["state"] == "compiled" and report["shaders"]["compile_ms"] > 0
        matmul = report["probes"]["matmul"]
        assert matmul["checksum"] == pytest.approx(matmul["cpu_checksum"], abs=0.01)
        assert matmul["memory_growth_bytes"] >= 2 * 4 * 70 * 70

    @pytest.mark.parametrize("backend", ["cpu", "vulkan" if sys.platform == "darwin" else "metal"])
    def test_other_back_ends_fail_with_a_remedy(self, backend, capsys):
        assert main(["gpu-check", "--backend", backend, "--json"]) == 2
        report = json.loads(capsys.readouterr().out)
        assert (
            report["verdict"] == "FAIL" and backend in report["reason"].lower() and report["remedy"]
        )
