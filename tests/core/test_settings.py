"""`options`, `configure`, the environment, `info`, `profile` and the command line."""

import json
import os
import threading

import numpy as np
import pytest

import fastq4
from fastq4 import _fastq4
from fastq4._cli import main

W, X = fastq4.quantize(np.ones((32, 64))), np.ones(64, "f4")


def test_each_level_overrides_the_one_before(run_python):
    script = """
        def show(): print(fastq4.info()["threads"], fastq4.info()["isa"])
        show()
        fastq4.configure(threads=5)
        show()
        with fastq4.options(threads=7):
            fastq4.configure(threads=6)
            with fastq4.options(backend="metal"):
                show()
                fastq4.scale([1], 2, backend="cpu")
        show()
        fastq4.configure(threads=None)
        show()
    """
    printed = run_python(script, FASTQ4_THREADS="3", FASTQ4_ISA="scalar")
    assert printed.splitlines() == [f"{threads} scalar" for threads in (3, 5, 7, 6, 3)]


@pytest.mark.parametrize("variable", ["FASTQ4_THREADS", "FASTQ4_ISA", "FASTQ4_BACKEND"])
def test_a_bad_variable_is_named(variable, run_python):
    script = (
        "from fastq4._cli import main; import sys; sys.stderr = sys.stdout; print(main(['info']))"
    )
    message, code = run_python(script, **{variable: "many"}).splitlines()
    assert variable in message and "many" in message and code == "1"


def test_options_are_local_to_a_thread_and_end_with_their_block():
    before, seen = fastq4.info(), []
    with pytest.raises(KeyError), fastq4.options(threads=11):
        thread = threading.Thread(target=lambda: seen.append(fastq4.info()))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [before] == [fastq4.info()]


def test_options_may_end_out_of_order():
    before = fastq4.info()
    first, second = fastq4.options(threads=7), fastq4.options(threads=9)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert fastq4.info()["threads"] == 9
    second.__exit__(None, None, None)
    assert fastq4.info() == before


@pytest.mark.parametrize(
    "bad",
    [{"threads": 0}, {"threads": 10**6}, {"isa": "sse9"}, {"strategy": "x"}, {"backend": "cuda"}],
)
def test_bad_settings_change_nothing(bad):
    before = fastq4.info()
    with pytest.raises(ValueError, match=next(iter(bad))):
        fastq4.configure(**{"threads": 9} | bad)
    with pytest.raises(ValueError, match=next(iter(bad))), fastq4.options(**bad):
        pass
    assert fastq4.info() == before


def test_an_instruction_set_that_is_missing_raises():
    missing = "avx2" if "avx2" not in fastq4.info()["isas"] else "neon"
    with pytest.raises(ValueError, match=f"{missing}.*usable here: scalar"):
        fastq4.configure(isa=missing)


def test_a_named_backend_never_falls_back():
    for name, backend in fastq4.info()["backends"].items():
        if not backend["available"]:
            with pytest.raises(fastq4.BackendUnavailable, match=backend["reason"]):
                fastq4.q4_matvec(W, X, backend=name)
            with pytest.raises(fastq4.BackendUnavailable), fastq4.options(backend=name):
                fastq4.q4_matvec(W, X)
    assert (fastq4.q4_matvec(W, X, backend="auto") == 64).all()


def test_info_command(capsys):
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= fastq4.info().items()
    assert main(["info"]) == 0
    assert fastq4.info()["isa"] in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
class TestDefaultThreads:
    def test_affinity_mask(self, run_python):
        script = """
            import os
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            print(fastq4.info()["threads"])
        """
        assert run_python(script) == "1"

    def test_one_pinned_caller_does_not_narrow_the_pool(self, run_python):
        script = """
            import os, threading, time
            cpus = os.sched_getaffinity(0)
            def first_call():
                os.sched_setaffinity(0, [min(cpus)])
                with fastq4.options(threads=2):
                    fastq4.quantize(np.ones((4096, 1024), "f4"))
                print(fastq4.info()["threads"])
            thread = threading.Thread(target=first_call)
            thread.start(), thread.join(), time.sleep(0.3)
            print(all(os.sched_getaffinity(int(t)) == cpus for t in os.listdir("/proc/self/task")))
        """
        assert run_python(script).split() == [str(_fastq4.usable_cpus("")), "True"]

    @pytest.mark.parametrize(
        ("files", "limit"),
        [
            ({}, None),
            ({"cgroup": "0::/\n", "cpu.max": "max 100000"}, None),
            ({"cgroup": "0::/not/mounted\n", "cpu.max": "50000 100000"}, 1),
            ({"cgroup": "0::/a/b\n", "a/cpu.max": "100000 100000", "a/b/cpu.max": "max 1"}, 1),
            ({"cgroup": "0::/\n", "cpu.max": "150000 100000"}, 2),
            (
                {
                    "cgroup": "3:cpu,cpuacct:/a\n",
                    "cpu/a/cpu.cfs_quota_us": "9",
                    "cpu/a/cpu.cfs_period_us": "9",
                },
                1,
            ),
            (
                {"cgroup": "3:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"},
                None,
            ),
        ],
    )
    def test_container_quota(self, files, limit, tmp_path):
        paths = {
            ("proc/self/" if n == "cgroup" else "sys/fs/cgroup/") + n: t for n, t in files.items()
        }
        cpus = len(os.sched_getaffinity(0))
        assert self.count(tmp_path, paths) == min(cpus, limit or cpus)

    def test_efficiency_cores(self, tmp_path):
        first, *rest = sorted(os.sched_getaffinity(0))
        atoms = "sys/devices/cpu_atom/cpus"
        assert self.count(tmp_path / "intel", {atoms: f"{first + 1}-8000,8100"}) == 1
        assert self.count(tmp_path / "all slow", {atoms: "0-8000"}) == 1 + len(rest)
        capacity = "sys/devices/system/cpu/cpu{}/cpu_capacity".format
        files = {capacity(first): "1024"} | {capacity(cpu): "400" for cpu in rest}
        assert self.count(tmp_path / "arm", files) == 1

    def count(self, root, files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return _fastq4.usable_cpus(str(root))


def test_profile_reports_each_kernel_inside_programs_too(isa):
    compiled = fastq4.compile(lambda x: fastq4.rms_norm(W @ x))
    with fastq4.profile() as outer:
        with fastq4.profile() as inner:
            compiled(X), compiled(X)
        fastq4.q4_matvec(W, X)
    fastq4.q4_matvec(W, X)
    matvec = f"matvec/q4_0/in-place/weight-parallel/{isa}"
    assert {k.name: k.calls for k in inner.kernels} == {matvec: 2, f"rms_norm/{isa}": 2}
    kernel = next(k for k in outer.kernels if k.name == matvec)
    assert (kernel.backend, kernel.calls, kernel.bytes) == ("cpu", 3, W.nbytes + 4 * (64 + 32))
    assert 0 < kernel.median_ns <= kernel.total_ns < 10**10
    assert matvec in str(outer) and "median" in str(outer)


def test_each_strategy_is_a_kernel_of_its_own(layout):
    strategies = ["activation-parallel", "weight-parallel", "no-parallel"]
    with fastq4.profile() as measured:
        for strategy in ["auto", *strategies]:
            with fastq4.options(strategy=strategy):
                fastq4.q4_matvec(layout(W), np.ones((40, 64)))
    assert {k.name.split("/")[3] for k in measured.kernels} == {"tiled", *strategies}
