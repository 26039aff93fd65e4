"""`fastq4 inspect`: lists a model file's metadata and tensors."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._files import load
from .._files.checkpoint import Checkpoint
from .._files.errors import printable
from .._files.quantized.weights import Weights

HELP = "list the tensors and metadata of a GGUF file, a safetensors file or a model folder"

_FIRST_ITEMS = 5
_VALUE_WIDTH = 80

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the file or folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    report = _build_report(load(arguments.file))
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    encoding = sys.stdout.encoding or "utf-8"
    for line in _lines(report):
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def _build_report(checkpoint: Checkpoint) -> Report:
    model = Weights(checkpoint)
    tensors = [
        {
            "name": name,
            "format": entry.format,
            "shape": entry.shape,
            **_sizes(math.prod(entry.shape), entry.nbytes),
            "error": model.problem(name),
        }
        for name, entry in model._entries.items()
    ]
    by_format: dict[str, list[Report]] = {}
    for tensor in tensors:
        by_format.setdefault(tensor["format"], []).append(tensor)
    return {
        "metadata": {key: _to_json(value) for key, value in model.metadata.items()},
        "tensors": tensors,
        "formats": {format: _total(group) for format, group in sorted(by_format.items())},
        "total": _total(tensors),
    }


def _sizes(weights: int, nbytes: int | None) -> Report:
    bits = round(8 * nbytes / weights, 4) if weights and nbytes is not None else None
    return {"weights": weights, "bytes": nbytes, "bits_per_weight": bits}


def _total(tensors: list[Report]) -> Report:
    sizes = [tensor["bytes"] for tensor in tensors]
    weights = sum(tensor["weights"] for tensor in tensors)
    return {"tensors": len(tensors), **_sizes(weights, None if None in sizes else sum(sizes))}


def _to_json(value: Any) -> Any:
    """Converts a metadata value for JSON. An array becomes its length and its first few items."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str):
        return {"length": len(value), "first": [_to_json(item) for item in value[:_FIRST_ITEMS]]}
    return value


def _lines(report: Report) -> Iterator[str]:
    if report["metadata"]:
        values = [
            [key, _shortened(_format_value(value))] for key, value in report["metadata"].items()
        ]
        yield from _table(["Key", "Value"], values, "<<")
        yield ""
    tensors = [
        [
            tensor["name"],
            tensor["format"],
            " x ".join(map(str, tensor["shape"])) or "scalar",
            *_size_cells(tensor),
            "unsupported" if tensor["error"] else "",
        ]
        for tensor in report["tensors"]
    ]
    yield from _table(["Tensor", "Format", "Shape", "Size", "Bits", ""], tensors, "<<<>><")
    yield ""
    totals = [
        [format, str(total["tensors"]), f"{total['weights']:,}", *_size_cells(total)]
        for format, total in [*report["formats"].items(), ("total", report["total"])]
    ]
    yield from _table(["Format", "Tensors", "Weights", "Size", "Bits"], totals, "<>>>>")


def _format_value(value: Any) -> str:
    match value:
        case {"length": int(length), "first": list(first)}:
            items = ", ".join(map(_format_value, first))
            return f"[{items}]" if length == len(first) else f"{length:,} items: [{items}, ...]"
        case float():
            return str(float(f"{value:.7g}"))  # float32 has about 7 significant digits
        case _:
            return repr(value)


def _shortened(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."


def _size_cells(sizes: Report) -> list[str]:
    nbytes, bits = sizes["bytes"], sizes["bits_per_weight"]
    return [
        "?" if nbytes is None else _format_bytes(nbytes),
        "?" if bits is None else f"{bits:.2f}",
    ]


def _format_bytes(nbytes: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"


def _table(heading: list[str], rows: list[list[str]], alignments: str) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in (heading, *rows)]
    # One very long name must not widen every row.
    widths = [min(max(map(len, column)), _VALUE_WIDTH) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip()
