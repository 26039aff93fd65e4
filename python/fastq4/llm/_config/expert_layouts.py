"""The ways in which checkpoints name and arrange the tensors of a layer's experts."""

from collections.abc import Mapping
from typing import NamedTuple

PARTS = ("gate", "up", "down")


class ExpertLayout(NamedTuple):
    """Tensor names within a layer, for each of PARTS.

    A name with "{}" is that of one expert's matrix, and any other is that of a stack. If the gate
    and up have the same name, each expert's rows are the gate's and then up's.
    """

    router: str  # a module
    weights: Mapping[str, str]
    biases: Mapping[str, str] = {}  # if there are any, the router has one too
    is_interleaved: bool = False  # the rows of the gate and up alternate instead
    is_transposed: bool = False  # each matrix is stored as (in, out)

    @property
    def is_fused(self) -> bool:
        return self.weights["gate"] == self.weights["up"]


def _each(pattern: str, names: tuple[str, ...] = PARTS) -> dict[str, str]:
    """Puts each part's name in place of the "*"."""
    return {part: pattern.replace("*", name) for part, name in zip(PARTS, names, strict=True)}


_FUSED = ("gate_up", "gate_up", "down")
_NUMBERED = ("w1", "w3", "w2")

# As mlx-lm names them.
MLX_QWEN = ExpertLayout("mlp.gate", _each("mlp.switch_mlp.*_proj.weight"))
MLX_MIXTRAL = ExpertLayout(
    "block_sparse_moe.gate", _each("block_sparse_moe.switch_mlp.*_proj.weight")
)
MLX_GPT_OSS = ExpertLayout(
    "mlp.router", _each("mlp.experts.*_proj.weight"), _each("mlp.experts.*_proj.bias")
)

# In each list, the first is what a missing tensor's error refers to.
IN_FOLDERS = (
    ExpertLayout("mlp.gate", _each("mlp.experts.{}.*_proj.weight")),
    ExpertLayout("block_sparse_moe.gate", _each("block_sparse_moe.experts.{}.*.weight", _NUMBERED)),
    ExpertLayout("mlp.gate", _each("mlp.experts.*_proj", _FUSED)),  # transformers 5's own
    MLX_QWEN,
    MLX_MIXTRAL,
)
IN_GGUF = (
    ExpertLayout("ffn_gate_inp", _each("ffn_*_exps.weight")),
    ExpertLayout("ffn_gate_inp", _each("ffn_*.{}.weight")),  # the first files of Mixtral
)

_FUSED_BIASES = _each("mlp.experts.*_proj_bias", _FUSED)
GPT_OSS_IN_FOLDERS = (
    # MXFP4 blocks, as `fastq4.load` joins them; and floats.
    ExpertLayout("mlp.router", _each("mlp.experts.*_proj.weight", _FUSED), _FUSED_BIASES, True),
    ExpertLayout("mlp.router", _each("mlp.experts.*_proj", _FUSED), _FUSED_BIASES, True, True),
    MLX_GPT_OSS,
)
GPT_OSS_IN_GGUF = (IN_GGUF[0]._replace(biases=_each("ffn_*_exps.bias")),)
