"""Fixtures for the GPU tests: the machine's own devices, and stand-ins for those that it lacks."""

import collections
import dataclasses
import gc
import sys

import pytest

import fastq4
from fastq4._backends.gpu import Unusable, device, tuning
from fastq4._backends.gpu.plan import Launch
from support.metal import rig
from support.sampling import EVERYTHING
from support.systems import ON_WINDOWS
from support.vulkan import bounds
from support.vulkan import rig as vulkan_rig

ON_MAC = sys.platform == "darwin"

# Each format costs a shader compilation, so most tests take only these three, which store their
# scales in different ways: in each block, in a block of several groups, and in separate arrays.
FEW_FORMATS = list(fastq4.formats(readable=True)) if EVERYTHING else ["q4_0", "q4_k", "affine4"]
ALL_FORMATS = [
    pytest.param(name, marks=[] if name in FEW_FORMATS else pytest.mark.slow)
    for name in fastq4.formats(readable=True)
]
# For a test that needs another compilation of each format: plain pytest takes only the first.
SAMPLED_FORMATS = [
    FEW_FORMATS[0],
    *(pytest.param(n, marks=pytest.mark.slow) for n in FEW_FORMATS[1:]),
]

# Devices stay open between tests, so that their kernels are compiled once.
_shared_devices = collections.defaultdict(dict)


def set_auto_threshold(monkeypatch, multiply_adds):
    """Call it before the test first uses "auto"."""
    for backend, default in tuning.DEFAULTS.items():
        lowered = dataclasses.replace(default, auto_multiply_adds=multiply_adds)
        monkeypatch.setitem(tuning.DEFAULTS, backend, lowered)


def break_kernels(monkeypatch, is_broken):
    """Makes a launch run only its first workgroup, if `is_broken(launch)`."""
    add_to = Launch.add_to

    def add(launch, *arguments):
        add_to(launch._replace(workgroups=1) if is_broken(launch) else launch, *arguments)

    monkeypatch.setattr(Launch, "add_to", add)


def pytest_unconfigure():
    vulkan_rig.cleanup()


@pytest.fixture
def double(monkeypatch):
    """The test double of Metal. Configure it before its first use. Misusing it fails the test."""
    if rig.missing():
        pytest.skip(rig.missing())

    def load(name):
        if name != "metal":
            raise Unusable("the Metal double is the only GPU", "none")
        return rig.load()

    monkeypatch.setattr(device, "_load", load)
    monkeypatch.setattr(device, "_known", {})
    rig.load()
    rig.double.reset()
    yield rig.double
    assert rig.double.violations() == []
    rig.double.reset()


@pytest.fixture
def validated(monkeypatch):
    """Starts a new Vulkan instance. Any message from its validation layer fails the test."""
    if vulkan_rig.missing():
        pytest.skip(vulkan_rig.missing())
    for name, value in vulkan_rig.validation.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(device, "_known", own := {})
    yield vulkan_rig.validation
    if own:  # close the devices now, so that the layer checks that too
        own.clear()
        gc.collect()
    messages = vulkan_rig.validation.messages()
    assert not messages, messages


@pytest.fixture
def stand_in(validated, monkeypatch):
    """A driver that poses as a discrete GPU, and runs on lavapipe. Configure it before use."""
    if vulkan_rig.missing(stand_in=True):
        pytest.skip(vulkan_rig.missing(stand_in=True))
    monkeypatch.setenv(
        "VK_ICD_FILENAMES", f"{vulkan_rig.lavapipe()}:{vulkan_rig.stand_in.manifest}"
    )
    monkeypatch.delenv("FASTQ4_VULKAN_DEVICE", raising=False)
    vulkan_rig.stand_in.configure(**vulkan_rig.DEFAULTS)
    return vulkan_rig.stand_in


@pytest.fixture
def bounds_checked(validated, monkeypatch):
    """Makes Vulkan the default back end. A read or write beyond an operand fails the test."""
    for name, value in bounds.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    native = bounds.Isolating(device._load("vulkan"))
    monkeypatch.setenv("FASTQ4_VULKAN_DEVICE", "llvmpipe")
    monkeypatch.setattr(device, "_load", lambda _: native)
    with fastq4.options(backend="vulkan"):
        yield validated
    native.release()


def _make_default(name, request, monkeypatch):
    backend, _, kind = name.partition("-")
    if name == "vulkan" and ON_WINDOWS:
        pass  # the machine's own driver, without the validation layer
    elif backend == "vulkan":
        request.getfixturevalue("stand_in" if kind else "validated")
    elif not ON_MAC:
        request.getfixturevalue("double").configure(reversed_order=kind == "reversed")
    monkeypatch.setattr(device, "_known", _shared_devices[name.removesuffix("-reversed")])
    about = fastq4.info()["backends"][backend]
    if not about["available"]:
        pytest.skip(about["reason"])
    with fastq4.options(backend=backend):
        yield backend


@pytest.fixture
def metal(request, monkeypatch):
    """Makes Metal the default back end."""
    yield from _make_default("metal", request, monkeypatch)


# They are slow because lavapipe compiles each kernel with LLVM.
VULKAN = [
    pytest.param(name, marks=[pytest.mark.vulkan, pytest.mark.slow])
    for name in ([] if ON_MAC else ["vulkan", "vulkan-discrete"])
]
BACKENDS = ["metal", *VULKAN[:1]]  # values for the `gpu` fixture, with one device of each back end


@pytest.fixture(params=["metal", *VULKAN])
def gpu(request, monkeypatch):
    """Runs a test with each GPU as the default back end. Its value is the back end's name."""
    yield from _make_default(request.param, request, monkeypatch)


@pytest.fixture(params=["metal", *["metal-reversed"] * (not ON_MAC), *VULKAN])
def gpu_in_any_order(request, monkeypatch):
    """Like `gpu`, but the Metal emulator also runs its simdgroups in reverse order, because a
    missing barrier changes the result in only one of the two orders."""
    yield from _make_default(request.param, request, monkeypatch)
