"""The GPU self-check, as `fastq4 gpu-check` reports it."""

import json
import sys

import pytest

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
