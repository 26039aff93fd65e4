"""A model's configuration in one form for all file types."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._core import _fastq4
from .architectures import Architecture
from .expert_layouts import ExpertLayout
from .rope import RopeConfig

# The largest sizes that a checkpoint may claim. Each is several times what published models have.
MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_EXPERTS = 4096
MAX_HEAD_DIM = _fastq4.MAX_HEAD_DIM
MAX_WIDTH = 1 << 20  # the hidden and intermediate sizes
MAX_VOCAB = 1 << 22
MAX_CONTEXT = 1 << 31


class LayerAttention(NamedTuple):
    """The settings that may differ from one layer to the next."""

    window: int | None
    rope: RopeConfig


class Mixture(NamedTuple):
    """The settings of a mixture of experts."""

    experts: int
    top_k: int
    intermediate: int  # of each expert
    normalize: bool
    layers: Collection[int]  # the others have a plain feed-forward network


class Names(NamedTuple):
    """The names of a checkpoint's modules. Their tensors' names end in ".weight" and ".bias"."""

    embedding: str
    norm: str
    head: str
    layers: str  # the prefix before each layer's number
    modules: Mapping[str, str]  # each field of `Layer`, and its module's name within a layer
    is_ignored: Callable[[str], bool]  # whether a tensor that the decoder does not use is harmless
    fused: Mapping[str, tuple[str, ...]]  # modules that may hold the rows of several fields
    expert_layouts: Sequence[ExpertLayout]
    sinks: str  # a tensor within a layer


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that is needed to build a decoder, apart from the tensors."""

    architecture: Architecture
    names: Names
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: list[LayerAttention]
    trained_context: int
    eps: float
    activation: str
    attn_scale: float | None
    biases: str | None  # which of q, k, v and o have a bias; `None` means whichever are stored
    may_tie: bool  # whether one matrix may serve as both the embedding and the output head
    end_tokens: set[int]
    mixture: Mixture | None = None
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)
    has_dynamic_rope: bool = False  # whether its frequencies change past `trained_context`
    long_rope_by_length: bool = False  # else the context chooses LongRoPE's factors
    rope_style: str = "half"
    norm_offset: float = 0.0
    ternary: str | None = None  # how BitNet weights are stored; see _weights/ternary.py

    @property
    def active_weights(self) -> int:
        """About how many weights of the layers' matrices one token uses."""
        mixture = self.mixture
        inner = mixture.top_k * mixture.intermediate if mixture else self.intermediate
        widths = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * inner
        return len(self.layers) * self.hidden * widths
