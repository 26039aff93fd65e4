"""Writes a file atomically: a reader, or a crash, sees either the old file or the whole new one."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but writes a temporary file and then renames it to `path`.

    The old file is never modified, so memory maps of it stay valid.
    """
    target = Path(os.path.realpath(path))
    mode = _existing_mode(path)
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as stream:
            if mode is not None:
                with contextlib.suppress(PermissionError):  # FAT has no permission bits
                    temporary.chmod(mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())  # without this, a power cut could leave an empty file
        temporary.replace(target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:  # report `path`, not the temporary file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _existing_mode(path: Path) -> int | None:
    """Returns the permission bits of `path`, or None if it does not exist.

    Raises for a folder, a device or a read-only file, which a rename would silently replace.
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
    return stat.S_IMODE(mode)
