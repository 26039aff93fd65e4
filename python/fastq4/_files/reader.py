"""`load`: detects what kind of file or folder a path is, and calls the reader for it."""

from __future__ import annotations

import os
from pathlib import Path

from .checkpoint import Checkpoint
from .file import opening_files
from .folder import open_folder
from .gguf import open_gguf
from .safetensors import open_safetensors
from .signatures import identify


def load(path: str | os.PathLike[str], *, mmap: bool = True) -> Checkpoint:
    """Opens a GGUF file (or any shard of a split one), a safetensors file or a model folder.

    Returns a read-only mapping from names to tensors, with `.metadata`. Quantized tensors and bf16
    matrices are `QTensor`s of shape `(..., rows, cols)`, bf16 vectors are converted to float32, and
    the rest are NumPy views. Shapes are in NumPy's order, which is the reverse of ggml's.

    By default the file is memory-mapped: no tensor is read until it is used, and the file must not
    be overwritten in place while its tensors are alive. `mmap=False` reads everything into memory
    instead, so that nothing that happens to the file afterwards has any effect.

    A damaged file raises `FileFormatError`. A tensor of an unsupported type raises it too, but only
    when that tensor is accessed.
    """
    path = as_path("load", path)
    with opening_files(mmap=mmap) as open_file:
        if path.is_dir():
            return open_folder(open_file, path)
        file = open_file(path)
        return open_gguf(open_file, file) if identify(file) == "GGUF" else open_safetensors(file)


def as_path(function: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{function}: path must be a string or a Path, not {type(path).__name__}")
    if path == "":  # Path("") would mean the current folder
        raise ValueError(f"{function}: path is empty")
    return Path(os.fsdecode(path))
