"""The hidden files that `atomic_write` fills, and the removal of those that a killed writer left.

A writer keeps its file locked, so a later write to the same folder can tell which are abandoned. On
Windows, having a file open is that lock: no one else can delete it.
"""

import contextlib
import os
import re
import socket
import sys
import time
import zlib
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\..*\.fastq4-([0-9a-f]{8})-[0-9a-f]{12}\.tmp", re.DOTALL)
# Where a lock cannot show that a writer is alive, its file is kept until it is this old.
_ABANDONED_SECONDS = 24 * 60 * 60
# On Windows a writer must close its file before it renames it. This is ample for that moment.
_RENAMING_SECONDS = 60


def name_for(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.fastq4-{_host_tag()}-{os.urandom(6).hex()}.tmp")


def _host_tag() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def create_unnamed(folder: Path, mode: int | None) -> BinaryIO | None:
    """Returns None if the system or the file system has no O_TMPFILE."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
            return _lock_and_set_mode(open(descriptor, "r+b"), mode)
    return None


def create_named(path: Path, mode: int | None) -> BinaryIO:
    while True:
        stream = _lock_and_set_mode(path.open("xb"), mode)
        if path.exists():
            return stream
        stream.close()  # another writer deleted it in the moment before it was locked


def _lock_and_set_mode(stream: BinaryIO, mode: int | None) -> BinaryIO:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(stream, fcntl.LOCK_EX)
        if mode is not None:
            with contextlib.suppress(OSError):  # FAT has no permission bits
                os.fchmod(stream.fileno(), mode)
    return stream


def delete_abandoned(folder: Path) -> None:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for match in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(OSError):  # it is in use, gone, or another user's
            _delete_if_abandoned(folder / match[0], is_from_this_host=match[1] == _host_tag())


if sys.platform == "win32":

    def _delete_if_abandoned(path: Path, is_from_this_host: bool) -> None:
        seconds = _RENAMING_SECONDS if is_from_this_host else _ABANDONED_SECONDS  # clocks differ
        if time.time() - path.lstat().st_mtime > seconds:
            path.unlink()

else:

    def _delete_if_abandoned(path: Path, is_from_this_host: bool) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)  # NFS locks need write access
        try:
            writer_is_gone = is_from_this_host  # a network disk may not share locks between hosts
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                writer_is_gone = False
            status = os.fstat(descriptor)
            is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
            # Its writer may have created the name again since it was opened here.
            if (writer_is_gone or is_old) and os.path.samestat(status, path.lstat()):
                path.unlink()
        finally:
            os.close(descriptor)
