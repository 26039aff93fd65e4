"""Imports the optional packages of the `llm` extra."""

import importlib
from typing import Any


def require(package: str, purpose: str) -> Any:
    """Imports a package of the `llm` extra, or raises an ImportError that says how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        message = f'{purpose} needs {package.partition(".")[0]}: pip install "fastq4[llm]"'
        raise ImportError(message) from error


def require_tokenizers() -> None:
    version = require("tokenizers", "turning text into tokens").__version__
    if not version.startswith("0."):  # version 1 has another API
        raise ImportError(
            f'fastq4 cannot use tokenizers {version}: pip install "tokenizers<1" for an older one'
        )
