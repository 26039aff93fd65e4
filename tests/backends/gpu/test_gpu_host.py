"""The host side of the Metal back end, and what both GPUs share: memory, limits, faults."""

import gc
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import fastq4
from fastq4 import BackendUnavailable, KVCache, llm
from fastq4._backends.gpu import device, forks, open_device
from fastq4._cli import main
from fastq4._info import gpu_check as probes
from fastq4.testing import Reference, cases
from support.gpus import ON_MAC, break_kernels, set_auto_threshold
from support.sampling import EVERYTHING
from support.systems import needs_fork
from support.tiny_models import tiny

exact = Reference(rounds=False)
HARDWARE = "Stand-in GPU"


@pytest.fixture
def w(normal):
    return fastq4.quantize(normal(70, 64) / 8)


def check_product(w, batch=1, backend="metal"):
    x = np.random.default_rng(1).standard_normal((batch, w.shape[1]), dtype="f4")
    with fastq4.profile() as measured:
        y = fastq4.q4_matvec(w, x, precision="float32", backend=backend)
    np.testing.assert_allclose(y, exact.q4_matvec(w, x), atol=2e-5)
    return measured.kernels


def counter_changes(double, function):
    """How much each of the double's counters changes during a call."""
    gc.collect()
    before = double.counters()
    function()
    gc.collect()
    return {name: count - before[name] for name, count in double.counters().items()}


def layer_case():
    return next(case for case in cases() if case.label == "with every option, float32")


@pytest.mark.parametrize("what", ["q4_matvec_pair", "multi_layer_ffn", "full_layer", "token"])
def test_a_repeated_program_submits_one_command_buffer_and_allocates_nothing(
    what, double, normal, tmp_path
):
    with fastq4.options(backend="metal"):
        if what == "token":
            model = llm.load(tiny("llama").write_folder(tmp_path), format="q4_0")
            call = lambda: model.forward([5])  # noqa: E731
        elif what == "multi_layer_ffn":
            layers = [[fastq4.quantize(normal(64, 64)).pack() for _ in range(3)] for _ in range(9)]
            call = lambda: fastq4.multi_layer_ffn(layers, np.zeros(64))  # noqa: E731
        else:
            call = next(case for case in cases() if case.operation == what).call()
        call()
        change = counter_changes(double, call)
    assert change.pop("command_buffers") == 1 and change.pop("dispatches") >= 1
    del change["threads"], change["barriers"], change["state_changes"]
    assert not any(change.values()), change


@pytest.mark.parametrize("packed", [False, True])
def test_weights_are_bound_once_without_a_copy_and_freed_with_their_tensor(
    packed, double, w, normal
):
    check_product(w)
    held = [fastq4.quantize(normal(70, 64) / 8)]
    held[0] = held[0].pack() if packed else held[0]
    change = counter_changes(double, lambda: [check_product(held[0]) for _ in range(3)])
    assert change["no_copy_buffers_made"] == change["live_buffers"] == 1
    assert counter_changes(double, held.clear)["live_buffers"] == -1


def test_an_expert_of_a_packed_stack_is_unpacked_once(double, normal):
    stack = fastq4.quantize(normal(3, 20, 64) / 8).pack()
    for expert in (0, 1):
        check_product(stack[expert])
    assert (
        counter_changes(double, lambda: [check_product(w) for w in stack[:2]])["buffers_made"] == 0
    )


def test_many_calls_leak_nothing(double, w):
    x, dense = np.ones(64, "f4"), np.ones((1, 64), "f4")

    def calls(count):
        for _ in range(count):
            fastq4.q4_matvec(dense[:], x, backend="metal")  # a new view each time

    calls(1)
    change = counter_changes(double, lambda: calls(100_000 if EVERYTHING else 1000))
    assert change["live_objects"] == change["live_buffers"] == 0
    assert len(open_device("metal").memory._per_array) == 0


def test_a_device_that_refuses_no_copy_buffers_gets_copies(double, w, normal):
    double.configure(refuses_no_copy=True)
    check_product(w)
    assert counter_changes(double, lambda: check_product(w))["buffers_made"] == 0
    dense = normal(5, 64) / 8
    for _ in range(2):
        check_product(dense)
        dense *= -1
    (layer, x), cache = layer_case().call().args, KVCache(19, 2, 32, "float32")
    parts = [fastq4.full_layer(layer, part, cache, backend="metal") for part in (x[:9], x[9:])]
    np.testing.assert_allclose(np.vstack(parts), exact.full_layer(layer, x), atol=1e-4)


def test_the_device_list_is_used_when_there_is_no_default_device(double, w):
    double.configure(default_device=False)
    assert fastq4.info()["backends"]["metal"]["available"]
    check_product(w)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"default_device": False, "listed_device": False}, "no device"),
        ({"fails_compile": True}, "shaders did not compile"),
        ({"fails_pipeline": True}, "did not compile for this device"),
    ],
)
def test_a_named_back_end_raises_rather_than_fall_back(fault, cause, double, w, capsys):
    double.configure(**fault)
    with pytest.raises(BackendUnavailable, match=f"q4_matvec: cannot run on 'metal'.*{cause}"):
        check_product(w)
    check_product(w, backend="cpu")
    assert main(["gpu-check", "--json", "--probe", "8", "--backend", "metal"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert report["verdict"] == "FAIL" and cause in report["reason"] and report["remedy"]
    assert report["shaders"]["state"] == ("failed" if "compile" in cause else "not compiled")


def test_a_failed_command_buffer_raises_and_changes_nothing(double):
    (layer, x), cache = layer_case().call().args, KVCache(19, 2, 32, "float32")
    out = np.full_like(x, 7)
    double.configure(fails_commands=True)
    with pytest.raises(RuntimeError, match="full_layer: on 'metal', the command buffer failed"):
        fastq4.full_layer(layer, x, cache, out=out, backend="metal")
    assert cache.position == 0 and (out == 7).all()
    double.configure(fails_commands=False)
    y = fastq4.full_layer(layer, x, cache, backend="metal")
    np.testing.assert_allclose(y, exact.full_layer(layer, x), atol=1e-4)


@pytest.mark.parametrize(
    ("limits", "variant"),
    [
        ({}, "tiled"),
        ({"max_threads": 96}, "small-batch"),
        ({"max_threads": 40}, "small-batch"),
        ({"max_threads": 7}, "small-batch"),
        ({"simd_width": 64}, "small-batch"),
        ({"simd_groups": False}, "small-batch"),
    ],
    ids=str,
)
def test_the_choice_of_kernel_respects_the_devices_limits(limits, variant, double, w):
    double.configure(**limits)
    assert f"matvec/q4_0/{variant}" in [kernel.name for kernel in check_product(w, batch=20)]
    check_product(w)
    with fastq4.options(backend="metal"):
        layer_case().verify(layer_case().call())


def test_weights_over_the_limit_are_split_and_a_lack_of_memory_raises(double, w, normal):
    double.configure(max_buffer_bytes=1 << 16)
    check_product(w)
    large = fastq4.quantize(normal(2000, 64) / 8)
    for batch in (1, 3):
        check_product(large, batch)
    a, rows = normal(2000) / 8, [1999, 0, 1000]
    with fastq4.options(backend="metal"):
        np.testing.assert_allclose(a @ large, exact.q4_vecmat(a, large), atol=2e-5)
        np.testing.assert_array_equal(fastq4.dequantize(large, rows), exact.dequantize(large, rows))
    double.configure(memory_bytes=0)
    with pytest.raises(MemoryError, match="no room"):
        check_product(w, batch=300)


def test_the_profile_lists_kernels_and_transfers_separately(gpu, w):
    assert "transfer/weights" in [kernel.name for kernel in check_product(w, backend=gpu)]
    kernels = {kernel.name: kernel for kernel in check_product(w, backend=gpu)}
    assert set(kernels) == {"transfer/in", "matvec/q4_0/one-vector", "transfer/out"}
    assert all(k.backend == gpu and k.calls == 1 and k.median_ns > 0 for k in kernels.values())
    assert (kernels["transfer/in"].bytes, kernels["transfer/out"].bytes) == (4 * 64, 4 * 70)
    assert kernels["matvec/q4_0/one-vector"].bytes == w.nbytes + 4 * (64 + 70)


def test_several_threads_can_share_a_gpu(gpu, w):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda batch: check_product(w, batch, gpu), [1, 3, 12] * 8))


@needs_fork
def test_a_forked_child_gets_a_clear_error_and_keeps_the_cpu(gpu, w):
    check_product(w, backend=gpu)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        child = os.fork()
    if child == 0:
        status = 1
        try:
            with pytest.raises(BackendUnavailable, match=r"forked.*spawn"):
                fastq4.scale([1], 2)
            status = int(fastq4.scale([1], 2, backend="cpu")[0] != 2)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    check_product(w, backend=gpu)


@pytest.mark.parametrize(("flags", "is_forked"), [(0x4010, False), (0x0010, True)])
def test_macos_does_not_load_metal_in_a_child_whose_parent_never_did(flags, is_forked, monkeypatch):
    def proc_pidinfo(pid, flavor, argument, info, size):
        info[forks.FLAGS_WORD] = flags
        return size

    monkeypatch.setattr(forks, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(proc_pidinfo=proc_pidinfo))
    monkeypatch.setattr(device, "_known", {})
    assert ("forked" in fastq4.info()["backends"]["metal"]["reason"]) == is_forked


if ON_MAC:

    def test_a_child_that_imports_fastq4_after_the_fork_gets_a_clear_error():
        script = "import os; os.wait() if os.fork() else print(__import__('fastq4').info())"
        assert "was forked" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_an_operation_in_a_program_can_name_its_back_end(metal):
    def function(x):
        return fastq4.scale(x, 2, backend="metal")

    with fastq4.options(backend="cpu"), fastq4.profile() as measured:
        assert fastq4.compile(function)([1.0]) == 2
    assert {kernel.backend for kernel in measured.kernels} == {"metal"}
    with pytest.raises(ValueError, match="names 'metal'"):
        fastq4.compile(function, backend="cpu")([1.0])
    with pytest.raises(ValueError, match="cannot also run on 'metal'"):
        fastq4.compile(lambda x: fastq4.add(function(x), x, backend="cpu"))([1.0])


class TestAuto:
    @pytest.fixture(autouse=True)
    def low_threshold(self, monkeypatch, w):
        set_auto_threshold(monkeypatch, 2 * 70 * 64)

    def backends(self, w, batch):
        return {kernel.backend for kernel in check_product(w, batch, "auto")}

    def test_large_work_goes_to_hardware_and_small_work_opens_no_device(self, double, w, normal):
        double.configure(name=HARDWARE)
        assert not any(counter_changes(double, lambda: check_product(w, 1, "auto")).values())
        assert self.backends(w, 2) == {"metal"} and self.backends(w, 1) == {"cpu"}
        with fastq4.profile() as measured:
            fastq4.matmul(normal(60, 60), normal(60, 60), backend="auto")
        assert {kernel.backend for kernel in measured.kernels} == {"metal"}

    @pytest.mark.parametrize(
        "fault",
        [{"name": "Software Renderer"}, {"fails_compile": True}, {"fails_commands": True}],
        ids=str,
    )
    def test_a_device_that_fails_the_self_check_is_not_used(self, fault, double, w):
        double.configure(**{"name": HARDWARE} | fault)
        assert self.backends(w, 2) == {"cpu"}

    def test_a_device_that_gives_wrong_results_is_not_used(self, double, w, monkeypatch):
        double.configure(name=HARDWARE)
        break_kernels(monkeypatch, lambda launch: "/f32/" in launch.name)
        assert self.backends(w, 2) == {"cpu"}
        assert "differ from the CPU's in: matmul" in probes.check("metal", 96)["reason"]

    def test_each_variant_is_checked_once_and_only_a_wrong_one_is_avoided(
        self, double, w, monkeypatch
    ):
        double.configure(name=HARDWARE)
        break_kernels(monkeypatch, lambda launch: "/q4_k/" in launch.name)
        wrong = fastq4.quantize(np.tile(fastq4.dequantize(w), 8) / 3, "q4_k")
        for tensor, backend, submissions in ((w, "metal", 1), (wrong, "cpu", 0), (w, "metal", 1)):
            assert self.backends(tensor, 2) == {backend}
            double.reset()
            fastq4.q4_matvec(tensor, np.ones((2, tensor.shape[1])), backend="auto")
            assert double.counters()["command_buffers"] == submissions

    def test_a_failed_compile_is_not_tried_again(self, double, w):
        double.configure(name=HARDWARE)
        assert self.backends(w, 2) == {"metal"}
        double.configure(fails_compile=True)
        assert self.backends(fastq4.quantize(w, "q4_1"), 2) == {"cpu"}
        double.configure(fails_compile=False)
        assert self.backends(w, 2) == {"cpu"}

    @pytest.mark.parametrize(("name", "backend"), [(HARDWARE, "metal"), ("software", "cpu")])
    def test_a_model_is_packed_only_if_it_stays_on_the_cpu(self, name, backend, double, tmp_path):
        double.configure(name=name)
        model = llm.load(tiny("llama").write_folder(tmp_path), format="q4_0", backend="auto")
        assert model._decoder.layers[0].q.is_packed == (backend == "cpu")
        with fastq4.profile() as measured:
            model.forward([5])
        assert {kernel.backend for kernel in measured.kernels} == {backend}

    def test_work_that_fails_on_the_gpu_falls_back_to_the_cpu(self, double, w):
        double.configure(name=HARDWARE)
        assert self.backends(w, 2) == {"metal"}
        double.configure(fails_commands=True)
        assert self.backends(w, 2) == {"cpu"}
