"""fastq4's benchmarks. Every result is checked against the float64 reference before it is timed.

suites:
  main        each operation at hidden size 2560, beside NumPy and the memory limit (the default)
  ops         every operation over formats, layouts and activation types
  peers       beside ggml, ONNX Runtime and PyTorch, or on Metal MLX, where they are installed
  formats     each of ggml's formats beside ggml, for 1 and 128 vectors
  fusion      fused steps against their parts
  strategies  each register tiling at each thread count, on a BitNet b1.58 2B prompt
  threads     16 threads, or --threads, against one for each core
  gpu         the Q4_0 matvec on a GPU, beside the device's bandwidth and PyTorch's float16
  model       a whole model's prompt and generation speed, beside llama.cpp where installed
"""

import argparse
import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("fastq4") is None:
    raise SystemExit("fastq4 is not installed; run `pip install .` in the repository first")

import fastq4
import suites
from plan import Plan
from report import Report


def thread_counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and 1 <= int(part) <= 1024 for part in parts):
        raise argparse.ArgumentTypeError(f"expected counts such as 1,2,4, not {text!r}")
    return [int(part) for part in parts]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", nargs="?", default="main", choices=suites.SUITES)
    parser.add_argument("model", nargs="?", help="for model: a GGUF file, a folder or a hub name")
    parser.add_argument(
        "--model", dest="named_model", metavar="MODEL", help="also for strategies and peers"
    )
    parser.add_argument("--threads", type=thread_counts, metavar="N[,N...]", help="thread counts")
    parser.add_argument(
        "--backend", choices=[*fastq4.info()["backends"], "auto"], help="run on this one only"
    )
    parser.add_argument("--filter", default="", metavar="TEXT", help="only rows with all its words")
    for flag, suffix in (("json", "json"), ("csv", "csv"), ("plot", "png")):
        parser.add_argument(
            f"--{flag}", nargs="?", const="", metavar="FILE", help=f"write FILE (SUITE.{suffix})"
        )
    arguments = parser.parse_intermixed_args()
    arguments.model = arguments.model or arguments.named_model
    if arguments.model and arguments.suite not in ("model", "strategies", "peers"):
        parser.error(f"the {arguments.suite} suite takes no model")

    for flag, suffix in (("json", "json"), ("csv", "csv"), ("plot", "png")):
        name = getattr(arguments, flag)
        if name is not None:
            path = Path(name or f"{arguments.suite}.{suffix}")
            if path.is_dir() or not path.parent.is_dir():
                parser.error(f"--{flag}: cannot write a file at {path}")
            setattr(arguments, flag, path)
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error('--plot needs matplotlib: pip install ".[bench]"')
    return arguments


def main() -> int:
    arguments = parse_arguments()
    suite = suites.SUITES[arguments.suite]
    known = fastq4.info()["backends"]
    missing = {name: about["reason"] for name, about in known.items() if not about["available"]}
    if arguments.backend in missing:
        raise SystemExit(f"cannot run on {arguments.backend}: {missing[arguments.backend]}")
    software = {
        name: about["reason"] for name, about in known.items() if not about.get("is_hardware", True)
    }
    missing |= {name: reason for name, reason in software.items() if name != arguments.backend}
    backends = [arguments.backend] if arguments.backend else [b for b in known if b not in missing]
    threads = arguments.threads or suite.threads or [fastq4.info()["threads"]]

    report = Report(arguments.suite, suite.chart, arguments.json, arguments.csv, arguments.plot)
    for name, reason in missing.items():
        report.note(f"{name} is left out: {reason}.")
    if arguments.backend in software:
        report.note(f"{software[arguments.backend]}: these times say nothing about a GPU.")
    try:
        suite.run(Plan(report, backends, threads, arguments.filter, arguments.model))
    except KeyboardInterrupt:
        report.finish(complete=False)
        return 130
    report.finish(complete=True)
    if not report.rows:
        print(f"No row matches --filter {arguments.filter!r}.", file=sys.stderr)
    return 0 if report.rows else 1


if __name__ == "__main__":
    sys.exit(main())
