"""Finds a model's tokenizer: at once for `load_tokenizer`, or on first use for a `Model`."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ._extras import require_tokenizers
from ._sources import Source, locate
from ._text.tokenizer import Tokenizer
from ._text.tokenizer_files import find_vocabulary


def load_tokenizer(source: Source) -> Tokenizer:
    """Loads a tokenizer and its chat template without the model's weights.

    `source` is a tokenizer.json, its folder, a GGUF file or a Hugging Face name.
    """
    require_tokenizers()
    return _started(Tokenizer(locate(source, weights=False)))


class LazyTokenizer:
    """The tokenizer in a model's own files. A model that runs only on ids never needs it."""

    def __init__(self, path: Path, mmap: bool) -> None:
        self._path = find_vocabulary(path).absolute()
        self._version = self._file_version()
        self._tokenizer: Tokenizer | None = None
        if not mmap:  # the files may be gone later; if reading them fails, `get` reports why
            with contextlib.suppress(OSError, ValueError):
                self._tokenizer = Tokenizer(self._path)

    def get(self) -> Tokenizer:
        if self._tokenizer is None:
            if self._file_version() != self._version:
                raise OSError(f"{self._path} has changed since the model was loaded; load it again")
            self._tokenizer = _started(Tokenizer(self._path))
        return self._tokenizer

    def _file_version(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = self._path.stat()
            return status.st_size, status.st_mtime_ns
        return None


def _started(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.decode([])  # starts the child process, which is what finds a damaged file
    return tokenizer
