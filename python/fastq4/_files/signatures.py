"""Identifies a file from its first bytes, and explains what it is if it is not a model file."""

import os
from pathlib import Path

from .errors import FileFormatError, file_error, quoted
from .file import File, OpenFile

GGUF_MAGIC = b"GGUF"

_OTHER_KINDS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the weights; run `git lfs pull`",
    (b"<!doctype", b"<html", b"<head", b"<!--"): (
        "an HTML page, not the weights; download the file itself, not the page that links to it"
    ),
    (b"<?xml",): "an XML page, not the weights; the download may have been refused",
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch checkpoint; convert it to safetensors",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle; convert it to safetensors",
    (b"\x1f\x8b",): "compressed with gzip; unpack it first",
    (b"lmgg", b"fmgg", b"tjgg"): "in a GGML format from before GGUF; convert the model again",
    (b"fugg",): "big-endian GGUF, and fastq4 reads only little-endian files",
}


def identify(file: File) -> str:
    """Returns "GGUF" or "safetensors". The content decides, not the file name."""
    head = file.read(0, 256).tobytes()
    if GGUF_MAGIC.startswith(head[:4]):
        return "GGUF"
    # Safetensors has no magic number. It starts with the header's length, whose bytes could match
    # any of the other signatures, so it is checked first.
    has_json_header = head[8:].lstrip().startswith(b"{")
    if has_json_header and head[4:8] == bytes(4):
        return "safetensors"

    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signatures, kind in _OTHER_KINDS.items():
        if text.lower().startswith(signatures):
            raise file.error(f"this is {kind}")
    if len(head) > 8 and not any(head):
        raise file.error("the file starts with zeros, as an unfinished download does")
    if len(head) > 8 and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in text[:32]):
        start = quoted(text[:60].decode(errors="replace"))
        raise file.error(f"this is text, not GGUF or safetensors: it starts with {start}")
    if has_json_header or file.path.suffix == ".safetensors":
        return "safetensors"  # it is damaged, and the reader will give a more exact error
    raise file.error(f"this is neither GGUF nor safetensors: it starts with {head[:8]!r}")


def missing_shard_error(asked_for: Path, name: str) -> FileFormatError:
    return file_error(asked_for, f"the shard {quoted(name)} is missing")


def open_shard(open_file: OpenFile, path: Path, kind: str, asked_for: Path) -> File:
    """Opens a shard, which must be of `kind`. `asked_for` is the path that was given to `load`."""
    if not os.path.isfile(path):  # Path.is_file would raise for a name that is too long
        raise missing_shard_error(asked_for, path.name)
    file = open_file(path)
    if (found := identify(file)) != kind:
        raise file.error(f"this shard is {found}, not {kind}")
    return file
