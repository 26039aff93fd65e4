"""What a folder may hold: settings and tensors that are applied, ignored or refused."""

import json

import numpy as np
import pytest
import torch
import transformers

from fastq4 import llm
from support.tiny_models import LLAMA3_SCALING, TOKENS, VOCAB, YARN, logits_of, tiny, worst_error

PROMPT = TOKENS[:60]  # longer than the tiny models' windows
ONES = np.ones(128, "f4")


def our_logits(folder):
    return llm.load(folder, precision="float32").forward(PROMPT, all_logits=True)


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return logits_of(model, PROMPT)


def is_unchanged(logits, name):
    return worst_error(logits, tiny(name).logits[: len(PROMPT)]) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 0.8}}),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
        ("llama", {"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 1.0}}),
        ("llama", {"rope_parameters": {"rope_theta": 500}}),
        ("mistral", {"rope_parameters": {"type": "linear", "factor": 3}}),
        ("qwen2", {"rope_parameters": {"rope_theta": 500}, "rope_scaling": YARN}),
        ("gemma3-pattern", {"rope_scaling": YARN}),
        ("gemma3-pattern", {"rope_parameters": {"sliding_attention": YARN, "full_attention": {}}}),
        ("gemma3-pattern", {"final_logit_softcapping": 2.0}),
        ("gemma3-pattern", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma3-pattern", {"sliding_window_pattern": 1}),
        (
            "mistral-window",
            {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 32},
        ),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
        ("mixtral", {"sliding_window": 16, "num_experts_per_tok": 1}),
        ("gpt-oss", {"rope_scaling": None, "layer_types": ["full_attention", "sliding_attention"]}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 1]}),
        ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0}),
        *[
            ("llama", {"hidden_act": f"gelu_{alias}"})
            for alias in ("fast", "accurate", "python_tanh")
        ],
    ],
    ids=str,
)
def test_settings_that_change_the_logits(name, changes, tmp_path):
    logits = our_logits(tiny(name).write_folder(tmp_path, **changes))
    assert worst_error(logits, their_logits(tmp_path)) < 1e-4 and not is_unchanged(logits, name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"padding_side": "right", "pad_vocab_size_multiple": 64, "never\x1bseen": [3]}),
        ("llama", {"hidden_activation": "relu2", "final_logit_softcapping": 2.0}),
        ("llama", {"sliding_window": 16, "query_pre_attn_scalar": 1, "num_local_experts": 8}),
        ("llama", {"rope_interleaved": True, "rope_traditional": True}),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": {"factor": 4, "finetuned": 1}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "absent.Model"}, "scale_depth": 1.4}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"attention_bias": False, "rope_scaling": {"mrope_section": [4, 6, 6]}}),
        ("gemma3-pattern", {"hidden_act": "silu", "attn_logit_softcapping": 1.0}),
    ],
    ids=str,
)
def test_settings_that_transformers_does_not_use(name, changes, tmp_path):
    tiny(name).write_folder(tmp_path, **changes)
    assert is_unchanged(our_logits(tmp_path), name) and is_unchanged(their_logits(tmp_path), name)


def test_spellings_that_only_transformers_4_accepts(tmp_path):
    changes = {"max_position_embeddings": 512.0, "tie_word_embeddings": 0, "eos_token_id": 7.0}
    config = tiny("qwen2").write_folder(tmp_path, max_window_layers=None, **changes) / "config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    assert is_unchanged(our_logits(tmp_path), "qwen2") and llm.load(tmp_path).end_tokens == {7}


def test_dynamic_rope_is_refused_past_the_trained_length(tmp_path):
    tiny("llama").write_folder(tmp_path, rope_scaling={"type": "dynamic", "factor": 4.0})
    with pytest.raises(ValueError, match=r"'dynamic' .* trained length, 512"):
        llm.load(tmp_path, context=513)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_traditional": True},
        {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    ],
    ids=str,
)
def test_settings_that_only_mlx_lm_reads(changes, tmp_path):
    mx = pytest.importorskip("mlx.core")
    mlx_llama = pytest.importorskip("mlx_lm.models.llama")
    source = tiny("llama")
    source.write_folder(tmp_path, **changes)
    weights = {name: mx.array(values) for name, values in source.weights.items()}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights, {"format": "mlx"})
    reference = mlx_llama.Model(mlx_llama.ModelArgs.from_dict(source.config | changes))
    reference.load_weights(list(weights.items()))
    logits = our_logits(tmp_path)
    assert worst_error(logits, np.array(reference(mx.array([PROMPT]))[0])) < 1e-4
    assert not is_unchanged(logits, "llama")


def test_a_multimodal_gemma_as_transformers_saves_it(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3-pattern").config | {"final_logit_softcapping": 0.1},
        vision_config=vision | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    assert worst_error(our_logits(tmp_path), logits_of(model, PROMPT)) < 1e-4


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    ],
    ids=["saved without a head", "only the head of a tied pair"],
)
def test_other_names_that_transformers_loads(rename, tmp_path):
    source = tiny("llama")
    source.write_folder(tmp_path, {rename(name): w for name, w in source.weights.items()})
    assert is_unchanged(our_logits(tmp_path), "llama")
    assert is_unchanged(their_logits(tmp_path), "llama")


def test_a_stored_head_is_used_although_the_settings_tie_it(tmp_path):
    head = np.random.default_rng(0).standard_normal((VOCAB, 128), "f4")
    tiny("llama").write_folder(tmp_path, tiny("llama").weights | {"lm_head.weight": head})
    assert worst_error(our_logits(tmp_path), their_logits(tmp_path)) < 1e-4


def test_tensors_that_transformers_skips(tmp_path):
    extras = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.self_attn.rotary_emb.cos_cached",
        "model.layers.2.input_layernorm.weight",
        "model.mtp_layers.0.norm.weight",
        "v_head.summary.weight",
    ]
    tiny("llama").write_folder(tmp_path, tiny("llama").weights | dict.fromkeys(extras, ONES))
    assert is_unchanged(our_logits(tmp_path), "llama")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.mlp.down_proj.weight_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.norm.bias",
        "lm_head.bias",
        "model.hadamard_signs",
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight",
    ],
)
def test_tensors_that_would_change_the_logits_are_refused(name, tmp_path):
    tiny("llama").write_folder(tmp_path, tiny("llama").weights | {name: ONES})
    with pytest.raises(ValueError, match=f"'{name}' is not part of a Llama model"):
        llm.load(tmp_path)


def test_an_adapter_is_refused_but_its_leftover_settings_are_not(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(ValueError, match="holds an adapter"):
        llm.load(tmp_path)
    assert is_unchanged(our_logits(tiny("llama").write_folder(tmp_path)), "llama")
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ValueError, match="holds an adapter"):
        llm.load(tmp_path)


@pytest.mark.parametrize("module", ["modeling_own", "owner/model--modeling_other"])
def test_a_folder_with_its_own_code(module, tmp_path):
    source = tiny("llama")
    (tmp_path / "modeling_own.py").write_text("raise SystemExit")
    own = {"auto_map": {"AutoModelForCausalLM": f"{module}.Model"}, "use_cache": True}
    assert is_unchanged(our_logits(source.write_folder(tmp_path, **own)), "llama")
    with pytest.raises(ValueError, match="'scale_depth' may be read by the folder's own code"):
        llm.load(source.write_folder(tmp_path, scale_depth=1.4, **own))
    with pytest.raises(ValueError, match=r"'model\.gain' is not part"):
        llm.load(source.write_folder(tmp_path, source.weights | {"model.gain": ONES}, **own))


BITNET = {"quant_method": "bitnet"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "olmo2"}, r"'olmo2', but .* only llama.* fastq4\.torch\.from_pretrained"),
        ({"model_type": None}, "'model_type' is missing"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor' is missing"),
        ({"rope_scaling": {"type": "mrope"}}, "'rope_scaling.type' is 'mrope'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor' is missing"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_parameters": {"full_attention": YARN}}, "has only one RoPE"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": YARN}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"model_file": "own.py"}, "model_file"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        ({"quantization_config": {"load_in_8bit": True}}, "load_in_8bit"),
        ({"quantization_config": BITNET | {"use_rms_norm": True}}, "use_rms_norm"),
        ({"quantization_config": BITNET | {"modules_to_not_convert": ["mlp"]}}, "to_not_convert"),
        ({"hidden_size": "128"}, "'hidden_size' is '128', but must be an integer"),
        ({"hidden_size": 2**20 + 1}, "'hidden_size' .* from 1 to 1048576"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4097}, "'num_key_value_heads' .* from 1 to 4096"),
        ({"num_hidden_layers": 1025}, "'num_hidden_layers' .* from 1 to 1024"),
        ({"max_position_embeddings": 1e30}, "max_position_embeddings"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_theta": None}, "'rope_theta' is None"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj.weight' is missing"),
        ({"num_key_value_heads": 4}, r"k_proj.weight' has shape \(64, 128\), .* \(128, 128\)"),
    ],
)
def test_refused_settings(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        llm.load(tiny("llama").write_folder(tmp_path, **changes))
