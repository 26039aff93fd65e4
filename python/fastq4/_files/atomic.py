"""Writes a file atomically: a reader, or a crash, sees either the old file or the whole new one.

The data goes to a temporary file, which is renamed once it is complete. On Linux that file has no
name until then (O_TMPFILE), so a killed process leaves nothing behind. Elsewhere it is a hidden
file that the writer keeps locked, and a later write to the same folder deletes it if it is not.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_NAME = re.compile(r"\..*\.fastq4-([0-9a-f]{8})-[0-9a-f]{12}\.tmp", re.DOTALL)
# Where a lock cannot show that a writer is alive, its file is kept until it is this old.
_ABANDONED_SECONDS = 24 * 60 * 60


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but writes a temporary file and then renames it to `path`.

    The old file is never modified, so memory maps of it stay valid.
    """
    target = Path(os.path.realpath(path))
    mode = _existing_mode(path)
    _delete_abandoned_files(target.parent)
    tag = f"fastq4-{_host_tag()}-{os.urandom(6).hex()}"
    temporary = target.with_name(f".{target.name[:40]}.{tag}.tmp")
    try:
        with contextlib.ExitStack() as streams:  # the lock is held until after the rename
            unnamed = _create_unnamed(target.parent, mode)
            stream = streams.enter_context(unnamed or _create_named(temporary, mode))
            yield stream
            _sync(stream)
            if unnamed and not _link(unnamed, temporary):
                stream = streams.enter_context(_create_named(temporary, mode))
                unnamed.seek(0)
                shutil.copyfileobj(unnamed, stream)
                _sync(stream)
            temporary.replace(target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:  # report `path`, not the temporary file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _host_tag() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _create_unnamed(folder: Path, mode: int | None) -> BinaryIO | None:
    """Returns None if the system or the file system has no O_TMPFILE."""
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except (AttributeError, OSError):
        return None
    return _lock_and_set_mode(open(descriptor, "r+b"), mode)


def _create_named(path: Path, mode: int | None) -> BinaryIO:
    while True:
        stream = _lock_and_set_mode(path.open("xb"), mode)
        if path.exists():
            return stream
        stream.close()  # another writer deleted it in the moment before it was locked


def _lock_and_set_mode(stream: BinaryIO, mode: int | None) -> BinaryIO:
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(stream, fcntl.LOCK_EX)
    if mode is not None:
        with contextlib.suppress(OSError):  # FAT has no permission bits
            os.fchmod(stream.fileno(), mode)
    return stream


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


def _delete_abandoned_files(folder: Path) -> None:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for match in filter(None, map(_TEMPORARY_NAME.fullmatch, names)):
        with contextlib.suppress(OSError):  # it is in use, gone, or another user's
            _delete_if_abandoned(folder / match[0], is_from_this_host=match[1] == _host_tag())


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
