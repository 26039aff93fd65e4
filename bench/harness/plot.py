"""Draws a suite's rows as a PNG chart, for --plot."""

from pathlib import Path
from typing import NamedTuple

from harness.report import Row


class Chart(NamedTuple):
    """Which columns to draw: a bar for each row or, if `x` is given, a line for each label."""

    value: str
    title: str
    labels: tuple[str, ...]  # the columns that name a bar or a line
    x: str | None = None


def draw(rows: list[Row], chart: Chart, caption: str, path: Path) -> None:
    from matplotlib.figure import Figure  # optional: only --plot needs it

    rows = [row for row in rows if row.get(chart.value) is not None]

    def label(row: Row) -> str:
        return ", ".join(str(row[column]) for column in chart.labels if row.get(column))

    figure = Figure(figsize=(10, 6 if chart.x else 1.6 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    if chart.x:
        for name in dict.fromkeys(map(label, rows)):
            points = [(row[chart.x], row[chart.value]) for row in rows if label(row) == name]
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
        axes.set(xlabel=chart.x, ylabel=chart.title, ylim=(0, None))
        figure.legend(loc="outside right center")
    else:
        bars = axes.barh(range(len(rows)), [row[chart.value] for row in rows])
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set_yticks(range(len(rows)), [label(row) for row in rows])
        axes.set(xlabel=chart.title, ylim=(len(rows), -1))
    figure.suptitle(caption, fontsize=8)
    figure.savefig(path, format="png", dpi=110)
