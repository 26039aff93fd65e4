"""Quantizes weights so that a layer's outputs change least, given statistics of its inputs."""

from .quantize import quantize

__all__ = ["quantize"]
