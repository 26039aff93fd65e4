"""Replaces a file in one step, so that readers and failures see the old one or the new."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but maps of the old file keep their bytes."""
    target = Path(os.path.realpath(path))
    mode = _existing_mode(path)
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as stream:
            if mode is not None:
                with contextlib.suppress(PermissionError):  # a disk that has no modes
                    temporary.chmod(mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())  # or a power cut could leave the name on an empty file
        temporary.replace(target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:  # name the file that the caller knows
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _existing_mode(path: Path) -> int | None:
    """Also refuses what a rename would destroy but `open` would not."""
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
