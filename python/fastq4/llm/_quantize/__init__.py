"""`llm.quantize`: calibrates a float model one layer at a time, and writes it to a file."""

from .run import quantize

__all__ = ["quantize"]
