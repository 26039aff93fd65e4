"""`fastq4 compare`: says what quantizing cost, as a table, JSON or a plot."""

from __future__ import annotations

import argparse
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _models
from ._progress import ProgressBar
from ._terminal import escape

if TYPE_CHECKING:
    from ..llm import Comparison

HELP = "measure how far quantized models' predictions are from a reference's"

_HEADINGS = ("Model", "MB", "Bits", "KL divergence", "99% KL", "Same top token", "Perplexity")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="the float model: a file, a folder or a name")
    add("models", nargs="+", metavar="MODEL", help="likewise, or a format to load REFERENCE in")
    add("--text", metavar="FILE", help="the text to predict (default: Python's help topics)")
    add("--passages", type=int, default=8, metavar="N", help="to take from the text (default: 8)")
    add("--length", type=int, default=512, metavar="N", help="tokens in each (default: 512)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="also plot divergence against size, as in x.png")
    add(
        "--engine",
        choices=["fastq4", "llama.cpp"],
        default="fastq4",
        help="what runs each MODEL; llama.cpp needs llama-cpp-python",
    )
    _models.add_precision_options(parser, "fast")


def run(arguments: argparse.Namespace) -> None:
    from .. import llm

    figure = _new_figure(arguments.plot) if arguments.plot else None
    options = ("text", "passages", "length", "engine", "precision", "cache_dtype")
    with ProgressBar() as progress:
        given = {name: getattr(arguments, name) for name in options}
        results = llm.compare(arguments.reference, arguments.models, progress=progress, **given)
    if arguments.json:
        print(json.dumps([result._asdict() for result in results], indent=2))
    else:
        _print_table(results)
    if figure:
        _plot(figure, results[1:])
        figure.savefig(arguments.plot, dpi=150)


def _print_table(results: Sequence[Comparison]) -> None:
    rows = [_HEADINGS] + [
        (
            escape(each.model),
            f"{each.bytes / 1e6:.1f}",
            f"{each.bits:.2f}",
            f"{each.kl:.4f} +- {each.kl_error:.4f}",
            f"{each.kl_99:.3f}",
            f"{each.same_top_token:.1%}",
            f"{each.perplexity:.2f}",
        )
        for each in results
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ")
    print(
        f"\nOver {results[0].tokens} tokens. KL is in nats, +- its standard error; lower is better."
    )


def _new_figure(path: Path) -> Any:
    """Made first, so that a plot that cannot be written fails before the models run."""
    try:
        figure = importlib.import_module("matplotlib.figure").Figure(layout="constrained")
    except ImportError as error:
        raise ImportError("--plot needs: pip install matplotlib") from error
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot must end in a type such as .png, .svg or .pdf, but is {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot: there is no folder {path.parent}")
    return figure


def _plot(figure: Any, results: Sequence[Comparison]) -> None:
    axes = figure.subplots()
    for each in results:
        label = escape(Path(each.model).name).replace("$", r"\$").lstrip("_")
        axes.errorbar(each.bytes / 1e6, each.kl, each.kl_error, fmt="o", capsize=3, label=label)
    axes.set(xlabel="Size (MB)", ylabel="KL divergence from the reference (nats)")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
