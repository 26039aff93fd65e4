"""The caches suite: generating several sequences, and in a long context, beside llama.cpp."""

import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastq4
from fastq4 import llm
from fastq4.llm._sequence import _BatchStep, forward_batch
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import PEER_PAUSE, Workload, time_interleaved
from peers.llama_cpp_model import LlamaCppSequences, as_gguf
from suites.model import check_logits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STEPS = 8  # tokens that each sequence generates in one round
_TOLERANCE = 0.25  # of the logits' standard deviation; both sides of the comparison are rounded


class _Scenario(NamedTuple):
    sequences: int
    prompt: int  # tokens in each sequence's cache
    cache: str = "float16"


# Each group is timed together, and compared with fastq4 on its first scenario.
_GROUPS = {
    "8 sequences": (_Scenario(1, 64), _Scenario(8, 64)),
    "context of 8000": (_Scenario(1, 8000), _Scenario(1, 8000, "q8_0")),
}


class _Sequences:
    """What `generate_batch` runs, without the sampling. It has `LlamaCppSequences`' methods."""

    def __init__(self, model: llm.Model, prompts: Any) -> None:
        self._sequences = [model._sequence.empty(model.context) for _ in prompts]
        for sequence, prompt in zip(self._sequences, prompts, strict=True):
            sequence.forward(prompt)

    def step(self, tokens: Any) -> Any:
        return forward_batch(self._sequences, tokens)

    def truncate(self, length: int) -> None:
        for sequence in self._sequences:
            sequence.truncate(length)


def _generate(engine: _Sequences | LlamaCppSequences, tokens: Any) -> Any:
    """Feeds the last tokens of each row, which follow the cached prompt."""
    engine.truncate(tokens.shape[1] - STEPS)
    return [engine.step(column) for column in np.ascontiguousarray(tokens[:, -STEPS:].T)][-1]


def _load(source: str, scenario: _Scenario) -> llm.Model:
    format = None if Path(source).is_file() else "q4_0"
    try:
        context = scenario.prompt + STEPS
        return llm.load(source, format=format, context=context, cache_dtype=scenario.cache)
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"cannot load {source}: {error}") from None


def _measure(request: Request, name: str, options: dict[str, Any], folder: Path) -> None:
    source, workloads = request.model or DEFAULT_MODEL, {}
    rows: dict[str, Row] = {}
    for scenario in _GROUPS[name]:
        with fastq4.options(**options):
            model = _load(source, scenario)
            shape = scenario.sequences, model.context
            tokens = np.random.default_rng(0).integers(model.vocab_size, size=shape)
            ours = functools.partial(_generate, _Sequences(model, tokens[:, :-STEPS]), tokens)
        engines = {"fastq4": Workload(fastq4.options(**options)(ours))}
        if scenario.cache == "float16":  # reading 8000 tokens again would add minutes
            try:
                make_file = functools.partial(
                    as_gguf, source, model, Path(tempfile.mkdtemp(dir=folder))
                )
                peer = LlamaCppSequences(make_file, options["threads"], tokens[:, :-STEPS], STEPS)
                theirs = functools.partial(_generate, peer, tokens)
                engines["llama.cpp"] = Workload(theirs, pause=PEER_PAUSE)
            except (ImportError, ValueError) as reason:
                request.report.note(f"llama.cpp is left out: {reason}.")
        for engine, workload in engines.items():
            key = f"{engine} {scenario}"
            workloads[key] = workload
            rows[key] = {"case": name, "run by": engine, "sequences": scenario.sequences}
            rows[key] |= {"cache": scenario.cache, **options}

    # Every scenario's first sequence has the same tokens.
    expected, *others = (np.array(workload.run())[0] for workload in workloads.values())
    for logits in others:
        check_logits(logits, expected, _TOLERANCE)
    for workload in workloads.values():
        for _ in range(_BatchStep.STEPS_BEFORE_COMPILING // STEPS):
            workload.run()
    first = None
    for key, (seconds, spread) in time_interleaved(workloads).items():
        speed = rows[key]["sequences"] * STEPS / seconds
        first = first or speed
        row = rows[key] | {"tokens/s": speed, "spread": spread, "vs first row": speed / first}
        request.report.add(row)


def run(request: Request) -> None:
    request.report.note(f"{request.model or DEFAULT_MODEL}. Reading 8000 tokens takes minutes.")
    request.report.reserve("case", list(_GROUPS))
    request.report.reserve("run by", ["llama.cpp"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in filter(request.wants, _GROUPS):
            for options in request.options():
                _measure(request, name, options, Path(folder))


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"Generating {STEPS} tokens for each sequence, after a prompt of 64 or 8000 tokens. "
            "The prompt and sampling are not timed, and tokens a second are those of all "
            "sequences together, once a batch has lasted long enough to be compiled. "
            "The engines' logits were compared first. llama.cpp uses flash "
            "attention and a float16 cache."
        )
    }
    summary |= wording.speeds_beside_llama_cpp(
        rows, lambda row: f"{wording.counted(row['sequences'], 'sequence')}, {row['cache']} cache"
    )
    return summary | {"Columns": wording.TIMES}


SUITE = Suite(
    "generating 8 sequences at once, and at 8000 tokens of context, beside llama.cpp",
    run,
    summarize,
    Chart(
        "vs first row", "speed, relative to the first row", ("case", "run by", "sequences", "cache")
    ),
    takes_model=True,
)
