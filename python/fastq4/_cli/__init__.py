"""The command line: `fastq4`, or `python -m fastq4`.

Each module in this folder whose name has no leading underscore is one command. It defines `HELP`,
`add_arguments(parser)` and `run(arguments)`, which may return an exit status.
"""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from .. import __version__
from ._terminal import note


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fastq4", description="4-bit kernels for language models.")
    parser.add_argument("--version", action="version", version=f"fastq4 {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        command = commands.add_parser(
            found.name.replace("_", "-"), help=module.HELP, description=module.HELP
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    arguments = parser.parse_args(argv)
    status = 0
    sys.stderr = sys.stderr or io.StringIO()  # it is None if the caller closed it
    try:
        if sys.stdout is None:
            raise ValueError("standard output is closed")
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has stopped, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        note(str(error) or type(error).__name__)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status
