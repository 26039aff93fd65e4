"""Model files: reads GGUF and safetensors in place, and writes GGUF."""

from ._errors import FileFormatError
from ._load import load
from ._save import save

__all__ = ["FileFormatError", "load", "save"]
