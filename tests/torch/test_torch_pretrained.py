"""`from_pretrained` on GGUF files and other libraries' folders, and on trained models."""

import json
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import fastq4
import fastq4.llm
from fastq4.llm._sources import locate
from fastq4.torch import Fastq4Config, from_pretrained
from support import ROOT, tiny_models
from support import quantized_folders as folders
from support.families import (
    SMOLLM2,
    dequantized_twin,
    formats_of,
    logits_of,
    make_model,
    smollm2_gguf,
)

pytestmark = pytest.mark.transformers

TEXT = (
    "The river rises in the hills to the north of the town, and flows south for forty miles before "
    "it reaches the sea. In the spring, when the snow melts, it often floods the fields on either "
    "side, and the farmers move their cattle to higher ground."
)
T5 = {"d_ff": 256, "d_kv": 32, "num_layers": 2}
ROUTERS = ("mlp.gate", "mlp.router")


def quantized_copy(source, path, format):
    """Writes a GGUF file with its matrices quantized, and returns the tensors."""
    file = fastq4.load(source)
    tensors = {
        name: w if w.ndim == 1 or re.search("gate_inp|bias", name) else fastq4.quantize(w, format)
        for name, w in file.items()
    }
    fastq4.save(path, tensors, file.metadata)
    return tensors


def round_like_the_file(model, format):
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.removesuffix(".weight").endswith((*ROUTERS, "bias")):
            is_transposed = parameter.ndim == 3 and model.config.model_type == "gpt_oss"
            values = parameter.data.mT if is_transposed else parameter.data
            values.copy_(torch.from_numpy(fastq4.dequantize(fastq4.quantize(values, format))))


LLAMA_3_1 = {
    "rope_scaling": tiny_models.LLAMA3_SCALING | {"original_max_position_embeddings": 8192}
}
GGUF_MODELS = {
    **{name: (name, {}) for name in ("llama", "llama3", "llama-linear", "mistral", "mixtral")},
    **{name: (name, {}) for name in ("qwen2", "qwen3", "qwen3-moe", "gemma3", "gpt-oss", "phi3")},
    **{name: (name, {}) for name in ("smollm3", "ministral3")},
    "llama3.1": ("llama3", LLAMA_3_1 | {"max_position_embeddings": 131072}),
    "phi3-4k": ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": tiny_models.YARN}),
}


def assert_gives_logits(model, tiny):
    assert tiny_models.worst_error(tiny_models.logits_of(model), tiny.logits) < 2e-3


@pytest.mark.parametrize("case", GGUF_MODELS)
def test_a_gguf_file_gives_the_logits_of_its_values(case, tmp_path):
    name, changes = GGUF_MODELS[case]
    tiny = tiny_models.Tiny(name, **changes)
    quantized_copy(tiny.write_gguf(tmp_path / "f32.gguf"), tmp_path / "model.gguf", "q4_0")
    model = from_pretrained(tmp_path / "model.gguf", precision="float32")
    assert set(formats_of(model).values()) == {"q4_0"}
    assert all(name.endswith(ROUTERS) for name in model.left_in_floats)
    round_like_the_file(tiny.model, "q4_0")
    assert_gives_logits(model, tiny)
    if case == "llama3.1":
        assert model.config.rope_parameters["rope_type"] == "llama3"

    model.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert np.array_equal(tiny_models.logits_of(again), tiny_models.logits_of(model))


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama-linear", {}, {"rope.scaling.factor": None, "rope.scale_linear": 4.0}),
        (
            "gemma3-pattern",
            {},
            {
                "attention.scale": 50**-0.5,
                "attention.sliding_window_pattern": 2,
                "rope.freq_base_swa": 300.0,
            },
        ),
        ("gemma3", {"final_logit_softcapping": 2.0}, {"final_logit_softcapping": 2.0}),
        (
            "smollm3",
            {"no_rope_layers": [0, 1, 0, 1]},
            {"attention.rope_pattern": [False, True, False, True]},
        ),
    ],
)
def test_the_gguf_keys_that_transformers_ignores_are_applied(name, changes, settings, tmp_path):
    tiny = tiny_models.Tiny(name, **changes)
    path = tiny.write_gguf(tmp_path / "model.gguf", settings)
    assert_gives_logits(from_pretrained(path, dtype="auto"), tiny)


@pytest.mark.parametrize(
    ("architecture", "changes", "settings"),
    [
        ("starcoder2", {"rope_theta": 1e6}, {"rope.freq_base": 1e6}),
        ("stablelm", {"partial_rotary_factor": 0.5}, {"rope.dimension_count": 16}),
        ("t5", T5 | {"feed_forward_proj": "gated-gelu"}, {"attention.key_length": 32}),
        ("t5", T5 | {"feed_forward_proj": "relu"}, {"attention.key_length": 32}),
    ],
)
def test_gguf_files_that_transformers_alone_runs_wrongly(architecture, changes, settings, tmp_path):
    sizes = tiny_models.SIZES | {"initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(architecture, **sizes | changes)
    kind = "AutoModelForSeq2SeqLM" if architecture == "t5" else "AutoModelForCausalLM"
    original = getattr(transformers, kind).from_config(config).eval()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): parameter.data.numpy()
        for name, parameter in original.named_parameters()
    }
    settings = settings | {"block_count": 2, "embedding_length": 128, "feed_forward_length": 256}
    settings |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}_token_id": 1 for key in ("bos", "eos")}
    fastq4.save(tmp_path / "model.gguf", tensors, metadata | {"general.architecture": architecture})
    assert_same_logits(from_pretrained(tmp_path / "model.gguf"), original)


def test_the_first_gguf_files_of_mixtral(tmp_path):
    tiny, changes = tiny_models.Tiny("mixtral", num_local_experts=11), {}
    for key, stack in tiny.gguf_contents()[2].items():
        if "_exps" in key:
            changes |= {key: None} | {key.replace("_exps", f".{e}"): w for e, w in enumerate(stack)}
    path = tiny.write_gguf(tmp_path / "model.gguf", tensors=changes)
    assert_gives_logits(from_pretrained(path, precision="float32"), tiny)


@pytest.mark.parametrize("name", ["qwen2", "mixtral", "qwen3-moe", "gpt-oss"])
def test_a_gguf_file_as_a_model_without_its_head(name, tmp_path):
    tiny, tokens = tiny_models.tiny(name), torch.tensor([[1, 5, 9]])
    path = tiny.write_gguf(tmp_path / "model.gguf")
    model = from_pretrained(path, model_class=transformers.AutoModel, mmap=False)
    path.write_bytes(b"")
    assert_close(model(tokens)[0], tiny.model.model(tokens)[0], atol=1e-4, rtol=1e-4)


def test_float_experts_are_saved_and_loaded_after_quantize_(tmp_path):
    model = make_model("mixtral")
    fastq4.torch.quantize_(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(from_pretrained(tmp_path)), logits_of(model))
    with pytest.raises(ValueError, match=r"load it with fastq4\.torch\.from_pretrained"):
        fastq4.llm.load(tmp_path)


def test_gpt_oss_as_mlx_stores_it_and_with_its_experts_skipped(tmp_path):
    tiny = tiny_models.Tiny("gpt-oss")
    folder = tiny.write_folder(tmp_path / "mlx", tiny.split_experts())
    assert_gives_logits(from_pretrained(folder, precision="float32"), tiny)

    quantized_copy(tiny.write_gguf(tmp_path / "f32.gguf"), tmp_path / "model.gguf", "q4_0")
    from_pretrained(tmp_path / "model.gguf").save_pretrained(tmp_path / "saved")
    round_like_the_file(tiny.model, "q4_0")
    del tiny.logits
    for source in ("model.gguf", "saved"):
        model = from_pretrained(tmp_path / source, precision="float32", skip="experts")
        assert isinstance(model.model.layers[0].mlp.experts.down_proj, torch.nn.Parameter)
        assert_gives_logits(model, tiny)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"prism.hadamard.block_size": 32}}, "'prism.hadamard.block_size' says"),
        ({"settings": {"attention.scale": 0.5}}, "'attention.scale' is 0.5"),
        ({"settings": {"rope.scaling.type": "new"}}, "type 'new' is not supported"),
        ({"tensors": {"rope_freqs.weight": np.ones(3, "f4")}}, "must hold 16 positive"),
        ({"tensors": {"blk.0.new.weight": np.ones(3, "f4")}}, "no place for the tensor"),
        ({"tensors": {"blk.1.ffn_up_exps.weight": None}}, "layer 1's experts have no up weight"),
    ],
)
def test_a_gguf_file_that_would_run_wrongly_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_pretrained(tiny_models.tiny("mixtral").write_gguf(tmp_path / "model.gguf", **changes))


def test_gpt2_from_gguf_is_not_transposed(tmp_path):
    original, tensors = make_model("gpt2"), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 2)
    for name, parameter in original.named_parameters():
        values = parameter.data.T if ".c_" in name and parameter.ndim == 2 else parameter.data
        w = values.numpy()
        if values.ndim == 2:
            w = fastq4.quantize(values, "q4_0")
            values.copy_(torch.from_numpy(fastq4.dequantize(w)))
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = w
    sizes = {"block_count": 2, "embedding_length": 64, "attention.head_count": 2}
    metadata = {f"gpt2.{key}": value for key, value in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}_token_id": 1 for key in ("bos", "eos")}
    fastq4.save(tmp_path / "model.gguf", tensors, metadata | {"general.architecture": "gpt2"})
    for skip in ((), "mlp"):
        model = from_pretrained(tmp_path / "model.gguf", precision="float32", skip=skip)
        assert len(formats_of(model)) == (7 if skip else 11)
        assert_close(logits_of(model), logits_of(original), atol=1e-4, rtol=1e-4)


def test_qwen3_5_from_gguf_matches_transformers_own_loader(tmp_path):
    """Its file has the rows of several layers in another order, and the columns of one."""
    original, tensors = make_model("qwen3_5"), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 2)
    for name, parameter in original.named_parameters():
        key = name.replace("dt_bias", "dt_proj.bias")
        key = names.get_name(key, try_suffixes=(".weight", ".bias"))
        key = key.replace("ffn_norm", "post_attention_norm")
        values = parameter.data.squeeze().numpy()
        values = -np.exp(values) if "A_log" in name else values + ("norm" in name)
        tensors[key] = fastq4.quantize(values, "q8_0") if parameter.ndim == 2 else values
    settings = {
        **{"block_count": 2, "context_length": 64, "full_attention_interval": 2},
        **{"embedding_length": 64, "feed_forward_length": 96},
        **{"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 32},
        **{"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e4},
        **{"rope.dimension_sections": [2, 1, 1, 0], "rope.dimension_count": 8},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2},
        **{"ssm.time_step_rank": 4, "ssm.inner_size": 64},
    }
    metadata = {f"qwen35.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": "qwen35", "tokenizer.ggml.tokens": ["a"] * 100}
    fastq4.save(tmp_path / "model.gguf", tensors, metadata)
    expected = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        gguf_file="model.gguf",
        dtype=torch.float32,
        quantization_config=transformers.GgufConfig(dequantize=True),
    )
    model = from_pretrained(tmp_path, gguf_file="model.gguf", precision="float32")
    assert model.left_in_floats == {}
    assert_close(logits_of(model), logits_of(expected), atol=1e-4, rtol=1e-4)


METHODS = {
    "gptq": (folders.gptq, {"group_size": 32}, folders.gptq_settings(group_size=32)),
    "gptq-desc_act": (
        folders.gptq,
        {"group_size": 32, "desc_act": True},
        folders.gptq_settings(group_size=32, desc_act=True),
    ),
    "awq": (folders.awq, {"group_size": 32}, folders.AWQ | {"group_size": 32}),
    "compressed": (
        folders.compressed,
        {"group_size": 32},
        folders.compressed_settings(group_size=32),
    ),
    "bitsandbytes": (folders.bitsandbytes, {"blocksize": 32}, folders.BITSANDBYTES),
    "modelopt": (folders.modelopt, {}, folders.MODELOPT),
}


def write_both(tmp_path, original, quantized, floats, settings):
    """Returns the model that transformers makes of the float values."""
    config = json.loads(original.config.to_json_string())
    folders.write_folder(tmp_path / "floats", floats, config)
    folders.write_folder(tmp_path / "quantized", quantized, config | settings)
    return type(original).from_pretrained(tmp_path / "floats")


def saved_tensors(model, folder):
    model.save_pretrained(folder)
    return dict(fastq4.load(folder))


def assert_same_logits(model, expected):
    assert_close(logits_of(model), logits_of(expected), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_other_libraries_folders_with_separate_experts(method, tmp_path, rng):
    make, options, settings = METHODS[method]
    original, quantized = make_model("qwen3_moe"), {}
    floats = saved_tensors(original, tmp_path / "original")
    for name, values in floats.items():
        if name.endswith("_proj.weight"):
            parts, floats[name] = make(rng, values.shape, **options)
            quantized |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            quantized[name] = values
    expected = write_both(tmp_path, original, quantized, floats, {"quantization_config": settings})
    model = from_pretrained(tmp_path / "quantized", precision="float32")
    assert_same_logits(model, expected)
    formats = formats_of(model)
    assert formats["model.layers.0.self_attn.q_proj"] in ("affine4", "nf4", "nvfp4")
    # Experts with a column order each cannot share a stack, unless it holds floats.
    in_floats = "model.layers.0.mlp.experts" in model.left_in_floats
    assert in_floats == (method == "gptq-desc_act") and "lm_head" in model.left_in_floats
    assert "lm_head" not in from_pretrained(tmp_path / "quantized", format="q4_0").left_in_floats


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path, rng):
    original, quantized = make_model("gpt_oss"), {}
    floats = saved_tensors(original, tmp_path / "original")
    for name, values in floats.items():
        if name.endswith("_proj"):
            packed, scales, levels, factors = folders.fp4_layer(rng, values.mT.shape, "mxfp4")
            floats[name] = np.ascontiguousarray((levels * factors).mT, np.float32)
            blocks = packed.reshape(*scales.shape, 16)
            quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            quantized[name] = values
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    expected = write_both(tmp_path, original, quantized, floats, settings)
    model = from_pretrained(tmp_path / "quantized", precision="float32")
    assert set(formats_of(model).values()) == {"mxfp4"}
    assert_same_logits(model, expected)
    assert_same_logits(from_pretrained(tmp_path / "quantized", skip="experts"), expected)


def test_a_folder_that_mlx_lm_wrote_gives_its_logits(tmp_path):
    import mlx.core as mx
    from mlx_lm import utils

    make_model("qwen3_moe", tie_word_embeddings=False).save_pretrained(tmp_path / "floats")
    older = {"rope_theta": 1e4, "num_experts": 4}  # the keys of transformers 4
    theirs, config = utils.load_model(tmp_path / "floats", model_config=older)
    theirs, config = utils.quantize_model(theirs, config, 32, 4)
    utils.save_model(tmp_path / "mlx", theirs)
    utils.save_config(config, tmp_path / "mlx" / "config.json")
    model = from_pretrained(tmp_path / "mlx", precision="float32")
    assert formats_of(model)["model.layers.0.mlp.experts.gate_up"] == "affine4"
    tokens = [[5, 9, 33, 70]]
    expected = torch.from_numpy(np.array(theirs(mx.array(tokens))))
    assert_close(model(torch.tensor(tokens)).logits, expected, atol=1e-3, rtol=1e-3)


def test_what_would_run_wrongly_is_refused(tmp_path):
    original = make_model("llama")
    tensors, name = saved_tensors(original, tmp_path / "original"), "model.layers.0.mlp.up_proj"
    config = json.loads(original.config.to_json_string())
    rotated = {"quant_method": "compressed-tensors", "transform_config": {"R1": "hadamard"}}
    cases = [
        ({k: v for k, v in tensors.items() if name not in k}, {}, f"no weights for .*{name}"),
        (tensors | {f"{name}.weight": np.zeros((96, 8), np.uint8)}, {}, "layout that fastq4 lacks"),
        (
            tensors | {f"{name}.act.scales": np.ones(96, "f4")},
            {},
            "scales that fastq4 cannot apply",
        ),
        (tensors, {"quantization_config": {"quant_method": "bitnet"}}, "quantized as 'bitnet'"),
        (tensors, {"quantization_config": rotated}, "'transform_config' in config.json says"),
    ]
    for number, (contents, settings, message) in enumerate(cases):
        with pytest.raises(ValueError, match=message):
            from_pretrained(
                folders.write_folder(tmp_path / str(number), contents, config | settings)
            )
    for file in ("adapter_config.json", "adapter_model.bin"):
        (tmp_path / "original" / file).touch()
    with pytest.raises(ValueError, match="holds an adapter"):
        from_pretrained(tmp_path / "original")
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        from_pretrained(tmp_path / "absent.gguf")


PEAK_MEMORY = """
import sys, torch, transformers, fastq4.torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, modeling_gguf_pytorch_utils
import gguf

def status(key):
    return 1024 * int(open("/proc/self/status").read().split(key)[1].split()[0])

def growth(load):
    open("/proc/self/clear_refs", "w").write("5")  # resets the peak
    before = status("VmRSS:")
    models.append(load())
    print(status("VmHWM:") - before)

models = []
growth(lambda: fastq4.torch.from_pretrained(sys.argv[1]))
config = fastq4.torch.Fastq4Config()
growth(lambda: AutoModelForCausalLM.from_pretrained(sys.argv[2], quantization_config=config))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_quantized_weights(tmp_path):
    path, folder = smollm2_gguf(tmp_path / "model.gguf", "q4_0"), locate(SMOLLM2)
    float_bytes = (folder / "model.safetensors").stat().st_size
    command = [sys.executable, "-c", PEAK_MEMORY, path, folder]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    from_file, from_floats = map(int, printed.split())
    overhead = 35e6  # it includes the pages of PyTorch's code, which differ from build to build
    assert from_file < path.stat().st_size + overhead and from_floats < 0.75 * float_bytes


@torch.no_grad()
@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2"])
def test_a_trained_language_model_predicts_nearly_as_well(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = from_pretrained(name, format="q4_0")
    assert model.left_in_floats == {}
    losses = [float(each(tokens, labels=tokens).loss) for each in (floats, model)]
    assert losses[1] < losses[0] + 0.3


@torch.no_grad()
def test_a_trained_bert_gives_nearly_the_same_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A man is eating food.", "A man is having lunch.", "The stock market fell today."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(name, quantization_config=Fastq4Config())
    assert model.left_in_floats == {}
    floats = transformers.AutoModel.from_pretrained(name)
    ours, twin, theirs = (
        (each(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        for each in (model, dequantized_twin(floats, model), floats)
    )
    assert torch.cosine_similarity(ours, twin).min() > 0.995
    assert torch.cosine_similarity(ours, theirs).min() > 0.95
    related, unrelated = torch.cosine_similarity(ours[:1], ours[1:])
    assert related > 0.5 > 0.2 > unrelated


def test_the_example_in_the_readme(capsys):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if "from_pretrained" in block)
    torch.manual_seed(0)
    exec(code, {})
    assert re.search(r"Paris is( \S+){4}", capsys.readouterr().out)
