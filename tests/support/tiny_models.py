"""Tiny random transformers models of each architecture, which can be saved as folders or GGUF."""

import copy
import functools
import json

import gguf
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

VOCAB, LENGTH = 320, 300
TOKENS = np.random.default_rng(0).integers(VOCAB, size=LENGTH).tolist()

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,  # large, so that ignoring it changes the logits
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# These use the config.json keys of transformers 4, as most checkpoints do.
CONFIGS = {
    "llama": {"model_type": "llama", "rope_theta": 1e5, "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "head_dim": 16, "rope_scaling": LLAMA3_SCALING},
    "llama-linear": {
        "model_type": "llama",
        "attention_bias": True,
        "num_key_value_heads": 4,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    "mistral-window": {"model_type": "mistral", "sliding_window": 40},
    "qwen2": {"model_type": "qwen2", "sliding_window": 40, "max_window_layers": 1},
    "qwen2-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 64, "tie_word_embeddings": True},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3-pattern": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 50,
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "rope_theta": 5e4,
        "rope_local_base_freq": 300.0,
    },
    "bitnet": {"model_type": "bitnet", "tie_word_embeddings": True},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 64},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 6,
        "intermediate_size": 64,
        "head_dim": 32,
        "sliding_window": 24,
        "rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0},
    },
    "phi3": {
        "model_type": "phi3",
        "pad_token_id": 0,
        "sliding_window": 200,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": np.linspace(1, 2, 12).tolist(),
            "long_factor": np.linspace(1.1, 9, 12).tolist(),
        },
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": 0},
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "rope_parameters": YARN
        | {"rope_theta": 1e5, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
}
GGUF_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
}
# The keys under `rope.scaling.` in GGUF, by their names in a folder's YaRN settings.
GGUF_YARN_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "truncate": "yarn_truncate",
    "beta_fast": "yarn_beta_fast",
    "mscale_all_dim": "yarn_log_multiplier",
}


class Tiny:
    def __init__(self, name, **changes):
        self.config = SIZES | CONFIGS[name] | changes
        config = transformers.AutoConfig.for_model(**copy.deepcopy(self.config))
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.weights = {}
        rng = np.random.default_rng(1)
        for key, parameter in self.model.named_parameters():
            values = rng.standard_normal(parameter.shape, dtype=np.float32)
            if "proj_bias" in key or "sinks" in key:
                values *= 4  # so that some of gpt-oss's activations are clamped
            elif values.ndim >= 2:
                values /= values.shape[1 if name == "gpt-oss" else -1] ** 0.5
            else:
                values = 0.3 * values + ("norm" in key and "gemma" not in name)
            if name == "bitnet" and "proj" in key:
                values = np.sign(values) * (np.abs(values) > 0.04) * np.abs(values).max() / 4
            parameter.data, self.weights[key] = torch.from_numpy(values), values

    @functools.cached_property
    def logits(self):
        return logits_of(self.model)

    def write_folder(self, folder, weights=None, **changes):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        save_file(weights or self.weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    def split_experts(self):
        """The weights, with the experts as (out, in) stacks such as `mlp.experts.gate_proj`."""
        weights, is_gpt_oss = {}, self.config["model_type"] == "gpt_oss"
        for key, values in self.weights.items():
            if ".experts." not in key:
                weights[key] = values
                continue
            key = key.replace("_bias", ".bias") if values.ndim == 2 else f"{key}.weight"
            values = values.swapaxes(1, -1) if is_gpt_oss else values
            parts = {key: values}
            if "gate_up" in key:
                halves = (
                    (values[:, 0::2], values[:, 1::2]) if is_gpt_oss else np.split(values, 2, 1)
                )
                parts = {
                    key.replace("gate_up", n): half
                    for n, half in zip(("gate", "up"), halves, strict=True)
                }
            weights |= {name: np.ascontiguousarray(part) for name, part in parts.items()}
        return weights

    def gguf_contents(self):
        """Returns (architecture, settings, tensors) as llama.cpp's converter would write them."""
        config, body = self.model.config, self.model.model
        name = GGUF_ARCHITECTURES.get(config.model_type, config.model_type)
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        dim = body.layers[0].self_attn.head_dim
        settings = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(rope["rope_theta"]),
        }
        if "head_dim" in self.config:
            settings |= {"attention.key_length": dim, "attention.value_length": dim}
        if rope["rope_type"] == "linear":
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
        if name in ("gemma3", "gpt-oss", "phi3"):
            settings["attention.sliding_window"] = config.sliding_window

        if rope["rope_type"] == "yarn":
            settings |= {
                f"rope.scaling.{new}": rope.get(old) for old, new in GGUF_YARN_KEYS.items()
            }
            settings["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
        if hasattr(config, "num_experts"):
            settings["expert_count"] = config.num_experts
            settings["expert_used_count"] = config.num_experts_per_tok
            if name != "llama":
                width = self.config.get("moe_intermediate_size", config.intermediate_size)
                settings["expert_feed_forward_length"] = width

        tensors = {}
        if rope["rope_type"] == "longrope":
            settings["rope.dimension_count"] = 2 * len(rope["long_factor"])
            original = rope["original_max_position_embeddings"]
            settings["rope.scaling.original_context_length"] = original
            settings["rope.scaling.attn_factor"] = body.rotary_emb.attention_scaling
            for kind in ("long", "short"):
                tensors[f"rope_factors_{kind}.weight"] = np.float32(rope[f"{kind}_factor"])

        code = next(code for code, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
        names = gguf.get_tensor_name_map(code, len(body.layers))
        for key, values in self.split_experts().items():
            key += ".weight" * key.endswith("sinks")
            if name in ("llama", "smollm3", "mistral3") and ("q_proj" in key or "k_proj" in key):
                halves = values.reshape(-1, 2, dim // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            if name == "gemma3" and "norm" in key:
                values = values + 1
            if "sub_norm" in key:
                index, *_, module, _ = key.split(".")[2:]
                tensors[f"blk.{index}.{module}.weight"] = values
            else:
                tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = values
        if rope["rope_type"] == "llama3":
            plain = rope["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
            tensors["rope_freqs.weight"] = (plain / body.rotary_emb.inv_freq.numpy()).astype("f4")
        return "bitnet-b1.58" if name == "bitnet" else name, settings, tensors

    def write_gguf(self, path, settings=None, tensors=None, metadata=None):
        """Writes a GGUF file. The arguments add or replace entries, and `None` removes one."""
        name, own_settings, own_tensors = self.gguf_contents()
        prefixed = {f"{name}.{k}": v for k, v in (own_settings | (settings or {})).items()}
        writer = gguf.GGUFWriter(path, name)
        for key, value in (prefixed | (metadata or {})).items():
            if value is not None:
                kinds = gguf.GGUFValueType
                writer.add_key_value(
                    key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value)
                )
        for key, values in (own_tensors | (tensors or {})).items():
            if values is None:
                continue
            if name == "bitnet-b1.58" and values.ndim == 2 and key.startswith("blk"):
                _add_i2_s(writer, key, values)
            else:
                writer.add_tensor(key, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _add_i2_s(writer, name, values):
    """Adds an I2_S tensor in the layout of Microsoft's files. The `gguf` package lacks the type."""
    codes = (np.sign(values) + 1).astype(np.uint8).reshape(-1, 4, 32)
    data = codes[:, 0] << 6 | codes[:, 1] << 4 | codes[:, 2] << 2 | codes[:, 3]
    trailer = np.array([np.abs(values).max(), *[np.nan] * 7], "f4")
    stored = np.concatenate([data.ravel(), trailer.view(np.uint8)]).view(np.int8)
    writer.add_tensor(name, stored, raw_shape=values.shape, raw_dtype=36)


tiny = functools.cache(Tiny)


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def worst_error(logits, expected):
    """The relative error at the worst position."""
    assert logits.shape == expected.shape and logits.dtype == np.float32
    return (np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def through_the_cache(model, tokens=TOKENS):
    """The logits at every position, from a two-chunk prompt, a short prompt and single tokens."""
    model.reset()
    prompts = [model.forward(part, all_logits=True) for part in (tokens[:-20], tokens[-20:-15])]
    return np.vstack([*prompts, *(model.forward([token]) for token in tokens[-15:])])
