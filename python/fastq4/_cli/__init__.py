"""The command line: `fastq4`, or `python -m fastq4`.

Each module in this folder whose name has no leading underscore is one command. It defines `HELP`,
`add_arguments(parser)` and `run(arguments)`, which may return an exit status.
"""

import argparse
import errno
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from .. import __version__
from .._core.system import has_lost_reader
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
        _prepare_streams()
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        if not _is_broken_pipe(error):
            note(str(error) or type(error).__name__)
            return 1
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status


def _prepare_streams() -> None:
    """Input is UTF-8 in any locale, and output never fails on a character."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    # To a file or a pipe, Windows would write a code page that lacks most characters.
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors=errors)


def _is_broken_pipe(error: Exception) -> bool:
    """Whether the reader has stopped, as `head` does. Windows calls that an invalid argument."""
    if not isinstance(error, OSError) or error.errno not in (errno.EPIPE, errno.EINVAL):
        return False
    try:
        return has_lost_reader(sys.stdout.fileno())  # a file or a socket gives these errors too
    except io.UnsupportedOperation:  # a caller of `main` collects the output in memory
        return False
