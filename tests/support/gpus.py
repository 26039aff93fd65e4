"""Fixtures for the GPU tests: the machine's own devices, and stand-ins for those that it lacks."""

import collections
import gc
import sys

import pytest

import fastq4
from fastq4._backends.gpu import Unusable, device
from support.metal import rig
from support.vulkan import rig as vulkan_rig

ON_MAC = sys.platform == "darwin"

# Devices stay open between tests, with their compiled kernels.
_shared_devices = collections.defaultdict(dict)


def pytest_unconfigure():
    vulkan_rig.cleanup()


@pytest.fixture
def double(monkeypatch):
    """The Metal double, to configure before its device is first used. Any misuse of it fails."""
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
    """Vulkan starts afresh, and any message from the validation layer fails the test."""
    if vulkan_rig.missing():
        pytest.skip(vulkan_rig.missing())
    for name, value in vulkan_rig.validation.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(device, "_known", own := {})
    yield vulkan_rig.validation
    if own:  # closing a device is checked too
        own.clear()
        gc.collect()
    messages = vulkan_rig.validation.messages()
    assert not messages, messages


@pytest.fixture
def stand_in(validated, monkeypatch):
    """A discrete GPU made of lavapipe, to configure before it is first used."""
    if vulkan_rig.missing(stand_in=True):
        pytest.skip(vulkan_rig.missing(stand_in=True))
    monkeypatch.setenv(
        "VK_ICD_FILENAMES", f"{vulkan_rig.lavapipe()}:{vulkan_rig.stand_in.manifest}"
    )
    monkeypatch.delenv("FASTQ4_VULKAN_DEVICE", raising=False)
    vulkan_rig.stand_in.configure(**vulkan_rig.DEFAULTS)
    return vulkan_rig.stand_in


def _make_default(name, request, monkeypatch):
    backend, _, kind = name.partition("-")
    if backend == "vulkan":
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
    """Makes Metal the default."""
    yield from _make_default("metal", request, monkeypatch)


# lavapipe takes a part of a second to compile each kernel.
_VULKAN = [
    pytest.param(name, marks=[pytest.mark.vulkan, pytest.mark.slow])
    for name in ([] if ON_MAC else ["vulkan", "vulkan-discrete"])
]


@pytest.fixture(params=["metal", *_VULKAN])
def gpu(request, monkeypatch):
    """Makes each GPU back end the default in turn, and gives its name."""
    yield from _make_default(request.param, request, monkeypatch)


@pytest.fixture(params=["metal", *["metal-reversed"] * (not ON_MAC), *_VULKAN])
def gpu_in_any_order(request, monkeypatch):
    """The same. A missing barrier shows in only one order of the Metal emulator's SIMD groups."""
    yield from _make_default(request.param, request, monkeypatch)
