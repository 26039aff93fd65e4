"""What all commands share."""

import errno
import os
import subprocess
import sys

import pytest

import fastq4


@pytest.mark.parametrize("keys", [1, 5000])  # less than a buffer of output, and more
def test_a_reader_that_stops_ends_the_command_quietly(keys, tmp_path):
    fastq4.save(tmp_path / "m.gguf", {}, {f"key{n}": n for n in range(keys)})
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fastq4", "inspect", tmp_path / "m.gguf"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("code", [errno.EPIPE, errno.EINVAL], ids=errno.errorcode.get)
def test_the_same_error_from_elsewhere_is_a_failure(code):
    script = f"""if True:
        from fastq4._cli import info, main
        def fail(arguments):
            raise OSError({code}, "the disk is gone")
        info.run = fail
        raise SystemExit(main(["info"]))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == 1 and b"the disk is gone" in done.stderr
