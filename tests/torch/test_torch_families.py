"""`Fastq4Config` on tiny models of many families: loading, saving, and what can go wrong."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import fastq4.torch
from fastq4.torch import Fastq4Config, quantize_
from support.families import (
    FAMILIES,
    dequantized_twin,
    formats_of,
    inputs_for,
    logits_of,
    make_model,
)

pytestmark = pytest.mark.transformers

# The last parts of the names of the modules with matrices that stay in floats.
LEFT = {
    "t5": {"relative_attention_bias"},
    "llava": {"fc2"},
    "qwen3_moe": {"gate"},
    "mixtral": {"gate"},
    "gpt_oss": {"router"},
    "qwen3_next": {"gate"},
}


def load_quantized(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, quantization_config=Fastq4Config(**options))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_dequantized_twin_and_survives_saving(family, tmp_path):
    original = make_model(family)
    model = load_quantized(original, tmp_path / "floats", precision="float32")
    assert {name.split(".")[-1] for name in model.left_in_floats} == LEFT.get(family, set())
    logits = logits_of(model)
    assert_close(logits, logits_of(dequantized_twin(original, model)), atol=2e-4, rtol=1e-4)
    model.tie_weights()

    model.save_pretrained(tmp_path / "saved", max_shard_size="40KB")
    in_place = copy.deepcopy(original)
    left = quantize_(in_place, include="all", fallback=True, precision="float32")
    assert left == model.left_in_floats
    in_place.save_pretrained(tmp_path / "state")
    for same in (
        type(model).from_pretrained(tmp_path / "saved"),
        fastq4.torch.from_pretrained(tmp_path / "saved"),
        fastq4.torch.from_pretrained(tmp_path / "floats", format="q4_0", precision="float32"),
        fastq4.torch.from_pretrained(tmp_path / "state", precision="float32"),
        pickle.loads(pickle.dumps(in_place)),
    ):
        assert formats_of(same) == formats_of(model)
        assert torch.equal(logits_of(same), logits)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gpt_oss", "gemma4"])
def test_gradients_reach_the_input(family, tmp_path):
    original = make_model(family)
    model = load_quantized(original, tmp_path, precision="float32")
    grads = []
    for each in (model, dequantized_twin(original, model)):
        seen = []
        each.get_input_embeddings().register_forward_hook(
            lambda _, __, y, seen=seen: seen.append(y.requires_grad_())
        )
        loss = each(**inputs_for(each)).logits.square().mean()
        grads.append(torch.autograd.grad(loss, seen[0]))
    assert_close(*grads, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("format", ["q4_k", "affine4", "nf4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_formats_fall_back_and_a_saved_model_generates_the_same(format, dtype, tmp_path):
    original = make_model("mixtral", intermediate_size=256, tie_word_embeddings=True).to(dtype)
    model = load_quantized(original, tmp_path / "floats", format=format)
    formats = formats_of(model)
    assert formats["model.layers.0.mlp.experts.down"] == format and formats["lm_head"] == "q8_0"
    assert formats["model.layers.0.self_attn.q_proj"] == {"q4_k": "q5_0"}.get(format, format)
    model.save_pretrained(tmp_path / "saved")
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert again.lm_head.qtensor is again.model.embed_tokens.qtensor and again.dtype == dtype
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    first, second = (each.generate(**inputs_for(each), **options) for each in (model, again))
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))


def test_without_fastq4_a_saved_model_is_refused(tmp_path):
    load_quantized(make_model("llama"), tmp_path / "floats").save_pretrained(tmp_path / "config")
    in_place = make_model("gpt2")
    quantize_(in_place, include="all")
    in_place.save_pretrained(tmp_path / "state")
    code = """if True:
        import sys, transformers
        for folder in sys.argv[1:]:
            try:
                transformers.AutoModel.from_pretrained(folder, ignore_mismatched_sizes=True)
            except ValueError as error:
                print(error)
    """
    command = [sys.executable, "-c", code, tmp_path / "config", tmp_path / "state"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("import fastq4.torch before loading it") == 2
    with pytest.raises(ValueError, match=r"load it with fastq4\.torch\.from_pretrained"):
        transformers.AutoModel.from_pretrained(tmp_path / "state")


def test_importing_fastq4_torch_is_enough_and_does_not_import_transformers(tmp_path):
    load_quantized(make_model("llama"), tmp_path / "floats").save_pretrained(tmp_path)
    code = """if True:
        import sys, fastq4.torch
        assert "transformers" not in sys.modules
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        assert type(model.lm_head) is fastq4.torch.Linear
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_skipped_and_new_layers_stay_trainable_and_are_reported(tmp_path):
    make_model("bert").save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    for model in (
        kind.from_pretrained(tmp_path, quantization_config=Fastq4Config(skip="embeddings")),
        fastq4.torch.from_pretrained(tmp_path, format="q4_0", skip="embeddings", model_class=kind),
    ):
        assert model.left_in_floats["bert.embeddings.word_embeddings"] == "skip names it"
        assert (
            model.left_in_floats["classifier"] == "the checkpoint has no quantized weights for it"
        )
        assert model.classifier.weight.requires_grad and logits_of(model).isfinite().all()


def test_a_head_that_is_tied_to_a_skipped_embedding_stays_tied(tmp_path):
    model = load_quantized(make_model("llama"), tmp_path, skip="embed_tokens")
    assert model.left_in_floats["lm_head"] == "its weight is tied to model.embed_tokens.weight"
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_bad_weights_and_options_are_named(tmp_path):
    original = make_model("llama")
    original.model.layers[1].mlp.up_proj.weight.data[3, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layer 'model.layers.1.mlp.up_proj', row 3 .* NaN"):
        load_quantized(original, tmp_path)
    with pytest.raises(ValueError, match="skip has 'nothing'"):
        load_quantized(original, tmp_path, skip="nothing")
    with pytest.raises(ValueError, match="CPU tensors, not 'disk'"):
        type(original).from_pretrained(
            tmp_path, quantization_config=Fastq4Config(), device_map={"": "disk"}
        )
    for options in ({"format": "q3"}, {"include": "norms"}, {"merge_format": "q3"}):
        with pytest.raises(ValueError, match="Fastq4Config: "):
            Fastq4Config(**options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda vector: vector[:-1], "data has 3455 bytes"),
        (lambda vector: vector[9:], "header is missing or damaged"),
        (None, "has shape .* but the model needs"),
    ],
)
def test_a_damaged_saved_model_is_refused(damage, message, tmp_path):
    load_quantized(make_model("llama"), tmp_path / "floats").save_pretrained(tmp_path)
    if damage:
        path, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
        state = safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file(state | {name: damage(state[name])}, path, {"format": "pt"})
    else:
        path = tmp_path / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 128}))
    for load in (transformers.AutoModelForCausalLM.from_pretrained, fastq4.torch.from_pretrained):
        with pytest.raises(ValueError, match=message):
            load(tmp_path)
