"""The host side of the Vulkan back end: memory, device limits, faults and the choice of device."""

import copy
import functools
import gc
import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import fastq4
from fastq4 import BackendUnavailable, KVCache, llm
from fastq4._backends.gpu import device, schedule, split_rows
from fastq4._backends.gpu.plan import Launch
from fastq4._cli import main
from fastq4.testing import Reference, cases
from support import ROOT
from support.gpus import set_auto_threshold
from support.sampling import EVERYTHING
from support.tiny_models import tiny
from support.vulkan import rig

pytestmark = pytest.mark.vulkan
slow = pytest.mark.slow
exact = Reference(rounds=False)
SOURCES = ROOT / "csrc" / "vulkan"


@pytest.fixture(autouse=True)
def vulkan_by_default():
    with fastq4.options(backend="vulkan"):
        yield


@pytest.fixture
def w(normal):
    return fastq4.quantize(normal(70, 64) / 8)


def check_product(w, batch=1, backend=None):
    x = np.random.default_rng(1).standard_normal((batch, w.shape[1]), dtype="f4")
    with fastq4.profile() as measured:
        y = fastq4.q4_matvec(w, x, precision="float32", backend=backend)
    np.testing.assert_allclose(y, exact.q4_matvec(w, x), atol=2e-5)
    return {kernel.name: kernel for kernel in measured.kernels}


def counter_changes(stand_in, function):
    """The stand-in's counters that change during a call, and by how much."""
    gc.collect()
    before = stand_in.counters()
    function()
    gc.collect()
    changes = {name: count - before[name] for name, count in stand_in.counters().items()}
    return {name: change for name, change in changes.items() if change}


def layer_case():
    return next(case for case in cases() if case.label == "with every option, float32")


@slow
def test_the_committed_spirv_is_what_the_shaders_compile_to(tmp_path):
    subprocess.run([sys.executable, SOURCES / "compile_shaders.py", tmp_path], check=True)
    fresh, committed = (
        {path.name: path.read_bytes() for path in folder.iterdir()}
        for folder in (tmp_path, SOURCES / "spirv")
    )
    stale = [name for name in fresh | committed if fresh.get(name) != committed.get(name)]
    assert fresh and not stale, "run python csrc/vulkan/compile_shaders.py"


@slow
@pytest.mark.parametrize("family", ["navi21", "vega10"])
@pytest.mark.parametrize("quarter", range(4))  # all the formats would take minutes in one process
@pytest.mark.thorough
def test_amds_compiler_keeps_every_kernel_in_registers(family, quarter, run_python):
    """Mesa's driver for AMD can compile shaders without the GPU being present."""
    if not (radv := rig.system_driver("radeon")):
        pytest.skip("Mesa's driver for AMD is missing: see .ci/vulkan-tools.sh")
    formats = fastq4.formats(readable=True)[quarter::4]
    script = f"""
        import os
        from fastq4._core.formats import find_format
        from fastq4._backends.gpu import open_device
        from fastq4._backends.gpu.shaders import Variant

        os.dup2(1, 2)
        shaders = open_device("vulkan").shaders
        for name in {formats}:
            for kernel in "matvec matvec_batch matvec_tiled vecmat vecmat_tiled dequantize".split():
                shaders.pipeline(kernel, Variant(find_format("", name).code, 2, True))
        for dim in (64, 256):
            for kernel in ("attention", "attention_tiled"):
                shaders.pipeline(kernel, Variant(loads_vec4=True, dim=dim, kv_type=1))
    """
    settings = {"RADV_FORCE_FAMILY": family, "RADV_DEBUG": "shaderstats,nocache"}
    printed = run_python(script, VK_ICD_FILENAMES=str(radv), **settings)
    assert re.findall(r"Scratch size: (\d+)", printed) == ["0"] * (6 * len(formats) + 4)


class TestValidation:
    """Checks that the validation layer is active, since the other tests rely on its messages."""

    def test_it_reports_a_missing_barrier(self, stand_in, validated, monkeypatch):
        monkeypatch.setattr(schedule.Schedule, "_is_hazard", lambda *_: False)
        fastq4.compile(lambda x: fastq4.scale(fastq4.scale(x, 2), 3))(np.ones(4))
        assert "SYNC-HAZARD-READ" in validated.messages()

    @slow
    def test_it_reports_a_read_beyond_an_operand(self, bounds_checked, monkeypatch):
        assert fastq4.scale(np.ones(64), 2).sum() == 128 and not bounds_checked.messages()
        add_to = Launch.add_to

        def with_short_input(launch, commands, ranges):
            index, offset, size = ranges[0]
            add_to(launch, commands, [(index, offset, size - 16), *ranges[1:]])

        monkeypatch.setattr(Launch, "add_to", with_short_input)
        fastq4.scale(np.ones(60), 2)
        assert "out of bounds" in bounds_checked.messages()

    def test_it_reports_a_binding_over_the_limit(self, stand_in, validated):
        stand_in.configure(max_range=4096)
        device.open_device("vulkan").memory.max_binding_bytes = 1 << 20
        fastq4.scale(np.ones(2000), 2)
        assert "maxStorageBufferRange" in validated.messages()


class TestMemory:
    @slow
    @pytest.mark.parametrize("kind", [rig.DISCRETE, rig.INTEGRATED])
    def test_a_token_resubmits_one_command_buffer(self, kind, stand_in, tmp_path):
        stand_in.configure(device_type=kind)
        model = llm.load(tiny("llama").write_folder(tmp_path), format="q4_0")
        model.forward([5])
        assert counter_changes(stand_in, lambda: [model.forward([n]) for n in range(3)]) == {
            "submissions": 3
        }

    @pytest.mark.parametrize("format", ["q4_0", pytest.param("f16", marks=slow)])
    @pytest.mark.parametrize("packed", [False, True])
    def test_weights_are_uploaded_once_and_freed_with_their_tensor(
        self, format, packed, stand_in, normal
    ):
        held = [fastq4.quantize(normal(64, 256) / 16, format) for _ in range(2)]
        size, held = held[0].nbytes, [w.pack() for w in held] if packed else held
        check_product(held.pop())
        assert check_product(held[0])["transfer/weights"].bytes == size
        assert counter_changes(stand_in, lambda: check_product(held[0])) == {"submissions": 1}
        assert "transfer/weights" not in check_product(held[0])
        assert counter_changes(stand_in, held.clear) == {"live_allocations": -1}

    @pytest.mark.parametrize("refuses", [False, True])
    def test_shared_memory_is_imported_without_a_copy_if_possible(self, refuses, stand_in, w):
        stand_in.configure(device_type=rig.INTEGRATED, refuses_imports=refuses)
        kernels = {}
        change = counter_changes(stand_in, lambda: kernels.update(check_product(w)))
        assert change.get("imports", 0) == (not refuses) and "copied_bytes" not in change
        assert kernels["transfer/weights"].bytes == w.nbytes * refuses

    @slow
    @pytest.mark.parametrize("kind", [rig.DISCRETE, rig.INTEGRATED])
    def test_a_cache_stays_on_the_device_and_only_changed_rows_are_copied(
        self, kind, stand_in, normal
    ):
        stand_in.configure(device_type=kind, refuses_imports=True)
        held, (q, k, v) = [KVCache(500, 2, 8, "float32")], normal(3, 30, 2, 8)
        step = fastq4.compile(
            lambda cache, q, k, v: fastq4.causal_attention(q, *cache.append(k, v))
        )

        def moved_by_step(cache, i, backend="vulkan"):
            with fastq4.options(backend=backend), fastq4.profile() as measured:
                y = step(cache, q[i : i + 1], k[i : i + 1], v[i : i + 1])
            expected = exact.causal_attention(q[i : i + 1], k[: i + 1], v[: i + 1])
            np.testing.assert_allclose(y, expected, atol=1e-5)
            return sum(each.bytes for each in measured.kernels if each.name.startswith("transfer/"))

        row = k[0].nbytes
        with fastq4.options(backend="cpu"):
            held[0].append(k[:20], v[:20])
        first, usual = moved_by_step(held[0], 20), moved_by_step(held[0], 21)
        assert usual < 7 * row and first == usual + 2 * 20 * row

        held[0].truncate(19)
        k[19:], v[19:] = -k[19:], -v[19:]
        moved_by_step(held[0], 19, "cpu")
        assert moved_by_step(held[0], 20) == usual + 2 * row
        moved_by_step(copy.deepcopy(held[0]), 21, "cpu")
        keys, values = held[0].append(k[21:], v[21:])
        np.testing.assert_array_equal(keys, k)
        with fastq4.profile() as measured:
            y = fastq4.causal_attention(q[-1:], keys[3:], values[3:])
        np.testing.assert_allclose(y, exact.causal_attention(q[-1:], k[3:], v[3:]), atol=1e-5)
        assert next(each for each in measured.kernels if each.name == "transfer/in").bytes == row
        del keys, values
        assert counter_changes(stand_in, held.clear) == {"live_allocations": -2}

    @pytest.mark.parametrize(("carve_out", "local"), [(1 << 20, 3), (2048, 1)])
    def test_an_integrated_gpu_uses_its_local_memory_while_it_has_room(
        self, carve_out, local, stand_in, w
    ):
        """The three buffers are the weights, the scratch, and the one for unused bindings."""
        stand_in.configure(
            device_type=rig.INTEGRATED, refuses_imports=True, carve_out_bytes=carve_out
        )
        assert counter_changes(stand_in, lambda: check_product(w))["local_allocations"] == local

    @slow
    @pytest.mark.parametrize("format", split_rows.HEADER_IS_LAST)
    def test_a_discrete_gpu_gets_codes_apart_from_scales(
        self, format, stand_in, normal, monkeypatch
    ):
        monkeypatch.setattr(split_rows, "_CONVERTED_BYTES", 1000)
        w = fastq4.quantize(normal(9, 768) / 28, format)
        for view in (w, w[3:], w.pack()[2:7]):
            expected = fastq4.dequantize(view, backend="cpu")
            np.testing.assert_allclose(fastq4.dequantize(view), expected, atol=1e-7)
        pipelines = device.open_device("vulkan").shaders._pipelines
        assert [key[1].is_split for key in pipelines] == [True]

    def test_a_mapped_file_is_not_imported(self, stand_in, w, tmp_path):
        stand_in.configure(device_type=rig.INTEGRATED)
        fastq4.save(tmp_path / "w.gguf", {"w": w})
        mapped = fastq4.load(tmp_path / "w.gguf")["w"]
        assert "imports" not in counter_changes(stand_in, lambda: check_product(mapped))

    def test_growing_calls_keep_little_memory_and_seldom_replace_the_scratch(self, stand_in):
        cache, rows = KVCache(200, 1, 256), np.ones((200, 256), "f4")

        def appends():
            for count in range(170, 200):
                cache.reset()
                cache.append(rows[:count], rows[:count])

        tracemalloc.start()
        try:
            assert counter_changes(stand_in, appends)["allocations"] < 10
            assert tracemalloc.get_traced_memory()[0] < 5 * rows.nbytes
        finally:
            tracemalloc.stop()

    def test_many_calls_leak_nothing(self, stand_in):
        stand_in.configure(device_type=rig.INTEGRATED)
        x, dense = np.ones(64, "f4"), np.ones((1, 64), "f4")

        def calls(count):
            for _ in range(count):
                assert fastq4.q4_matvec(dense[:], x) == 64  # a new view each time

        calls(1)
        assert "live_allocations" not in counter_changes(
            stand_in, lambda: calls(5000 if EVERYTHING else 50)
        )
        assert not device.open_device("vulkan").memory._recordings

    def test_direct_calls_that_differ_only_in_a_sign_do_not_share_a_program(self, stand_in):
        assert [np.signbit(fastq4.scale([1], zero))[0] for zero in (0.0, -0.0)] == [False, True]


@slow
class TestLimits:
    @pytest.mark.parametrize("kind", [rig.DISCRETE, rig.INTEGRATED])
    @pytest.mark.parametrize("format", ["q4_0", "affine4", *["q6_k", "i2_s", "f16"] * EVERYTHING])
    def test_tensors_over_the_limits_are_split(self, kind, format, stand_in, normal):
        stand_in.configure(device_type=kind, max_range=1 << 14)
        w = fastq4.quantize(normal(301, 256) / 16, format)
        for batch in (1, 3, 40):
            assert sum(k.calls for k in check_product(w[2:], batch).values()) > 4
            a = normal(batch, 301)
            np.testing.assert_allclose(fastq4.q4_vecmat(a, w), exact.q4_vecmat(a, w), atol=2e-5)
        check_product(w.pack()[17:])
        values, rows = fastq4.dequantize(w, backend="cpu"), np.arange(300, -1, -5)
        np.testing.assert_allclose(fastq4.dequantize(w), values, atol=1e-7)
        np.testing.assert_allclose(fastq4.dequantize(w, rows), values[rows], atol=1e-7)
        for shape in ((30, 10), (2, 150)):  # several experts in a chunk, and a part of one
            stack = fastq4.quantize(values[:300].reshape(*shape, 256), format)
            x, ids = normal(3, 1, 256), np.array([[0, 29], [13, 7], [29, 1]]) % shape[0]
            expected = exact.q4_matvec(stack, x, experts=ids)
            np.testing.assert_allclose(fastq4.q4_matvec(stack, x, experts=ids), expected, atol=2e-5)

    def test_plain_arrays_and_activations_over_the_limits_are_split(self, stand_in, normal):
        stand_in.configure(max_range=1 << 14)
        x, y = normal(2, 70, 192)
        check_product(x[::-1] / 16)
        pairs = [
            (fastq4.geglu(x, y, "silu"), exact.geglu(x, y, "silu")),
            (fastq4.add(x, y), x + y),
            (fastq4.add(x, y[0]), x + y[0]),
            (fastq4.add(x[:, :1], y[0]), x[:, :1] + y[0]),
            (fastq4.add(x[:3, :1, None], y), x[:3, :1, None] + y),  # too large even for one index
            (fastq4.scale(x, 3), 3 * x),
            (fastq4.rms_norm(x, y[0]), exact.rms_norm(x, y[0])),
            (fastq4.quantize_q8(x).values, fastq4.quantize_q8(x, backend="cpu").values),
        ]
        q8, w = fastq4.quantize_q8(x), fastq4.quantize(y[:5] / 16)
        for got, expected in [*pairs, (fastq4.q4_matvec(w, q8), exact.q4_matvec(w, q8))]:
            np.testing.assert_allclose(got, expected, atol=2e-5)

    def test_a_tensor_may_be_larger_than_any_buffer(self, stand_in, normal):
        stand_in.configure(max_allocation=1 << 14)
        check_product(fastq4.quantize(normal(1000, 64) / 8))

    def test_without_subgroup_arithmetic_plain_kernels_run(self, stand_in, w):
        stand_in.configure(has_subgroups=False)
        check_product(w)
        (layer, x), cache = layer_case().call().args, KVCache(19, 2, 32, "float32")
        parts = [fastq4.full_layer(layer, part, cache) for part in (x[:-3], x[-3:])]
        np.testing.assert_allclose(np.vstack(parts), exact.full_layer(layer, x), atol=1e-4)
        modules = {module for module, _ in device.open_device("vulkan").shaders.libraries}
        assert {"matvec_plain", "rms_norm_plain", "attention_plain"} <= modules


class TestSubmissions:
    @pytest.mark.parametrize(
        ("max_work", "submissions"), [(1 << 30, 1), (2 << 20, 2), (3 << 17, 12)]
    )
    def test_work_is_divided_between_launches_and_within_one(
        self, max_work, submissions, stand_in, monkeypatch, normal
    ):
        monkeypatch.setattr(schedule, "_SUBMISSION_WORK", max_work)
        x = normal(1 << 14)  # each launch counts as 2**20 multiply-adds
        compiled = fastq4.compile(lambda x: functools.reduce(fastq4.scale, [2, 4, 8, -1], x))
        change = counter_changes(stand_in, lambda: np.testing.assert_equal(compiled(x), -64 * x))
        assert change["submissions"] == submissions and "repeated_state" not in change
        with fastq4.profile() as measured:
            np.testing.assert_equal(compiled(-x), 64 * x)
        assert [kernel.calls for kernel in measured.kernels if kernel.name == "scale"] == [4]


class TestFaults:
    def test_running_out_of_memory_raises_and_the_gpu_stays_usable(self, stand_in, w):
        device.open_device("vulkan")
        stand_in.configure(memory_bytes=0)
        with pytest.raises(MemoryError, match="q4_matvec: on 'vulkan', the GPU has no room"):
            check_product(w)
        check_product(w, backend="cpu")
        stand_in.configure(memory_bytes=1 << 30)
        check_product(w)

    def test_a_lost_device_raises_and_the_cpu_has_the_whole_cache(self, stand_in, normal):
        cache, (k, v), out = KVCache(4, 1, 8, "float32"), normal(2, 4, 1, 8), np.zeros(3, "f4")
        cache.append(k[:2], v[:2])
        stand_in.configure(loses_device=True)
        with pytest.raises(RuntimeError, match=r"append: on 'vulkan'.*the device was lost"):
            cache.append(k[2:], v[2:])
        stand_in.configure(loses_device=False)
        with pytest.raises(RuntimeError, match="lost; it stays so"):
            fastq4.scale([1, 2, 3], 2, out=out)
        assert not out.any()
        with fastq4.options(backend="cpu"):
            np.testing.assert_array_equal(cache.append(k[2:], v[2:]), (k, v))

    @pytest.mark.parametrize(
        ("fault", "cause"),
        [
            ({"fails_pipelines": True}, "could not compile a kernel"),
            ({"api_minor": 1}, "Stand-in GPU 900 lacks Vulkan 1.2"),
        ],
    )
    def test_a_named_back_end_raises_rather_than_fall_back(
        self, fault, cause, stand_in, w, monkeypatch
    ):
        monkeypatch.setenv("FASTQ4_VULKAN_DEVICE", "stand-in")
        stand_in.configure(**fault)
        with pytest.raises(BackendUnavailable, match=f"cannot run on 'vulkan'.*{cause}"):
            check_product(w)
        check_product(w, backend="cpu")

    def test_without_timestamps_only_profiling_fails(self, stand_in, w):
        stand_in.configure(has_timestamps=False)
        assert fastq4.scale([1], 2) == 2
        with pytest.raises(RuntimeError, match="no timestamps"), fastq4.profile():
            fastq4.scale([1], 2)

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux searches LD_LIBRARY_PATH")
    @pytest.mark.parametrize("cause", ["loader", "driver"])
    def test_the_package_works_with_no_loader_or_driver(self, cause, run_python, tmp_path):
        (tmp_path / "libvulkan.so.1").touch()
        hidden = {"loader": "LD_LIBRARY_PATH", "driver": "VK_ICD_FILENAMES"}[cause]
        script = """
            assert fastq4.scale([1], 2, backend="auto") == 2
            print(fastq4.info()["backends"]["vulkan"])
        """
        printed = run_python(script, **{hidden: str(tmp_path)})
        assert "'available': False" in printed and (cause in printed or "loader" in printed)


class TestChoice:
    @pytest.mark.parametrize("kind", [rig.DISCRETE, rig.INTEGRATED])
    def test_hardware_is_preferred_to_software(self, kind, stand_in, capsys):
        stand_in.configure(device_type=kind)
        assert not counter_changes(stand_in, lambda: main(["info"]))
        printed = capsys.readouterr().out
        assert "vulkan found Stand-in GPU 900\n" in printed and ": llvmpipe" in printed

    def test_discrete_is_preferred_to_integrated_unless_it_lacks_a_feature(
        self, stand_in, monkeypatch
    ):
        native = device._load("vulkan")
        software, discrete = sorted(native.devices(), key=lambda facts: facts["is_discrete"])
        integrated = software | {"name": "larger", "is_hardware": True, "working_set_bytes": 2**50}
        for lacks, expected in (("", 1), ("Vulkan 1.2", 0)):
            listed = [integrated, discrete | {"lacks": lacks}, software]
            monkeypatch.setattr(native, "devices", listed.copy)
            assert device._select("vulkan").number == expected

    def test_the_user_chooses_by_number_or_name(self, stand_in, monkeypatch):
        names = fastq4.info()["backends"]["vulkan"]["devices"]
        choices = {"0": names[0], " 1": names[1], "LLVMpipe": "llvmpipe", "900": "Stand-in"}
        choices |= dict.fromkeys(["9", "radeon"], f"but the devices are 0: {names[0]}; 1: ")
        for choice, expected in choices.items():
            monkeypatch.setenv("FASTQ4_VULKAN_DEVICE", choice)
            device._known.clear()
            assert expected in fastq4.info()["backends"]["vulkan"]["reason"]

    @slow
    @pytest.mark.parametrize(("choice", "backend"), [("stand-in", "vulkan"), ("llvmpipe", "cpu")])
    def test_auto_and_gpu_check_accept_only_hardware(
        self, choice, backend, stand_in, w, monkeypatch, capsys
    ):
        monkeypatch.setenv("FASTQ4_VULKAN_DEVICE", choice)
        set_auto_threshold(monkeypatch, 1)
        assert {kernel.backend for kernel in check_product(w, 1, "auto").values()} == {backend}
        assert main(["gpu-check", "--json", "--probe", "64"]) == (0 if backend == "vulkan" else 2)
        report = json.loads(capsys.readouterr().out)
        assert [probe["matches_cpu"] for probe in report["probes"].values()] == [True] * 4
        assert backend == "vulkan" or "software" in report["reason"]
        stand_in.configure(loses_device=True)
        assert {kernel.backend for kernel in check_product(w, 1, "auto").values()} == {"cpu"}
