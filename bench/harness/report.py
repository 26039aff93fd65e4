"""Prints rows as they finish and a summary at the end, and keeps the JSON and CSV files current."""

import csv
import datetime
import io
import json
import os
import platform
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

import fastq4

Row = dict[str, Any]  # column name to value
Summary = dict[str, str]  # heading to paragraph

_LINE_WIDTH = 79
_CLEAR_LINE = f"\r{' ' * _LINE_WIDTH}\r"  # Windows's older console ignores escape sequences


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> Row:
    cpu = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text("utf-8").splitlines()
        cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), cpu)
    return {
        "cpu": cpu,
        "cores": cores(),
        "isa": fastq4.info()["isa"],
        "system": f"{platform.system()} {platform.machine()}",
        "fastq4": fastq4.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "date": datetime.date.today().isoformat(),
    }


def format_number(value: float) -> str:
    """Three significant digits, with no exponent for large numbers."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _format_cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if column.endswith(("spread", "Spread", "of limit")):
        return f"{value:.0%}"
    is_ratio = column.startswith("vs ") or column.endswith("speed-up")
    return format_number(value) + "x" * is_ratio


def _write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


class Report:
    def __init__(self, suite: str, json_path: Path | None, csv_path: Path | None) -> None:
        self.suite, self.machine = suite, describe_machine()
        self.json_path, self.csv_path = json_path, csv_path
        self.rows: list[Row] = []
        self.notes: list[str] = []
        self.summary: Summary = {}
        self.has_failed = False
        self._attachments: dict[str, Any] = {}
        self._widths: dict[str, int] = {}
        self._reserved_widths: dict[str, int] = {}
        self.machine_line = ", ".join(f"{key} {value}" for key, value in self.machine.items())
        print(self.machine_line, flush=True)

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._print(text)

    def fail(self, text: str) -> None:
        """Notes a failure that the suite goes on after. The exit status will show it."""
        self.has_failed = True
        self.note(text)
        self._save(complete=False)

    def attach(self, name: str, value: Any) -> None:
        """Adds an entry to the JSON file."""
        self._attachments[name] = value
        self._save(complete=False)

    def reserve(self, column: str, texts: list[str]) -> None:
        """Makes a column wide enough for these texts, which later rows will hold."""
        self._reserved_widths[column] = max(map(len, texts), default=0)

    def progress(self, done: int, total: int, text: str) -> None:
        if sys.stderr.isatty():
            line = f"[{done + 1}/{total}] {text} ..."[:_LINE_WIDTH]
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)

    def add(self, row: Row, details: Row | None = None) -> None:
        """Prints and saves a row. `details` are further columns that are saved but not printed."""
        if list(self._widths) != list(row):  # The columns have changed, so a new table starts.
            self._widths = {c: max(len(c), self._reserved_widths.get(c, 7)) for c in row}
            self._print("\n" + self._line(row, {column: column for column in row}))
        self.rows.append(row | (details or {}))
        self._save(complete=False)
        self._print(self._line(row, {c: _format_cell(c, value) for c, value in row.items()}))

    def finish(self, summary: Summary, *, complete: bool) -> None:
        self.summary = summary
        self._print("" if complete else f"\nInterrupted after {len(self.rows)} rows.\n")
        if summary:
            print("Summary")
        indent = 4 + max(map(len, summary), default=0)
        width = max(min(shutil.get_terminal_size((100, 24)).columns, 100), 60)
        for heading, text in summary.items():
            first, rest = f"  {heading}".ljust(indent), " " * indent
            for line in text.splitlines():  # A command stands on a line of its own.
                wrap = textwrap.TextWrapper(width, first, rest, break_on_hyphens=False)
                self._print(wrap.fill(line))
                first = rest
        self._save(complete=complete, last=True)

    def _line(self, row: Row, cells: dict[str, str]) -> str:
        return "  ".join(
            text.ljust(self._widths[c]) if isinstance(row[c], str) else text.rjust(self._widths[c])
            for c, text in cells.items()
        ).rstrip()

    def _print(self, text: str) -> None:
        if sys.stderr.isatty():
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
        print(text, flush=True)

    def _save(self, *, complete: bool, last: bool = False) -> None:
        document = {"suite": self.suite, "machine": self.machine, "complete": complete}
        document |= {"notes": self.notes, "rows": self.rows, "summary": self.summary}
        as_json = json.dumps(document | self._attachments, indent=1) + "\n"
        as_csv = io.StringIO()
        columns = [*dict.fromkeys(column for row in self.rows for column in row), "Machine"]
        writer = csv.DictWriter(as_csv, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"Machine": self.machine_line} for row in self.rows)
        for path, text in ((self.json_path, as_json), (self.csv_path, as_csv.getvalue())):
            if path is None:
                continue
            if not (path.is_symlink() or (path.exists() and not path.is_file())):
                _write_atomically(path, text)
            elif last:  # A path such as /dev/stdout cannot be replaced, so it is written once.
                path.write_text(text, encoding="utf-8")
