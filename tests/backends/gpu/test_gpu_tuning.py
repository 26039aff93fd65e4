"""The tuning file: what it changes, and what happens if it is damaged."""

import dataclasses
import json

import pytest

import fastq4
from fastq4._backends.gpu import open_device, tuning_file
from fastq4._backends.gpu.tuning import CANDIDATES, DEFAULTS

HARDWARE = "Stand-in GPU"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTQ4_TUNING", str(path := tmp_path / "tuning.json"))
    return path


def kernels_of(w, x, backend):
    with fastq4.profile() as measured:
        fastq4.q4_matvec(w, x, backend=backend)
    return {(kernel.backend, kernel.name) for kernel in measured.kernels}


@pytest.mark.parametrize(("name", "kernel"), [(HARDWARE, "small-batch"), ("another", "tiled")])
def test_a_device_uses_only_its_own_entry(name, kernel, file, double, normal):
    file.write_text(json.dumps({"metal": {name: {"max_small_batch": 16}}}))
    double.configure(name=HARDWARE)
    ran = kernels_of(fastq4.quantize(normal(5, 32)), normal(12, 32), "metal")
    assert ("metal", f"matvec/q4_0/{kernel}") in ran


@pytest.mark.parametrize(("name", "backend"), [(HARDWARE, "metal"), ("another", "cpu")])
def test_auto_takes_its_threshold_from_the_file(name, backend, file, double, normal, monkeypatch):
    monkeypatch.setitem(CANDIDATES["metal"], "auto_multiply_adds", (100,))
    file.write_text(json.dumps({"metal": {name: {"auto_multiply_adds": 100}}}))
    double.configure(name=HARDWARE)
    w = fastq4.quantize(normal(4, 32))
    assert {ran_on for ran_on, _ in kernels_of(w, normal(32), "auto")} == {backend}
    assert {ran_on for ran_on, _ in kernels_of(w[1:], normal(32), "auto")} == {"cpu"}


def test_writing_keeps_the_other_devices(monkeypatch, tmp_path):
    monkeypatch.delenv("FASTQ4_TUNING")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    tunings = {
        (backend, name): dataclasses.replace(DEFAULTS[backend], max_small_batch=size)
        for backend, name, size in (("metal", "a", 16), ("vulkan", "a", 24), ("vulkan", "b", 8))
    }
    for key, tuning in tunings.items():
        tuning_file.write(*key, tuning)
    assert tuning_file.read() == tunings
    assert [path.name for path in (tmp_path / "fastq4").iterdir()] == ["tuning.json"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"metal": {', "Expecting"),
        ("[" * 100_000, "recursion|Stack overflow"),
        ('{"metal": []}', "expected a JSON object"),
        ('{"cuda": {}}', "'cuda' is not a GPU back end"),
        ('{"metal": {"a": {"\\u001b": 1}}}', r"no setting '\\x1b'"),
        ('{"metal": {"a": {"matvec_rows": 3}}}', "matvec_rows is 3, but must be one of"),
        ('{"metal": {"a": {"matvec_rows": 4.0}}}', "matvec_rows is 4.0"),
    ],
    ids=range(7),
)
def test_a_damaged_file_warns_and_the_defaults_apply(text, cause, file, double):
    file.write_text(text)
    with pytest.warns(RuntimeWarning, match=f"tuning.json.*({cause}).*delete it"):
        assert open_device("metal").shaders.tuning == DEFAULTS["metal"]
