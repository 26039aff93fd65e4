"""Loads and runs language models, using only fastq4's public operations."""

from ._load import load
from ._model import Model

__all__ = ["Model", "load"]
