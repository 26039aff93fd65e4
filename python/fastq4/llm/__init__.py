"""Loads and runs language models, using only fastq4's public operations."""

from ._load import load
from ._model import Model
from ._sampling import Sampler
from ._text.chat import TemplateError
from ._text.tokenizer import ContextError, Tokenizer
from ._tokenizer_source import load_tokenizer

__all__ = [
    "ContextError",
    "Model",
    "Sampler",
    "TemplateError",
    "Tokenizer",
    "load",
    "load_tokenizer",
]
