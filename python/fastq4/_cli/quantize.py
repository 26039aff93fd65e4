"""`fastq4 quantize`: writes a calibrated GGUF file or MLX folder."""

import argparse
from pathlib import Path

from ._progress import ProgressBar, duration
from ._terminal import note

HELP = "quantize a float model to a GGUF file, or to a folder for mlx-lm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder or a float GGUF file")
    add("out", metavar="OUT", help="the GGUF file to write, or for an affine format the folder")
    add("--format", default="q4_0", metavar="F", help="such as q4_k or affine4 (default: q4_0)")
    add(
        "--bits",
        type=float,
        metavar="B",
        help="the file's size in bits for each weight; each matrix's format is chosen to fit it",
    )
    add(
        "--calibration",
        default="auto",
        metavar="FILE|auto|none",
        help="a text file; or auto, the default, for text that the model writes itself",
    )
    add("--imatrix", metavar="FILE", help="use llama.cpp's importance matrix instead of text")
    add("--tokens", type=int, default=16384, metavar="N", help="to calibrate on (default: 16384)")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same bytes")


def run(arguments: argparse.Namespace) -> None:
    from .. import llm

    with ProgressBar() as progress:
        llm.quantize(
            arguments.model,
            arguments.out,
            format=arguments.format,
            bits=arguments.bits,
            calibration=None if arguments.calibration == "none" else arguments.calibration,
            imatrix=arguments.imatrix,
            tokens=arguments.tokens,
            seed=arguments.seed,
            progress=progress,
        )
    out = Path(arguments.out).expanduser()
    size = sum(file.stat().st_size for file in (out.iterdir() if out.is_dir() else [out]))
    note(f"Wrote {out}: {size / 1e6:.1f} MB, in {duration(progress.seconds)}")
