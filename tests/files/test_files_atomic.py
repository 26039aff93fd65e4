"""Killed and concurrent saves: no partial files pile up, and no running save is disturbed."""

import errno
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import fastq4
from fastq4._files import atomic, temporary
from support.systems import ON_WINDOWS, except_on_windows

needs_flock = except_on_windows("on Windows, an open file needs no lock")

KILLED_SAVE = """
import os, sys, numpy, fastq4
if sys.argv[1] == "named":
    vars(os).pop("O_TMPFILE", None)
os.fsync = lambda descriptor: os._exit(9)
fastq4.save(sys.argv[2], {"w": numpy.ones(1000)})
"""


def fail_with(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def named(monkeypatch):
    """As on macOS, or a network disk."""
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.mark.parametrize("kind", ["unnamed", "named"])
def test_a_killed_save_leaves_nothing_after_the_next_one(kind, tmp_path):
    if kind == "unnamed":
        (probe := temporary.create_unnamed(tmp_path, None)) or pytest.skip("needs O_TMPFILE")
        probe.close()
    kept = ["m.gguf", ".m.gguf.0123456789ab.tmp", "notes.tmp"]
    for name in kept:
        (tmp_path / name).write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", KILLED_SAVE, kind, tmp_path / "m.gguf"])
    assert done.returncode == 9 and (tmp_path / "m.gguf").read_bytes() == b"old"
    assert len(os.listdir(tmp_path)) == len(kept) + (kind == "named")
    if ON_WINDOWS:  # where a closed file may be one that its writer is about to rename
        for name in os.listdir(tmp_path):
            os.utime(tmp_path / name, (time.time() - 61,) * 2)
    fastq4.save(tmp_path / "other.gguf", {})
    assert sorted(os.listdir(tmp_path)) == sorted([*kept, "other.gguf"])


@pytest.mark.parametrize("has_locks", [True, pytest.param(False, marks=needs_flock)])
def test_a_running_save_survives_another(has_locks, named, tmp_path, monkeypatch):
    if not has_locks:
        monkeypatch.setattr("fcntl.flock", fail_with(errno.ENOLCK))
    with atomic.atomic_write(tmp_path / "m.gguf") as stream:
        stream.write(b"first")
        monkeypatch.setattr(temporary, "_RENAMING_SECONDS", -9)
        fastq4.save(tmp_path / "m.gguf", {})
    assert (tmp_path / "m.gguf").read_bytes() == b"first" and os.listdir(tmp_path) == ["m.gguf"]


@needs_flock
def test_a_save_survives_a_cleanup_just_before_it_takes_its_lock(named, tmp_path, monkeypatch):
    import fcntl

    def clean_up_then_lock(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        temporary.delete_abandoned(tmp_path)
        assert os.listdir(tmp_path) == []
        flock(*arguments)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", clean_up_then_lock)
    fastq4.save(tmp_path / "m.gguf", {"w": np.ones(3)})
    assert fastq4.load(tmp_path / "m.gguf")["w"].sum() == 3 and os.listdir(tmp_path) == ["m.gguf"]


def test_a_file_from_another_host_is_deleted_only_when_it_is_old(tmp_path):
    partial = tmp_path / ".m.gguf.fastq4-00000000-0123456789ab.tmp"
    partial.touch()
    fastq4.save(tmp_path / "m.gguf", {})
    assert partial.exists()
    os.utime(partial, (1, 1))
    fastq4.save(tmp_path / "m.gguf", {})
    assert not partial.exists()


@except_on_windows("Windows has no O_TMPFILE")
@pytest.mark.parametrize("broken", ["O_TMPFILE", "link"])
def test_the_fallbacks_write_the_same_file_and_keep_its_mode(broken, tmp_path, monkeypatch):
    path, tensors = tmp_path / "m.gguf", {"w": np.arange(50_000)}
    fastq4.save(path, tensors)
    expected = path.read_bytes()
    path.write_bytes(b"old")
    path.chmod(0o640)
    stand_in = fail_with(errno.EPERM) if broken == "link" else os.O_DIRECTORY
    monkeypatch.setattr(os, broken, stand_in, raising=False)
    fastq4.save(path, tensors)
    assert path.read_bytes() == expected and path.stat().st_mode & 0o777 == 0o640
    assert os.listdir(tmp_path) == ["m.gguf"]


def test_an_interrupted_save_deletes_its_named_file(named, tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic.atomic_write(tmp_path / "m.gguf"):
        assert len(os.listdir(tmp_path)) == 1
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []
