"""Coverage-guided fuzzing of the C API's argument checks, and of both file readers."""

import importlib.util
import os
import random
import re

import pytest

from support.sampling import EVERYTHING
from support.stress import native, run

pytestmark = pytest.mark.slow

SECONDS = int(os.environ.get("FASTQ4_TEST_FUZZ_SECONDS", 120 if EVERYTHING else 0))


def run_length(runs):
    """libFuzzer's options: a fixed seed and run count, or a time limit and a random seed."""
    return [f"-max_total_time={SECONDS}"] if SECONDS else ["-seed=1", f"-runs={runs}"]


def check_coverage_grew(done):
    """Mutated inputs must reach code that the seeds do not. Otherwise nothing was instrumented."""
    first, last = map(int, re.findall(r"(?:INITED|DONE) +cov: (\d+)", done.stderr))
    print(*re.findall(r"Seed: \d+|#\d+\sDONE.*", done.stderr))
    assert 100 < first < last


def test_the_c_api(tmp_path):
    generator = random.Random(0)
    for index in range(200):  # the harness turns bytes below 0xe0 into valid arguments
        seed = generator.choices(range(0xE0 if index % 2 else 0x100), k=160)
        (tmp_path / f"seed-{index}").write_bytes(bytes(seed))
    options = [*run_length(10_000), "-max_len=256", f"-artifact_prefix={tmp_path}/"]
    done = run.program(native.sanitized("fuzz_api"), tmp_path, *options)
    successes, refusals = map(int, done.stdout.split())
    assert min(successes, refusals) > 2000
    check_coverage_grew(done)


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris")
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_file_reader(kind, tmp_path):
    done = run.module("fuzz_files", kind, tmp_path, *run_length(8000))
    assert len(done.stdout) > 100, "too few files opened"
    check_coverage_grew(done)
