"""`load`: chooses the reader for a path."""

import os
from pathlib import Path

from .checkpoint import Checkpoint
from .gguf import open_gguf
from .mapping import map_file
from .safetensors import open_folder, open_safetensors
from .signatures import identify


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Maps a GGUF file (any shard of a split one), a safetensors file or a model folder.

    The result is a read-only mapping from names to tensors, with `.metadata`. Quantized tensors
    and bf16 matrices are `QTensor`s, bf16 vectors become float32, and the rest are array views.
    No tensor is read until it is used, and the file must not be changed in place meanwhile.

    A damaged file raises `FileFormatError`. So does a tensor of a type that fastq4 lacks, but
    only when it is asked for.
    """
    path = read_path("load", path)
    if path.is_dir():
        return open_folder(path)
    file = map_file(path)
    return open_gguf(file) if identify(file) == "GGUF" else open_safetensors(file)


def read_path(function: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{function}: path must be a string or a Path, not {type(path).__name__}")
    if path == "":  # which Path would take for the current folder
        raise ValueError(f"{function}: path is empty")
    return Path(os.fsdecode(path))
