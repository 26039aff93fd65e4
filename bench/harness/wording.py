"""Phrases that several suites' summaries use."""

from collections.abc import Callable, Iterable

from harness.report import Row, Summary, format_number

TIMES = (
    "A time is the lower quartile of several rounds. 'spread' is the distance between the "
    "quartiles as a share of the median; above 10%, the machine was busy."
)
LAYOUTS = (
    "'In place' weights are read as a GGUF file stores them, and 'packed' ones were rearranged "
    "once by w.pack()."
)
INSTALL_LLAMA_CPP = "pip install llama-cpp-python"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ratio(value: float) -> str:
    return f"{value:.0f}x" if value >= 10 else f"{value:.2f}x" if value < 1.1 else f"{value:.1f}x"


def span(values: Iterable[float], show: Callable[[float], str] = ratio) -> str:
    """The range of the values, such as "1.2x to 2.8x"."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys((show(ordered[0]), show(ordered[-1]))))


def slower_rows(rows: list[Row], column: str, name: Callable[[Row], str]) -> str:
    """A sentence that lists the rows whose speed-up in `column` is under 1, or else nothing."""
    slower = [row for row in rows if row.get(column) is not None and row[column] < 1]
    listed = "; ".join(f"{name(row)} ({ratio(row[column])})" for row in slower)
    return f" It is slower in: {listed}." if slower else ""


def speeds_beside_llama_cpp(rows: list[Row], conditions: Callable[[Row], str]) -> Summary:
    """For each case, a line for each of fastq4's rows. A row of llama.cpp follows its rival's."""
    lines: dict[str, list[str]] = {}
    for row in rows:
        case, speed = lines.setdefault(row["case"].capitalize(), []), row["tokens/s"]
        if row["run by"] == "fastq4":
            ours, where = speed, f"{conditions(row)}, {counted(row['threads'], 'thread')}"
            case.append(f"{format_number(speed)} tokens a second ({where})")
        else:
            case[-1] += f": {ratio(ours / speed)} llama.cpp's {format_number(speed)}"
    return {heading: "\n".join(case) for heading, case in lines.items()}


def above_limit(shares: Iterable[float | None]) -> str:
    """A sentence that explains any share above 100% of a limit, or else nothing."""
    count = sum(share is not None and share >= 1.005 for share in shares)
    return (
        f" The share is above 100% in {counted(count, 'row')}. A point or two is timing noise; "
        "more means that other work slowed the probe, so run again on an idle machine."
        if count
        else ""
    )
