"""Runs one benchmark suite on the installed fastq4, and ends with a summary of what it found."""

import argparse
import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("fastq4") is None:
    raise SystemExit("fastq4 is not installed; run `pip install .` in the repository first")

import fastq4
from harness import plot
from harness.report import Report
from harness.request import Request
from suites import SUITES

_OUTPUT_SUFFIXES = {"json": "json", "csv": "csv", "plot": "png"}


def parse_counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and 1 <= int(part) <= 1024 for part in parts):
        raise argparse.ArgumentTypeError(
            f"expected counts from 1 to 1024, such as 1,2,4, not {text!r}"
        )
    return [int(part) for part in parts]


def make_parser() -> argparse.ArgumentParser:
    suite_list = "".join(f"\n  {name:14}{suite.description}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nEach result is checked before it is timed.\n\nsuites:{suite_list}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", default="main", choices=SUITES, metavar="SUITE", help="default: main")
    takers = ", ".join(name for name, suite in SUITES.items() if suite.takes_model)
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"a GGUF file, a folder or a Hugging Face name (for the suites {takers})",
    )
    add("--model", dest="named_model", metavar="MODEL", help="another way to give MODEL")
    add("--threads", type=parse_counts, metavar="N[,N...]", help="run at each thread count")
    add(
        "--vectors", type=parse_counts, metavar="N[,N...]", help="for formats and downloads (1,128)"
    )
    add("--backend", choices=[*fastq4.info()["backends"], "auto"], help="use only this back end")
    add("--filter", default="", metavar="TEXT", help="run only the rows that have all these words")
    for flag, suffix in _OUTPUT_SUFFIXES.items():
        what = "draw a chart in" if flag == "plot" else "save the rows to"
        help = f"{what} FILE (default: SUITE.{suffix})"
        add(f"--{flag}", nargs="?", const="", metavar="FILE", help=help)
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_intermixed_args()
    arguments.model = arguments.model or arguments.named_model
    if arguments.model and not SUITES[arguments.suite].takes_model:
        parser.error(f"the {arguments.suite} suite takes no model")
    if arguments.vectors and arguments.suite not in ("formats", "downloads"):
        parser.error("only the formats and downloads suites take --vectors")

    if arguments.json is None and SUITES[arguments.suite].always_saves:
        arguments.json = ""
    for flag, suffix in _OUTPUT_SUFFIXES.items():
        name = getattr(arguments, flag)
        if name is not None:
            path = Path(name or f"{arguments.suite}.{suffix}")
            if path.is_dir() or not path.parent.is_dir():
                parser.error(f"--{flag}: cannot write a file at {path}")
            setattr(arguments, flag, path)
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error('--plot needs matplotlib: pip install ".[bench]"')
    return arguments


def choose_backends(named: str | None) -> tuple[list[str], list[str]]:
    """Returns the back ends to run on, and notes about the others.

    A GPU that is really a software driver is used only if `--backend` names it.
    """
    usable, notes = [], []
    for name, about in fastq4.info()["backends"].items():
        if about["available"] and about.get("is_hardware", True):
            usable.append(name)
        elif name != named:
            notes.append(f"{name} is left out: {about['reason']}.")
        elif about["available"]:
            notes.append(f"{about['reason']}: these times say nothing about a GPU.")
        else:
            raise SystemExit(f"cannot run on {name}: {about['reason']}")
    return [named] if named else usable, notes


def main() -> int:
    arguments = parse_arguments()
    suite = SUITES[arguments.suite]
    backends, notes = choose_backends(arguments.backend)
    threads = arguments.threads or suite.default_threads or [fastq4.info()["threads"]]

    report = Report(arguments.suite, arguments.json, arguments.csv)
    for note in notes:
        report.note(note)
    request = Request(
        report, backends, threads, arguments.filter, arguments.model, arguments.vectors
    )
    try:
        suite.run(request)
        complete = True
    except KeyboardInterrupt:
        complete = False
    report.finish(suite.summarize(report.rows) if report.rows else {}, complete=complete)
    if arguments.plot and report.rows:
        plot.draw(report.rows, suite.chart, report.machine_line, arguments.plot)

    if not complete:
        return 130
    if report.has_failed:
        return 1
    if not report.rows:
        print(f"No row matches --filter {arguments.filter!r}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
