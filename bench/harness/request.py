"""What the command line asks a suite to run, and what a suite must provide."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastq4.testing import Case
from harness.plot import Chart
from harness.report import Report, Row, Summary


@dataclasses.dataclass
class Request:
    report: Report
    backends: list[str]
    threads: list[int]
    filter: str
    model: str | None
    vectors: list[int] | None

    def wants(self, text: str) -> bool:
        """Whether `text` has every word of the filter. A number must match a whole number."""
        words = map(re.escape, self.filter.lower().split())
        patterns = (rf"\b{word}\b" if word.isdecimal() else word for word in words)
        return all(re.search(pattern, text.lower()) for pattern in patterns)

    def select(self, candidates: list[Case]) -> Iterator[Case]:
        """Yields the cases that pass the filter, and shows the progress through them."""
        chosen = [case for case in candidates if self.wants(str(case))]
        self.report.reserve("case", [case.name for case in chosen])
        self.report.reserve("weights", [describe_weights(case) for case in chosen])
        for done, case in enumerate(chosen):
            self.report.progress(done, len(chosen), str(case))
            yield case

    def options(self) -> Iterator[dict[str, Any]]:
        """Yields the arguments of `fastq4.options` for each back end and thread count."""
        for backend, threads in itertools.product(self.backends, self.threads):
            yield {"backend": backend, "threads": threads}


class Suite(NamedTuple):
    description: str  # one line of --help
    run: Callable[[Request], None]
    summarize: Callable[[list[Row]], Summary]  # gets the rows that finished: at least one
    chart: Chart
    takes_model: bool = False
    default_threads: list[int] | None = None
    always_saves: bool = False  # its JSON, even without --json


def describe_weights(case: Case) -> str:
    return case.format + " packed" * case.packed if case.format else "-"
