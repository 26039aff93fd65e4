"""Fixtures and helpers that the test files share."""

import gc
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastq4
from support.builds import SANITIZED
from support.cross import runner
from support.sampling import is_in_sample

pytest_plugins = ["support.gpus"]

NATIVE = list(fastq4._core.settings._USABLE_ISAS)  # as in info(), which would open the GPU

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


def wants_cross(config):
    """Cross builds take minutes, so they happen only for `-m cross`."""
    return config.getoption("markexpr").startswith("cross")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        emulated = [pytest.param(name, marks=pytest.mark.cross) for name in runner.EMULATED]
        if metafunc.definition.get_closest_marker("native") or not wants_cross(metafunc.config):
            emulated = []
        metafunc.parametrize("isa", NATIVE + emulated, indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_kept(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("isa") in runner.EMULATED:
            format = params.get("format") or getattr(params.get("case"), "format", None)
            is_built = format in (None, *runner.formats(runner.EMULATED[params["isa"]]))
            return is_built and is_in_sample(item.nodeid, one_in=12)
        if "case" in params and "vulkan-discrete" in item.name:
            return is_in_sample(item.nodeid, one_in=3)
        is_generated = "case" in params or "format" in params
        if is_generated and (SANITIZED or params.get("isa") in NATIVE[:-1]):  # the slow ways
            return is_in_sample(item.nodeid, one_in=4)
        return True

    items[:] = filter(is_kept, items)
    for item in items:
        if item.get_closest_marker("cross") and not wants_cross(config):
            reason = runner.missing() or "cross builds take minutes: run pytest -m cross"
            item.add_marker(pytest.mark.skip(reason))


def pytest_collection_finish():
    """Tests of leaks call gc.collect, which would go through every test and PyTorch each time."""
    gc.freeze()


@pytest.fixture
def isa(request, monkeypatch):
    """Each instruction set of this CPU, and with `-m cross` each emulated one."""
    name = request.param
    if name in runner.EMULATED:
        if runner.missing():
            pytest.skip(runner.missing())
        runner.take_over(name, monkeypatch)
    with fastq4.options(isa=name if name in NATIVE else NATIVE[-1]):
        yield name


@pytest.fixture(params=fastq4.formats())
def format(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["in-place", "packed"])
def layout(request):
    """Puts a tensor in the layout under test."""
    return lambda w: w.pack() if request.param else w


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, dtype=np.float32)


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a new process, which must succeed, and returns what it printed."""

    def run(script, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FASTQ4_")}
        done = subprocess.run(
            [sys.executable, "-c", "import numpy as np, fastq4\n" + textwrap.dedent(script)],
            env=environment | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
