"""Finds the parameter for each tensor of a GGUF file, with transformers' own mappings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._files.errors import quoted
from .._plan import Slot
from . import experts
from .gguf_config import LIKE_LLAMA
from .gguf_rope import ROPE_TENSORS
from .rows import WIDTH
from .source import Router, Source

# transformers has no processor that joins the experts of these models as their files store them.
_WITH_UNMAPPED_EXPERTS = ("mixtral", "gpt_oss")


class GgufSource(Source):
    def prepare(self, model: Any, conversions: list[Any], slots: Mapping[str, Slot]) -> list[Any]:
        from transformers.integrations.gguf import utils

        architecture = self.checkpoint.metadata["general.architecture"]
        if not utils.is_gguf_arch_supported(architecture):
            self._add_with_processor(architecture, model, slots)
            return []
        conversions = utils.get_gguf_conversion_mapping(architecture, model.config)
        router = Router(model, conversions)
        for name in self.checkpoint:
            self.add(name, name, router, slots)
        return conversions

    def _add_with_processor(self, architecture: str, model: Any, slots: Mapping[str, Slot]) -> None:
        """Most architectures have a table of names, and a processor that works on NumPy arrays."""
        from transformers import modeling_gguf_pytorch_utils as legacy

        settings = model.config.to_dict()
        settings |= {name: settings.get(own) for name, own in model.config.attribute_map.items()}
        label = "llama" if architecture in LIKE_LLAMA else architecture
        kind: Any = legacy.TENSOR_PROCESSORS.get(label, legacy.TensorProcessor)
        processor, router = kind(settings), Router(model, [])
        names, done = _map_names(model, processor, architecture), set(ROPE_TENSORS)
        if model.get_output_embeddings() is None:  # such as a classifier
            done.add("output.weight")
        if model.config.model_type in _WITH_UNMAPPED_EXPERTS:
            done |= self.add_experts(experts.IN_GGUF, router, slots)
        tensors: dict[str, torch.Tensor] = {}  # a processor may join experts in here
        context = {"tensor_key_mapping": names, "parsed_parameters": {"tensors": tensors}}
        for name in self.checkpoint:
            if name in done or name.endswith(".input_scale"):  # that serves only 4-bit activations
                continue
            stand_in = self.stand_in(name)
            if stand_in is None or (architecture == "bloom" and "attn_qkv" in name):
                stand_in = None  # Bloom's processor needs the real width
            given = (self.floats(name) if stand_in is None else stand_in).numpy()
            values, key, _ = processor.process(weights=given, name=name, **context)
            if key is None:
                continue
            if key not in names and key.removesuffix(".weight") in names:
                key = key.removesuffix(".weight")  # a bare parameter, such as attention sinks
            if key not in names:
                raise ValueError(
                    f"from_pretrained: transformers has no place for the tensor {quoted(name)} "
                    f"in {type(model).__name__}"
                )
            if stand_in is not None and values.strides[-1] == WIDTH:  # transposed, for a Conv1D
                values = given
            tensors[names[key]] = torch.from_numpy(np.ascontiguousarray(values))
        for key, tensor in tensors.items():
            self.offer(key, tensor, slots.get(key), router.is_transposed(key))


def _map_names(model: Any, processor: Any, architecture: str) -> dict[str, str]:
    """The parameter for each tensor's name."""
    from transformers.modeling_gguf_pytorch_utils import get_gguf_hf_weights_map

    # The tables expect a model with a head, whose names start with the prefix of its body.
    is_bare, prefix = model.base_model is model, model.base_model_prefix
    whole: Any = torch.nn.ModuleDict({prefix: model}) if is_bare else model
    table = "t5" if architecture.startswith("t5") else architecture
    names = get_gguf_hf_weights_map(whole, processor, table, model.config.num_hidden_layers)
    return {key: name.removeprefix(f"{prefix}." if is_bare else "") for key, name in names.items()}
