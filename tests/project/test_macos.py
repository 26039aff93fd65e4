"""What can be checked elsewhere about a Mac: the tests' setup, and the workflow."""

import shlex
import sys
import warnings
from types import SimpleNamespace

import pytest

from fastq4._cli import gpu_check, main
from support import ROOT, macos


def test_only_the_spurious_warnings_of_matmul_are_ignored_on_a_mac(monkeypatch):
    monkeypatch.setattr(macos, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    macos.pytest_configure(SimpleNamespace(addinivalue_line=lambda _, f: warnings._setoption(f)))
    warnings.warn("divide by zero encountered in matmul", RuntimeWarning, stacklevel=1)
    with pytest.raises(RuntimeWarning):
        warnings.warn("divide by zero encountered in divide", RuntimeWarning, stacklevel=1)


def test_the_workflows_commands_parse_and_write_what_it_uploads(monkeypatch):
    yaml = pytest.importorskip("yaml")
    monkeypatch.syspath_prepend(ROOT / "bench")
    import run

    [job] = yaml.safe_load((ROOT / ".github/workflows/macos.yml").read_text())["jobs"].values()
    commands = [shlex.split(line) for s in job["steps"] for line in s.get("run", "").splitlines()]
    ran, written = [], []
    monkeypatch.setattr(gpu_check, "run", lambda arguments: ran.append(arguments.all) or 0)
    for words in commands:
        if words[-3:-1] == ["|", "tee"]:
            words, written = words[:-3], [*written, words[-1]]
        if words[0] == "fastq4":
            assert main(words[1:]) == 0
        elif words[:2] == ["python", "bench/run.py"]:
            written.append(run.make_parser().parse_intermixed_args(words[2:]).json)
    assert ran == [True] and job["steps"][-1]["with"]["path"].split() == written
