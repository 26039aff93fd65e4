"""Loads, runs, quantizes and compares language models."""

from ._compare import Comparison, compare
from ._load import load
from ._model import Model
from ._quantize import quantize
from ._sampling import Sampler
from ._text.chat import TemplateError
from ._text.tokenizer import ContextError, Tokenizer
from ._tokenizer_source import load_tokenizer

__all__ = [
    "Comparison",
    "ContextError",
    "Model",
    "Sampler",
    "TemplateError",
    "Tokenizer",
    "compare",
    "load",
    "load_tokenizer",
    "quantize",
]
