"""Mixtures of experts, in each layout that checkpoints store them in."""

import functools

import pytest
import torch

from fastq4 import llm
from support import quantized_folders as quantized
from support.tiny_models import TOKENS, Tiny, through_the_cache, tiny, worst_error

EXACT = 1e-4


def exact_logits(source, **options):
    return through_the_cache(llm.load(source, precision="float32", **options))


def one_tensor_for_each_expert(model):
    weights = {}
    for key, values in model.split_experts().items():
        if ".experts." in key:
            weights |= {key.replace("experts.", f"experts.{e}."): w for e, w in enumerate(values)}
        else:
            weights[key] = values
    return weights


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "gpt-oss"])
def test_as_save_pretrained_writes_them(name, tmp_path):
    tiny(name).model.save_pretrained(tmp_path)
    assert worst_error(exact_logits(tmp_path, mmap=False), tiny(name).logits) < EXACT


def test_only_some_layers_have_experts(tmp_path):
    model = Tiny("qwen3-moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1])
    assert worst_error(exact_logits(model.write_folder(tmp_path)), model.logits) < EXACT


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_the_stacks_of_mlx(name, tmp_path):
    module = ".experts." if name == "gpt-oss" else ".switch_mlp."
    weights = {k.replace(".experts.", module): v for k, v in tiny(name).split_experts().items()}
    assert (
        worst_error(exact_logits(tiny(name).write_folder(tmp_path, weights)), tiny(name).logits)
        < EXACT
    )


def test_the_first_gguf_files_of_mixtral(tmp_path):
    model, changes = tiny("mixtral"), {}
    for key, stack in model.gguf_contents()[2].items():
        if "_exps" in key:
            changes |= {key: None} | {key.replace("_exps", f".{e}"): w for e, w in enumerate(stack)}
    path = model.write_gguf(tmp_path / "model.gguf", tensors=changes)
    assert worst_error(exact_logits(path), model.logits) < EXACT


@pytest.mark.parametrize("format", ["q4_0", "affine4"])
def test_every_layout_is_quantized_alike(format, tmp_path):
    model = tiny("qwen3-moe")
    fused = llm.load(model.write_folder(tmp_path / "fused"), format=format)
    folder = model.write_folder(tmp_path / "each", one_tensor_for_each_expert(model))
    logits = fused.forward(TOKENS[:20], all_logits=True)
    assert (
        logits.tobytes()
        == llm.load(folder, format=format).forward(TOKENS[:20], all_logits=True).tobytes()
    )
    experts = fused._sequence.decoder.layers[0].experts
    assert (experts.router.format, experts.down.format, experts.down.is_packed) == (
        "f32",
        format,
        True,
    )


def test_a_missing_expert_is_named(tmp_path):
    weights = one_tensor_for_each_expert(tiny("qwen3-moe"))
    del weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts.2.up_proj.weight' is missing"):
        llm.load(tiny("qwen3-moe").write_folder(tmp_path, weights))


def test_the_mxfp4_experts_of_gpt_oss(rng, tmp_path):
    model, stored = Tiny("gpt-oss"), {}
    for key, parameter in model.model.named_parameters():
        if not key.endswith(("gate_up_proj", "down_proj")):
            stored[key] = model.weights[key]
            continue
        codes, scales, levels, factors = quantized.fp4_layer(rng, parameter.mT.shape, "mxfp4")
        stored |= {f"{key}_blocks": codes.reshape(*scales.shape, 16), f"{key}_scales": scales}
        parameter.data = torch.from_numpy(levels * factors).mT
    model.write_folder(tmp_path, stored, quantization_config={"quant_method": "mxfp4"})
    for options in ({}, {"mmap": False, "pack": False}):
        assert worst_error(exact_logits(tmp_path, **options), model.logits) < EXACT


def write_quantized_experts(folder, make_layer, settings):
    """Returns the folder of a Qwen3-MoE with such experts, and one with their values as floats."""
    model = tiny("qwen3-moe")
    floats, stored = one_tensor_for_each_expert(model), {}
    for key, values in floats.items():
        if ".experts." in key:
            parts, floats[key] = make_layer(values.shape)
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        else:
            stored[key] = values
    config = model.config | {"quantization_config": settings}
    return quantized.write_folder(folder / "a", stored, config), model.write_folder(
        folder / "b", floats
    )


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (quantized.modelopt, quantized.MODELOPT),  # down's 32 columns are padded to a block
        (functools.partial(quantized.awq, group_size=32), quantized.AWQ | {"group_size": 32}),
    ],
    ids=["nvfp4", "awq"],
)
def test_experts_that_were_quantized_one_by_one(make, settings, rng, tmp_path):
    folder, floats = write_quantized_experts(tmp_path, functools.partial(make, rng), settings)
    assert worst_error(exact_logits(folder), exact_logits(floats)) < EXACT


def test_experts_with_column_orders_of_their_own_are_refused(rng, tmp_path):
    options = {"group_size": 32, "desc_act": True}
    make = functools.partial(quantized.gptq, rng, **options)
    folder, _ = write_quantized_experts(tmp_path, make, quantized.gptq_settings(**options))
    with pytest.raises(ValueError, match=r"experts\.0\.gate_proj.* column order .* desc_act"):
        llm.load(folder)
