"""Composite operations: short functions over the public operations, each run as one program."""

from .ffn import multi_layer_ffn
from .layer import Layer
from .moe import Experts, moe_ffn
from .pair import q4_matvec_pair
from .transformer import full_layer

__all__ = ["Experts", "Layer", "full_layer", "moe_ffn", "multi_layer_ffn", "q4_matvec_pair"]
