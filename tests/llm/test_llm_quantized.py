"""A folder in another library's layout gives the logits of a float model with the same weights."""

import copy
import functools
import json
import tracemalloc

import numpy as np
import pytest
import torch

from fastq4 import llm
from support import quantized_folders as build
from support.quantized_folders import AWQ, BITSANDBYTES, MODELOPT
from support.quantized_folders import compressed_settings as compressed
from support.quantized_folders import gptq_settings as gptq
from support.tiny_models import TOKENS, Tiny, logits_of, tiny, worst_error

PROMPT = TOKENS[:9]
DESC_ACT = functools.partial(build.gptq, group_size=32, desc_act=True), gptq(group_size=32)


def write(folder, model, make, settings, others=()):
    """Replaces the projections. Returns transformers' model with their values."""
    rng, tensors, floats = np.random.default_rng(0), dict(others), copy.deepcopy(model.model)
    for name, array in model.weights.items():
        if not name.endswith("proj.weight"):
            tensors[name] = array
            continue
        parts, values = make(rng, array.shape)
        tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        floats.get_parameter(name).data = torch.from_numpy(values)
    build.write_folder(folder, tensors, model.config | {"quantization_config": settings})
    return floats


@pytest.mark.parametrize(
    ("make", "settings", "options"),
    [
        (*DESC_ACT, {}),
        (*DESC_ACT, {"mmap": False, "pack": False}),
        (build.awq, AWQ, {"mmap": False}),
        (build.compressed, compressed(), {}),
        (functools.partial(build.compressed_fp4, format="mxfp4"), compressed(), {}),
        (functools.partial(build.modelopt, pre_quant_scale=True), MODELOPT, {}),
        (functools.partial(build.bitsandbytes, nested=True), BITSANDBYTES, {"format": "f16"}),
    ],
)
def test_logits(make, settings, options, tmp_path):
    floats = write(tmp_path, tiny("qwen2"), make, settings)
    logits = llm.load(tmp_path, precision="float32", **options).forward(PROMPT)
    tolerance = 1e-2 if "format" in options else 1e-4  # which rounds the head
    assert worst_error(logits, logits_of(floats, PROMPT)[-1]) < tolerance


@pytest.mark.parametrize("mmap", [True, False])
def test_zero_biases_and_the_scales_of_a_kv_cache_are_skipped(mmap, tmp_path):
    bias = "model.layers.1.mlp.down_proj.bias"
    others = {
        bias: np.zeros(128, np.float16),
        "model.layers.0.self_attn.k_scale": np.float32([3]),
        "model.layers.0.self_attn.v_proj.v_scale": np.float32([3]),
    }
    floats = write(tmp_path, tiny("llama"), *DESC_ACT, others)
    logits = llm.load(tmp_path, precision="float32", mmap=mmap).forward(PROMPT)
    assert worst_error(logits, logits_of(floats, PROMPT)[-1]) < 1e-4

    for name in (bias, "model.layers.0.mlp.act.scales"):  # AWQ divides some activations
        write(tmp_path, tiny("llama"), *DESC_ACT, others | {name: np.ones(128, np.float16)})
        with pytest.raises(ValueError, match=f"{name}' is not part"):
            llm.load(tmp_path, mmap=mmap)


def test_a_setting_that_fastq4_lacks_is_refused_before_any_weights_are_read(tmp_path):
    config = tiny("llama").config | {"quantization_config": gptq(rotation=None)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text('{"rotation": "hadamard"}')
    with pytest.raises(ValueError, match=r"'rotation' in config.json or quantize_config.json"):
        llm.load(tmp_path)


@pytest.mark.parametrize("mmap", [True, False])
def test_loading_holds_no_second_copy_of_the_layers(mmap, tmp_path):
    model = Tiny("llama", num_hidden_layers=6, hidden_size=256, intermediate_size=512)
    make = functools.cache(lambda _, shape: build.gptq(np.random.default_rng(0), shape, sym=True))
    write(tmp_path, model, make, gptq())
    llm.load(tmp_path, context=1)  # imports are not to be counted
    tracemalloc.start()
    try:
        llm.load(tmp_path, context=1, mmap=mmap)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * (tmp_path / "model.safetensors").stat().st_size
