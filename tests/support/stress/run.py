"""Runs each harness in its own process, so that a crash fails only that test."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_REPORTS = f"halt_on_error=1:allow_addr2line=1:external_symbolizer_path={shutil.which('addr2line')}"
_SANITIZERS = {f"{name}_OPTIONS": _REPORTS for name in ("ASAN", "TSAN", "UBSAN")}


def _run(command, variables, check):
    # libFuzzer limits the peak memory, which a process inherits from the one that starts it. So a
    # small shell starts it, and not pytest.
    if sys.platform != "win32":
        command = ["sh", "-c", '"$@"; exit $?', "sh", *command]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FASTQ4_") or "TEST" in k}
    done = subprocess.run(
        [str(word) for word in command],
        env=inherited | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=900 + int(os.environ.get("FASTQ4_TEST_FUZZ_SECONDS", 0)),
    )
    assert done.returncode == 0 or not check, f"status {done.returncode}: {done.stderr[-6000:]}"
    return done


def program(path, *arguments, check=True):
    return _run([path, *arguments], _SANITIZERS | {"LD_PRELOAD": ""}, check)


def module(name, *arguments):
    command = [sys.executable, "-m", f"support.stress.{name}", *arguments]
    return _run(command, {"OPENBLAS_NUM_THREADS": "1"}, check=True)
