"""Reads GGUF and safetensors model files, and writes GGUF."""

from .errors import FileFormatError
from .reader import load
from .writer import save

__all__ = ["FileFormatError", "load", "save"]
