"""`Embedding`: an `nn.Embedding` with a frozen quantized table."""

from __future__ import annotations

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .._tensor.qtensor import QTensor
from . import _ops
from ._layer import FrozenLayer, as_weights
from ._operands import LayerWeights


class Embedding(FrozenLayer, nn.Embedding):  # type: ignore[override]
    """Looks up rows of `w`, from indices of shape `(...)` to `(..., embedding_dim)`.

    `w` is `(num_embeddings, embedding_dim)`, and is taken as by `Linear`. Only the rows that are
    looked up are dequantized, to `dtype` or by default float32. `Linear(embedding.qtensor)` is an
    output head that shares the table.
    """

    __module__ = "fastq4.torch"

    def __init__(
        self, w: QTensor | Tensor | ArrayLike, *, dtype: torch.dtype | None = None
    ) -> None:
        nn.Module.__init__(self)  # nn.Embedding.__init__ would allocate a float table
        dtype = torch.float32 if dtype is None else dtype
        if dtype not in _ops.FLOATS:
            raise TypeError(f"Embedding: dtype must be a float type, not {dtype}")
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        self._initialize(LayerWeights.of(as_weights("Embedding", "w", w)), dtype, "fast")

    def _initialize(self, weights: LayerWeights, dtype: torch.dtype, precision: str) -> None:
        self.num_embeddings, self.embedding_dim = weights.header["shape"]
        super()._initialize(weights, dtype, precision)

    def forward(self, input: Tensor) -> Tensor:
        weights, weight_id = self._active_weights()
        if weight_id is not None:
            return nn.functional.embedding(input, self.weight)
        return _ops.look_up(input, weights, self._dtype)
