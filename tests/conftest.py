"""Fixtures that the test files share, the choice of tests for slow targets, and the summary."""

import collections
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
from support.sampling import (
    EVERYTHING,
    cover,
    is_in_main_format,
    is_quick_to_encode,
    parameter_features,
)

pytest_plugins = ["support.gpus", "support.macos"]

os.environ["FASTQ4_TUNING"] = os.devnull  # the tests expect the default kernel shapes

# From slowest to fastest. info() has the same list, but would load the GPU driver.
NATIVE = list(fastq4._core.settings._USABLE_ISAS)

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


def pytest_terminal_summary(terminalreporter):
    """Prints a line for each reason to skip. pytest's own -rs has one for each place."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason}", yellow=True)


def wants_cross(config):
    """Cross builds take minutes, so they happen only if the -m expression starts with "cross"."""
    return config.getoption("markexpr").startswith("cross")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        emulated = runner.EMULATED if wants_cross(metafunc.config) else []
        marked = [pytest.param(name, marks=pytest.mark.cross) for name in emulated]
        metafunc.parametrize("isa", NATIVE + marked, indirect=True)


def features_of(test):
    return parameter_features({k: v for k, v in test.callspec.params.items() if k != "isa"}) | {
        "any"
    }


def emulated_sample_of(tests, isa):
    """The emulated sets of one architecture share a sample between them."""
    name, family = tests[0].originalname, runner.ARM if isa in runner.ARM else runner.SIMDE
    if tests[0].get_closest_marker("heavy"):
        return cover(tests, lambda _: {"any"}, f"{name} {isa}")
    tests = [test for test in tests if is_quick_to_encode(test.callspec.params.get("case"))]
    sample = cover(tests, features_of, name)
    if len(sample) <= len(family) or tests[0].get_closest_marker("every_set"):
        return sample
    return sample[family.index(isa) :: len(family)]


def sample_of(tests, isa):
    """Which of a function's tests run on an instruction set. `isa` is None if it takes none."""
    if isa in runner.EMULATED:
        return emulated_sample_of(tests, isa)
    if not tests[0].callspec.params.keys() & {"case", "format", "writable_format"}:
        return tests
    sample = cover(tests, features_of, f"{tests[0].originalname} {isa}")
    if SANITIZED or isa not in (None, NATIVE[-1]):
        return sample
    return sample + [test for test in tests if is_in_main_format(test.callspec.params)]


def keep_sample(items):
    groups = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            groups[item.nodeid.partition("[")[0], item.callspec.params.get("isa")].append(item)
    dropped = set()
    for (_, isa), tests in groups.items():
        dropped |= set(tests) - set(sample_of(tests, isa))
        # The discrete GPU runs the same shaders on the same driver as the other Vulkan device.
        discrete = [t for t in tests if "vulkan-discrete" in t.name and "case" in t.callspec.params]
        dropped |= set(discrete) - set(discrete[::3])
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(trylast=True)  # so that it samples the tests that -m and -k have selected
def pytest_collection_modifyitems(config, items):
    if not EVERYTHING:
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
        keep_sample(items)
    for item in items:
        if item.get_closest_marker("cross") and not wants_cross(config):
            reason = runner.missing() or "cross builds take minutes: run pytest -m cross"
            item.add_marker(pytest.mark.skip(reason))


def pytest_collection_finish():
    """Leak tests call gc.collect, which without this would scan every test and all of PyTorch."""
    gc.freeze()


@pytest.fixture
def isa(request, monkeypatch):
    """Runs a test on each instruction set of this CPU, and with `-m cross` on each emulated one.

    Its value is the name of the set.
    """
    name = request.param
    with fastq4.options(isa=name if name in NATIVE else NATIVE[-1]):
        if name in runner.EMULATED:
            if runner.missing():
                pytest.skip(runner.missing())
            runner.take_over(name, monkeypatch)
        yield name.partition("@")[0]


@pytest.fixture(params=fastq4.formats(readable=True))
def format(request):
    return request.param


@pytest.fixture(params=fastq4.formats())
def writable_format(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["in-place", "packed"])
def layout(request):
    """A function that puts a tensor in the layout under test."""
    return lambda w: w.pack() if request.param else w


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    """A function from a shape to seeded, normally distributed float32 values."""
    return lambda *shape: rng.standard_normal(shape, dtype=np.float32)


@pytest.fixture
def run_python(tmp_path):
    """A function that runs a script in a new process, and returns its output. It must succeed."""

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
