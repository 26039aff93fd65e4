"""`Weights`: a checkpoint as a model's loader wants it."""

import re

from ..checkpoint import Checkpoint, RawTensor, Tensor
from .layer import Layer

# These serve only to round activations and KV caches, which fastq4 does in its own way.
_FOR_ROUNDING = re.compile(r"\.((input|output|[qkv]|kv)_(global_)?(scale|zero_point)|[kv]_bias)$")


class Weights(Checkpoint):
    """Takes over a checkpoint, and leaves out the parts of its quantized layers.

    It never holds a layer twice. One from a mapped file is converted on each access, and not kept.
    One that was read into memory replaces its parts.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        whole = {n: entry for n, entry in checkpoint._entries.items() if n not in checkpoint._parts}
        super().__init__(checkpoint._path, whole, checkpoint.metadata.copy())
        self._whole = whole

    def problem(self, name: str) -> str | None:
        """Why a tensor cannot be used, if that shows without converting it."""
        entry = self._entries.get(name)
        result = self._try(name, entry.check) if isinstance(entry, Layer) else self._build(name)
        return result if isinstance(result, str) else None

    def leftovers(self) -> frozenset[str]:
        """The tensors that quantizers add to a model, and that it is right to run without."""
        layers = {name for name, entry in self._entries.items() if isinstance(entry, Layer)}
        if not layers:
            return frozenset()

        def is_zero_bias(name: str) -> bool:  # AutoGPTQ gives every layer a bias
            module, _, kind = name.rpartition(".")
            entry = self._entries[name]
            is_bias = kind == "bias" and f"{module}.weight" in layers
            return is_bias and isinstance(entry, RawTensor) and not entry.data.any()

        return frozenset(n for n in self._entries if _FOR_ROUNDING.search(n) or is_zero_bias(n))

    def _build(self, name: str) -> Tensor | str:
        entry = self._entries.get(name)
        if isinstance(entry, Layer) and entry.is_mapped:
            return self._try(name, entry.view)
        tensor = super()._build(name)
        if isinstance(entry, Layer):
            del self._whole[name]
        return tensor
