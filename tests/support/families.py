"""Tiny random transformers models of many families, their float twins, and a trained one."""

import copy

import torch
import transformers

from fastq4 import llm
from fastq4.torch import Embedding, Experts, Linear

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 100

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
    **{f"{name}_token_id": 1 for name in ("bos", "eos", "pad")},
}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,  # which no format fits
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_WHISPER = {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
}
_IDS = {key: value for key, value in _TEXT.items() if key.endswith("_id")}
_SEQ2SEQ = _IDS | {"vocab_size": VOCABULARY, "d_model": 64, "decoder_start_token_id": 0}

# By name, the model's class and its settings.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        _IDS | {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 2},
    ),
    "bert": ("BertForMaskedLM", _TEXT),
    "t5": ("T5ForConditionalGeneration", _SEQ2SEQ | {"d_kv": 32, "d_ff": 96, "num_layers": 1}),
    "whisper": (
        "WhisperForConditionalGeneration",
        _SEQ2SEQ | _WHISPER | {"num_mel_bins": 8, "max_source_positions": 6},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": VOCABULARY - 1,
        },
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _DECODER | _EXPERTS | {"norm_topk_prob": True}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma4": (
        "Gemma4ForCausalLM",
        _DECODER
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32}
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", _DECODER | _LINEAR_ATTENTION),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _DECODER | _EXPERTS | _LINEAR_ATTENTION | {"shared_expert_intermediate_size": 32},
    ),
    "phi3": ("Phi3ForCausalLM", _TEXT),
    "gpt_neox": ("GPTNeoXForCausalLM", _TEXT),
    "modernbert": ("ModernBertForMaskedLM", _TEXT | {"cls_token_id": 1, "sep_token_id": 1}),
}


def make_model(family, **settings):
    name, defaults = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(defaults) | settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a lost one
            parameter.data.normal_(std=0.1)
    return model


def inputs_for(model):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(2, VOCABULARY - 1, (2, 7), generator=generator)
    if model.config.model_type == "whisper":
        sound = torch.randn(2, 8, 12, generator=generator)
        return {"input_features": sound, "decoder_input_ids": tokens}
    if model.config.model_type == "llava":
        tokens[:, :4] = VOCABULARY - 1
        return {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}
    if model.config.is_encoder_decoder:
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    return {"input_ids": tokens}


@torch.no_grad()
def logits_of(model):
    return model(**inputs_for(model)).logits


def formats_of(model):
    layers = model.named_modules(remove_duplicate=False)
    return {name: layer.qtensor.format for name, layer in layers if hasattr(layer, "qtensor")}


@torch.no_grad()
def dequantized_twin(original, quantized):
    """A copy of the float model, with the rounded values of each layer that was quantized."""
    twin = copy.deepcopy(original)
    for name, parameter in twin.named_parameters():
        layer, _, key = name.rpartition(".")
        module = quantized.get_submodule(layer)
        if isinstance(module, Linear | Embedding | Experts) and not key.endswith("bias"):
            is_conv1d = isinstance(twin.get_submodule(layer), transformers.Conv1D)
            values = getattr(module, key).T if is_conv1d else getattr(module, key)
            assert torch.dist(values, parameter) < 0.15 * parameter.norm(), name
            parameter.copy_(values)
    return twin


def smollm2_gguf(path, format):
    """Writes the trained model as a GGUF file, with its vocabulary."""
    llm.quantize(SMOLLM2, path, format=format, calibration=None)
    return path
