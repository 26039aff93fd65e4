"""The sampling suite: the time to choose one token from a large vocabulary."""

import functools
from typing import Any

import numpy as np

from fastq4 import llm
from harness.plot import Chart
from harness.report import Row, Summary, format_number
from harness.request import Request, Suite
from harness.timing import Workload, time_interleaved

VOCABULARY, PROMPT_TOKENS = 150_000, 4096
_ALL_BUT_TOP_K = {"temperature": 0.8, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "temperature, top_p": {"temperature": 0.8, "top_p": 0.95},
    "all but top_k": _ALL_BUT_TOP_K,
    "every option": _ALL_BUT_TOP_K | {"top_k": 40},
}


def _check(options: dict[str, Any], prompt: list[int], logits: Any) -> None:
    """Compares a few choices with the plain method, which sorts the whole vocabulary."""
    scores = logits.astype(np.float64)
    penalty, seen = options.get("repetition_penalty", 1), scores[prompt]
    scores[prompt] = np.where(seen < 0, seen * penalty, seen / penalty)
    order = np.argsort(-scores)[: options.get("top_k", VOCABULARY) if options else 1]
    weights = np.exp((scores[order] - scores[order[0]]) / options.get("temperature", 1))
    is_kept = weights.cumsum() - weights < options.get("top_p", 1) * weights.sum()
    allowed = order[is_kept & (weights >= options.get("min_p", 0))]
    for seed in range(5):
        if llm.Sampler(prompt, seed=seed, **options).choose(logits) not in allowed:
            raise AssertionError("the sampler chose a token that its options rule out")


def run(request: Request) -> None:
    random = np.random.default_rng(0)
    prompt = random.integers(VOCABULARY, size=PROMPT_TOKENS).tolist()
    shapes = {
        "Zipf": 20 - 1.5 * np.log(random.permutation(VOCABULARY) + 1),
        "normal": 3 * random.standard_normal(VOCABULARY),
    }
    request.report.reserve("case", list(_OPTIONS))
    for name, options in _OPTIONS.items():
        for shape, values in shapes.items():
            if not request.wants(f"{name} {shape}"):
                continue
            logits, sampler = values.astype(np.float32), llm.Sampler(prompt, seed=0, **options)
            _check(options, prompt, logits)
            workload = Workload(functools.partial(sampler.choose, logits))
            timing = time_interleaved({name: workload})[name]
            row: Row = {"case": name, "logits": shape, "ms": timing.seconds * 1e3}
            request.report.add(row | {"spread": timing.spread})


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"Choosing one token from {VOCABULARY:,} logits, after a prompt of {PROMPT_TOKENS} "
            "tokens, on one thread. The probabilities follow Zipf's law, or the logits are normal "
            "with a standard deviation of 3."
        )
    }
    for name in dict.fromkeys(row["case"] for row in rows):
        slowest = max(row["ms"] for row in rows if row["case"] == name)
        summary[name.capitalize()] = f"at most {format_number(slowest)} ms a token"
    return summary


SUITE = Suite(
    "the time to choose one token from a large vocabulary",
    run,
    summarize,
    Chart("ms", "ms a token", ("case", "logits")),
)
