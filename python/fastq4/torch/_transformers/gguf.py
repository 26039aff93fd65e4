"""Reads a GGUF file's settings and tensor names with transformers' own mappings."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ..._files.checkpoint import Checkpoint
from ..._files.errors import quoted
from ..._files.writer import save
from .._plan import Slot
from .rows import WIDTH
from .source import Router, Source

_EMBEDDING, _ROPE_FACTORS = "token_embd.weight", "rope_freqs.weight"
# Sizes that transformers' mappings omit for some architectures, leaving one model's default.
_SIZES = {
    "attention.key_length": "head_dim",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def read_config(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the config, and the options that are not settings of it."""
    metadata = checkpoint.metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or _EMBEDDING not in checkpoint:
        raise ValueError(f"from_pretrained: {checkpoint._path} does not hold a language model")
    # transformers takes seconds and hundreds of megabytes to parse a vocabulary, and reads only
    # one shard. So it gets a copy of the header, with no vocabulary and with every tensor's name.
    header = {
        key: value
        for key, value in metadata.items()
        if (key.startswith(f"{architecture}.") and ".rope.scaling." not in key)
        or key in ("general.architecture", "general.name")
        or key.endswith("_token_id")
    }
    header["tokenizer.ggml.tokens"] = ["", ""]
    vocabulary = checkpoint._entries[_EMBEDDING].shape[0]
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "header.gguf"), dict.fromkeys(checkpoint, np.zeros(1, "f4")), header)
        found, _ = transformers.PreTrainedConfig.get_config_dict(folder, gguf_file="header.gguf")
    kind = transformers.CONFIG_MAPPING[found["model_type"]]
    found["vocab_size"] = vocabulary
    for key, name in _SIZES.items():
        if hasattr(kind, name) and (size := metadata.get(f"{architecture}.{key}")):
            found.setdefault(name, int(size))
    if hasattr(kind, "query_pre_attn_scalar"):  # Gemma's files omit it, and llama.cpp infers it
        is_27b = (architecture, found["num_hidden_layers"]) in (("gemma2", 46), ("gemma3", 62))
        per_head = found["hidden_size"] // found["num_attention_heads"]
        found["query_pre_attn_scalar"] = per_head if is_27b else found.get("head_dim", per_head)
    config, unused = kind.from_dict(found, return_unused_kwargs=True, **options)
    if "rope_parameters" not in options:
        _add_rope_scaling(config, metadata, f"{architecture}.rope.scaling.")
    return config, unused


def _add_rope_scaling(config: Any, metadata: Mapping[str, Any], prefix: str) -> None:
    """transformers ignores these keys, which would give wrong logits."""
    kind, factor = metadata.get(f"{prefix}type", "linear"), metadata.get(f"{prefix}factor", 0)
    if kind == "none" or factor in (0, 1):
        return
    if kind not in ("linear", "yarn"):
        raise ValueError(f"from_pretrained: RoPE scaling of type {quoted(kind)} is not supported")
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rope.update(rope_type=kind, factor=float(factor))
    if kind == "yarn":
        length = metadata.get(f"{prefix}original_context_length", config.max_position_embeddings)
        rope["original_max_position_embeddings"] = int(length)
        for key in ("beta_fast", "beta_slow"):
            if f"{prefix}yarn_{key}" in metadata:
                rope[key] = float(metadata[f"{prefix}yarn_{key}"])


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
        kind: Any = legacy.TENSOR_PROCESSORS.get(architecture, legacy.TensorProcessor)
        processor = kind(settings)
        names = legacy.get_gguf_hf_weights_map(model, processor)
        tensors: dict[str, torch.Tensor] = {}  # a processor may join experts in here
        context = {"tensor_key_mapping": names, "parsed_parameters": {"tensors": tensors}}
        for name in self.checkpoint:
            if name == _ROPE_FACTORS:
                continue
            stand_in = self.stand_in(name)
            if stand_in is None or (architecture == "bloom" and "attn_qkv" in name):
                stand_in = None  # Bloom's processor needs the real width
            given = (self.floats(name) if stand_in is None else stand_in).numpy()
            values, key, _ = processor.process(weights=given, name=name, **context)
            if key is None:
                continue
            if key not in names:
                raise ValueError(
                    f"from_pretrained: transformers has no place for the tensor {quoted(name)} "
                    f"in {type(model).__name__}"
                )
            if stand_in is not None and values.strides[-1] == WIDTH:  # transposed, for a Conv1D
                values = given
            tensors[names[key]] = torch.from_numpy(np.ascontiguousarray(values))
        router = Router(model, [])
        for key, tensor in tensors.items():
            self.offer(key, tensor, slots.get(key), router.is_conv1d(key))

    def add_rope_factors(self, model: Any) -> None:
        """Llama 3's files hold its RoPE scaling as a divisor for each frequency."""
        if _ROPE_FACTORS not in self.checkpoint:
            return
        for module in model.modules():
            if getattr(module, "rope_type", None) == "default":
                module.inv_freq = module.inv_freq / self.floats(_ROPE_FACTORS)
                model.hf_quantizer.unsavable = (
                    "its RoPE scaling is a tensor of its GGUF file, which config.json cannot hold"
                )
