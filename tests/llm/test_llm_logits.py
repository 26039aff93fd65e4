"""Compares each architecture's logits with transformers', at late positions and with the cache."""

import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from fastq4 import llm
from support.tiny_models import (
    CONFIGS,
    TOKENS,
    Tiny,
    logits_of,
    through_the_cache,
    tiny,
    worst_error,
)

with mock.patch("torch.compile", lambda function: function):  # it takes seconds to start
    from transformers.integrations import bitnet

EXACT = 1e-4
IN_GGUF = [name for name in CONFIGS if not name.endswith(("-window", "-pattern"))]


def exact_logits(source):
    return through_the_cache(llm.load(source, precision="float32"))


@pytest.mark.parametrize("name", CONFIGS)
def test_safetensors(name, tmp_path):
    assert worst_error(exact_logits(tiny(name).write_folder(tmp_path)), tiny(name).logits) < EXACT


@pytest.mark.parametrize("name", CONFIGS)
def test_config_as_transformers_5_writes_it(name, tmp_path):
    tiny(name).write_folder(tmp_path)
    tiny(name).model.config.save_pretrained(tmp_path)
    assert worst_error(exact_logits(tmp_path), tiny(name).logits) < EXACT


@pytest.mark.parametrize("name", IN_GGUF)
def test_gguf(name, tmp_path):
    path = tiny(name).write_gguf(tmp_path / "model.gguf")
    assert worst_error(exact_logits(path), tiny(name).logits) < EXACT


@pytest.mark.parametrize("pattern", [2, [True, False]])
def test_gguf_with_gemmas_optional_settings(pattern, tmp_path):
    settings = {
        "attention.sliding_window_pattern": pattern,
        "attention.scale": 50**-0.5,
        "rope.freq_base_swa": 300.0,
    }
    path = tiny("gemma3-pattern").write_gguf(tmp_path / "model.gguf", settings)
    assert worst_error(exact_logits(path), tiny("gemma3-pattern").logits) < EXACT


def test_gguf_implies_the_attention_scale_of_gemma_27b(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "head_dim": 4, "query_pre_attn_scalar": 8}
    model = Tiny("gemma3", num_hidden_layers=62, **sizes)
    ours = llm.load(model.write_gguf(tmp_path / "model.gguf"), precision="float32")
    tokens = list(range(3, 33))
    assert worst_error(ours.forward(tokens), logits_of(model.model, tokens)[-1]) < EXACT


@pytest.mark.parametrize("body", ["language_model.model.", "model.language_model."])
def test_gemma_inside_a_multimodal_checkpoint(body, tmp_path):
    model = tiny("gemma3")
    weights = {key.replace("model.", body): values for key, values in model.weights.items()}
    weights["vision_tower.vision_model.post_layernorm.weight"] = np.ones(4, "f4")
    weights["model.multi_modal_projector.mm_input_projection_weight"] = np.ones((4, 4), "f4")
    model.write_folder(tmp_path, weights)
    config = {"model_type": "gemma3", "text_config": model.config, "vision_config": {"a": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": [2, 106]}))
    assert worst_error(exact_logits(tmp_path), model.logits) < EXACT
    assert llm.load(tmp_path).end_tokens == {2, 106}


def test_mistral_3_with_a_vision_tower(tmp_path):
    text = tiny("ministral3")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Mistral3Config(
        text_config=copy.deepcopy(text.config), vision_config=vision, tie_word_embeddings=False
    )
    whole = transformers.Mistral3ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model.model, text.model.lm_head
    whole.save_pretrained(tmp_path)
    assert worst_error(exact_logits(tmp_path), text.logits) < EXACT


def test_longrope_in_a_folder_follows_the_length_of_the_sequence(tmp_path):
    peer, model = (
        tiny("phi3").model,
        llm.load(tiny("phi3").write_folder(tmp_path), precision="float32"),
    )
    for start, end in ((0, 127), (127, 128), (128, 129), (129, 135), (120, 121)):
        model.truncate(start)
        logits = model.forward(TOKENS[start:end], all_logits=True)
        assert worst_error(logits, logits_of(peer, TOKENS[:end])[start:]) < EXACT

    prompts, alone = [TOKENS[:124], TOKENS[:126], TOKENS[:9]], []
    for prompt in prompts:
        model.reset()
        alone.append(list(model.generate(prompt, 8)))
    assert model.generate_batch(prompts, 8) == alone


def test_phi_3_with_the_code_and_extra_keys_that_microsoft_ships(tmp_path):
    extras = {
        "attention_bias": False,
        "resid_pdrop": 0.1,
        "full_attn_mod": 1,
        "interpolate_factor": 1,
    }
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    tiny("phi3").write_folder(tmp_path, auto_map=auto_map, **extras)
    (tmp_path / "modeling_phi3.py").touch()
    assert worst_error(exact_logits(tmp_path), tiny("phi3").logits) < EXACT


def test_longrope_in_gguf_follows_the_context(tmp_path):
    model = tiny("phi3")
    path, tokens = model.write_gguf(tmp_path / "model.gguf"), TOKENS[:128]
    for context, expected in ((128, logits_of(model.model, tokens)), (129, model.logits[:128])):
        logits = through_the_cache(llm.load(path, context=context, precision="float32"), tokens)
        assert worst_error(logits, expected) < EXACT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shards(dtype, tmp_path):
    model = copy.deepcopy(tiny("qwen2").model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = logits_of(model.float())
    assert worst_error(exact_logits(tmp_path), expected) < EXACT
    assert worst_error(through_the_cache(llm.load(tmp_path)), expected) < 3e-3  # a float16 cache


def write_bitnet(folder, model, linear_class, mode="offline"):
    """Writes a BitNet checkpoint, using transformers' own function to pack the weights."""
    settings = {"quant_method": "bitnet", "linear_class": linear_class, "quantization_mode": mode}
    model.write_folder(folder, quantization_config=settings)
    tensors = {key: torch.tensor(values) for key, values in model.weights.items()}
    for key in [key for key in tensors if "proj" in key]:
        scale = tensors[key].abs().max().reshape(1)
        if mode == "online":
            noise = torch.randn(tensors[key].shape, generator=torch.Generator().manual_seed(0))
            tensors[key] = (tensors[key] + scale * noise).bfloat16()
        else:
            tensors[key] = bitnet.pack_weights(tensors[key].sign().to(torch.int8))
            tensors[f"{key}_scale"] = 1 / scale if linear_class == "bitlinear" else scale
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("linear_class", "mode"),
    [("bitlinear", "offline"), ("autobitlinear", "offline"), ("autobitlinear", "online")],
)
def test_bitnet_checkpoints(linear_class, mode, tmp_path, monkeypatch):
    write_bitnet(tmp_path, tiny("bitnet"), linear_class, mode)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    rounded = logits_of(reference)
    # transformers rounds each token's activations to int8, which hides small faults.
    monkeypatch.setattr(bitnet.ActQuant, "apply", lambda x: x)
    monkeypatch.setattr(bitnet.BitLinear, "activation_quant", lambda _, x: (x, 1.0))
    unrounded = logits_of(reference)
    assert worst_error(exact_logits(tmp_path), unrounded) < EXACT
    fast = through_the_cache(llm.load(tmp_path))
    assert worst_error(fast, unrounded) < worst_error(rounded, unrounded)


def test_bitnet_of_a_width_that_i2_s_cannot_hold(tmp_path):
    model = Tiny("bitnet", intermediate_size=200)
    assert (
        worst_error(exact_logits(write_bitnet(tmp_path, model, "bitlinear")), model.logits) < EXACT
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"format": "q4_0"}),
        ("llama-linear", {"format": "q8_0", "precision": "float32"}),
        ("qwen3", {}),
        ("gemma3-pattern", {"format": "q4_0"}),
        ("bitnet", {}),
        ("gpt-oss", {"format": "mxfp4"}),
    ],
)
def test_logits_have_the_same_bits_however_the_prompt_is_split(name, options, tmp_path):
    model = llm.load(tiny(name).write_folder(tmp_path), **options)
    whole = model.forward(TOKENS, all_logits=True)
    for ends in ([300], [299, 300], [1, 2, 5, 12, 127, 128, 129, 140, 257, 258, 300]):
        for all_logits in (False, True):
            model.reset()
            for start, end in zip([0, *ends], ends, strict=False):
                logits = model.forward(TOKENS[start:end], all_logits=all_logits)
                expected = whole[start:end] if all_logits else whole[end - 1]
                assert logits.tobytes() == expected.tobytes(), (start, end)
