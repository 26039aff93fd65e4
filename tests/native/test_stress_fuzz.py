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


def length(runs):
    """libFuzzer's options. The long form takes a new seed each time, which it prints."""
    return [f"-max_total_time={SECONDS}"] if SECONDS else ["-seed=1", f"-runs={runs}"]


def check_guidance(done):
    """Mutations must reach code that the seeds do not, or nothing was instrumented."""
    first, last = map(int, re.findall(r"(?:INITED|DONE) +cov: (\d+)", done.stderr))
    print(*re.findall(r"Seed: \d+|#\d+\sDONE.*", done.stderr))
    assert 100 < first < last


def test_the_c_api(tmp_path):
    chance = random.Random(0)
    for index in range(200):  # bytes below 0xe0 choose right arguments
        seed = chance.choices(range(0xE0 if index % 2 else 0x100), k=160)
        (tmp_path / f"seed-{index}").write_bytes(bytes(seed))
    options = [*length(10_000), "-max_len=256", f"-artifact_prefix={tmp_path}/"]
    done = run.program(native.sanitized("fuzz_api"), tmp_path, *options)
    successes, refusals = map(int, done.stdout.split())
    assert min(successes, refusals) > 2000
    check_guidance(done)


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris")
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_file_reader(kind, tmp_path):
    done = run.module("fuzz_files", kind, tmp_path, *length(8000))
    assert len(done.stdout) > 100, "too few files opened"
    check_guidance(done)
