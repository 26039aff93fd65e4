"""Connects the layers to transformers, through its registry of quantizers.

transformers' loader renames, stacks and ties the weights of a model whose layers are still its own.
A quantized weight passes through it as a small uint8 stand-in, and the quantizer converts the
layers afterwards. So no architecture's names are repeated here.
"""

from . import quantizer as quantizer  # it registers itself
from .config import Fastq4Config
from .pretrained import from_pretrained

__all__ = ["Fastq4Config", "from_pretrained"]
