"""Writes a file atomically: a reader, or a crash, sees either the old file or the whole new one.

The data goes to a temporary file, which is renamed once it is complete. On Linux that file has no
name until then (O_TMPFILE), so a killed process leaves nothing behind. Elsewhere it is hidden.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .._core import system
from . import temporary

_IN_USE = (
    "Windows cannot replace a file that a program has open or mapped. Use another name, or close "
    "it: what `load` returns keeps its file mapped, unless it was given mmap=False"
)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but writes a temporary file and then renames it to `path`.

    The old file is never modified, so memory maps of it stay valid.
    """
    target = Path(os.path.realpath(path))
    mode = check_replaceable(path)
    temporary.delete_abandoned(target.parent)
    hidden = temporary.name_for(target)
    try:
        with contextlib.ExitStack() as streams:  # the lock is held until after the rename
            unnamed = temporary.create_unnamed(target.parent, mode)
            stream = streams.enter_context(unnamed or temporary.create_named(hidden, mode))
            yield stream
            _sync(stream)
            if unnamed and not _link(unnamed, hidden):
                stream = streams.enter_context(temporary.create_named(hidden, mode))
                unnamed.seek(0)
                shutil.copyfileobj(unnamed, stream)
                _sync(stream)
            if sys.platform == "win32":  # where an open file cannot be renamed
                stream.close()
            try:
                system.replace(hidden, target)
            except PermissionError:
                check_replaceable(path)  # it names the cause if a program has opened the file since
                raise
    except BaseException as error:
        with contextlib.suppress(OSError):
            hidden.unlink()
        if isinstance(error, OSError) and error.errno:  # report `path`, not the temporary file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def check_replaceable(path: Path) -> int | None:
    """Returns the permission bits of `path`, or None if it does not exist.

    Raises for a folder, a device or a read-only file, which a rename would silently replace, and
    on Windows for a file that is in use.
    """
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if sys.platform == "win32":
        target = os.path.realpath(path)
        try:
            os.rename(target, target)  # changes nothing, but needs the same access as replacing
        except PermissionError as error:
            cause = _IN_USE if error.winerror == 32 else error.strerror  # a sharing violation
            raise OSError(errno.EACCES, cause, str(path)) from None
    return stat.S_IMODE(mode)


def _sync(stream: BinaryIO) -> None:
    """Without this, a power cut after the rename could leave an empty file."""
    stream.flush()
    os.fsync(stream.fileno())


def _link(unnamed: BinaryIO, path: Path) -> bool:
    """Gives an unnamed file a name. That fails without /proc, and in some sandboxes."""
    descriptor = unnamed.fileno()
    try:  # src_dir_fd is unused, but makes Python call linkat, which can follow the /proc link
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
    except OSError:
        return False
    return True
