"""The strategies suite: prompt speed with each `strategy` setting, at each thread count."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import fastq4
from fastq4 import testing
from harness import wording
from harness.checking import Checker
from harness.plot import Chart
from harness.report import Row, Summary, cores, format_number
from harness.request import Request, Suite
from harness.timing import Workload, time_interleaved
from suites.model import PROMPT_TOKENS, CheckedModel

BITNET_LAYERS = 30
STRATEGIES = ("auto", "activation-parallel", "weight-parallel", "no-parallel")


class Prompt(NamedTuple):
    format: str
    strategies: list[str]
    run: Callable[[], Any]
    check: Callable[[Callable[[], Any]], object]  # runs a function like `run`, and checks it
    runs_needed: int  # for the whole prompt: 1 if `run` is a model, or the number of layers


def _prompts(request: Request) -> Iterator[Prompt]:
    def wanted(name: object) -> list[str]:
        return [strategy for strategy in STRATEGIES if request.wants(f"{name} {strategy}")]

    if request.model:
        model = CheckedModel(request.model)
        name = model.format
        yield Prompt(
            name, wanted(name), model.read_prompt, lambda run: model.check_prompt(run()), 1
        )
        return
    request.report.note(
        "One layer of BitNet b1.58 2B's shape is timed, with packed random weights. "
        f"The model's time is taken to be {BITNET_LAYERS} times that."
    )
    for case in (dataclasses.replace(case, packed=True) for case in testing.cases("strategies")):
        if wanted(case):
            call = case.call()
            check = Checker(case, call).run
            yield Prompt(str(case.format), wanted(case), call, check, BITNET_LAYERS)


def run(request: Request) -> None:
    request.report.reserve("Strategy", list(STRATEGIES))
    # A strategy only affects the CPU, so one back end is enough.
    all_options = [each for each in request.options() if each["backend"] == request.backends[0]]
    for prompt in _prompts(request):
        for done, options in enumerate(all_options):
            threads = options["threads"]
            request.report.progress(done, len(all_options), f"{prompt.format}, {threads} threads")
            workloads = {
                strategy: Workload(fastq4.options(strategy=strategy, **options)(prompt.run))
                for strategy in prompt.strategies
            }
            for workload in workloads.values():
                prompt.check(workload.run)
            for strategy, (seconds, spread) in time_interleaved(workloads, 3).items():
                request.report.add({
                    "Strategy": strategy,
                    "Threads": threads,
                    "Throughput": PROMPT_TOKENS / (prompt.runs_needed * seconds),
                    "Spread": spread,
                    "Format": prompt.format,
                    "Backend": options["backend"],
                    "Note": "more threads than cores" if threads > cores() else "",
                })  # fmt: skip


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"Tokens a second ('Throughput') on a prompt of {PROMPT_TOKENS} tokens, with each "
            "strategy: the way that a product's weight rows and vectors share the registers. "
            "'auto' is the default, and all of them give the same result."
        )
    }
    for format in dict.fromkeys(row["Format"] for row in rows):
        own = [row for row in rows if row["Format"] == format]
        best = max(own, key=lambda row: row["Throughput"])
        summary[format] = (
            f"The fastest is '{best['Strategy']}' on {wording.counted(best['Threads'], 'thread')}, "
            f"at {format_number(best['Throughput'])} tokens a second."
        )
    return summary | {"Columns": wording.TIMES}


SUITE = Suite(
    "prompt speed with each strategy setting, at each thread count",
    run,
    summarize,
    Chart("Throughput", "tokens a second", ("Format", "Strategy"), x="Threads"),
    takes_model=True,
    default_threads=[1, 2, 4, 8, 12, 16],
)
