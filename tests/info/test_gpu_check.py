"""The GPU self-check, as `fastq4 gpu-check` reports it."""

import json
import sys

import numpy as np
import pytest

import fastq4
from fastq4._backends.gpu import open_device, program
from fastq4._cli import main
from fastq4._core.formats import BY_CODE
from fastq4._info import gpu_check, gpu_probes
from support.gpus import VULKAN, break_kernels
from support.kernels import gpu_kernels
from support.sampling import EVERYTHING

HARDWARE = "Stand-in GPU"  # a name that the self-check does not take for a software device


class TestGpuCheck:
    def test_an_emulated_device_is_named_and_fails_after_its_probes(self, double, capsys):
        assert main(["gpu-check", "--probe", "70"]) == 2
        printed = capsys.readouterr().out
        assert printed.count("matches the CPU") == 4 and "70 x 70" in printed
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
        assert [probe["matches_cpu"] for probe in report["probes"].values()] == [True] * 4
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

    def test_a_driver_that_flushes_subnormal_scales_fails(self, double, capsys, monkeypatch):
        def flushing(w, x, *, backend, **keywords):
            blocks = w.data.reshape(-1, 18).copy()
            if backend != "cpu":
                blocks[np.abs(blocks[:, :2].copy().view("f2")[:, 0]) < 2.0**-14, :2] = 0
            flushed = fastq4.QTensor.from_buffer(blocks, "q4_0", w.shape)
            return fastq4.q4_matvec(flushed, x, backend=backend, **keywords)

        monkeypatch.setattr(gpu_check, "q4_matvec", flushing)
        assert main(["gpu-check", "--probe", "8"]) == 2
        assert "differ from the CPU's in: subnormal\n" in capsys.readouterr().out

    def test_all_names_the_variants_that_differ(self, double, capsys, monkeypatch):
        def some_variants(device):
            chosen = {("matvec", "q4_0", 2), ("matvec", "q4_k", 4), ("scale", "q4_0", 0)}
            variants = gpu_probes.all_variants(device)
            return [
                (k, v) for k, v in variants if (k, BY_CODE[v.format].name, v.alignment) in chosen
            ]

        double.configure(name=HARDWARE)
        break_kernels(monkeypatch, lambda launch: "/q4_k/" in launch.name)
        monkeypatch.setattr(gpu_check, "all_variants", some_variants)
        assert main(["gpu-check", "--all", "--probe", "8"]) == 2
        printed = capsys.readouterr().out
        assert "2 of 3 match the CPU" in printed and printed.count("FAILS") == 1
        assert "matvec(q4_k, alignment=4): differs from the CPU by" in printed


def sample(variants):
    """Each compile takes about a second, so this keeps few formats and one head size."""
    names = {"q4_0", "q6_k", "f16", "iq2_xxs"} if EVERYTHING else {"q4_0"}
    return [
        (kernel, variant)
        for kernel, variant in variants
        if BY_CODE[variant.format].name in names
        and variant.alignment in (0, 2)
        and variant.dim in (0, 32)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["metal", *VULKAN[: 2 * EVERYTHING]], indirect=True)
def test_each_variant_has_a_probe_that_launches_it_and_passes(gpu, monkeypatch):
    device, launched, run = open_device(gpu), set(), program.Recording.run

    def watched(recording, *arguments):
        launched.update(recording.variants)
        return run(recording, *arguments)

    monkeypatch.setattr(program.Recording, "run", watched)
    variants = gpu_probes.all_variants(device)
    assert {kernel for kernel, _ in variants} == set(gpu_kernels(gpu))
    for variant in sample(variants):
        if device.shaders.tiled_pipeline(*variant):
            launched.clear()
            assert gpu_check._kernel_error(device, variant) <= gpu_check.TOLERANCE, variant
            assert variant in launched and launched <= set(variants), (variant, launched)
