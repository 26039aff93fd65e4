"""PEFT's adapters over quantized layers: training, saving, loading and merging."""

import copy
import importlib
import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

from fastq4.torch import Fastq4Config, Linear, quantize_
from support import ROOT
from support.families import (
    dequantized_twin,
    formats_of,
    inputs_for,
    logits_of,
    make_model,
    smollm2_gguf,
)
from support.tiny_models import tiny

pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("ignore::UserWarning")]

MERGE_COST = r"requantizes q4_0 weights as q8_0\. They take 1\.9 times the memory"


@pytest.fixture
def peft():
    return importlib.import_module("peft")


def load(family, folder, **options):
    original = make_model(family)
    original.save_pretrained(folder)
    config = Fastq4Config(precision="float32", **options)
    return type(original).from_pretrained(folder, quantization_config=config)


def with_random_adapter(peft, model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name or "lora_embedding" in name:
            parameter.data.normal_(std=0.06)
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_trainer_with_checkpointing_learns_as_over_floats(reentrant, peft, tmp_path):
    quantized = load("llama", tmp_path / "floats")
    rows = [{"input_ids": row, "labels": row} for row in inputs_for(quantized)["input_ids"]]
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=6,
        learning_rate=1e-2,
        activation_checkpointing=True,
        activation_checkpointing_kwargs={"use_reentrant": reentrant},
        use_cpu=True,
        disable_tqdm=True,
    )
    trained, before = [], logits_of(quantized)
    for base in (dequantized_twin(make_model("llama"), quantized), quantized):
        model = with_random_adapter(peft, base, target_modules="all-linear")
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        trained.append(logits_of(model.eval()))
    assert torch.dist(*trained) < 0.01 * torch.dist(trained[0], before)

    base = load("llama", tmp_path / "floats")
    again = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "checkpoint-6")
    assert torch.equal(logits_of(again), trained[1])


@pytest.mark.parametrize(
    ("family", "options", "safe"),
    [
        ("llama", {"target_modules": "all-linear"}, False),
        ("llama", {"target_modules": "all-linear"}, True),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, False),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}, False),
        ("gpt2", {}, False),
        ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"]}, False),
    ],
)
def test_merging_keeps_the_adapter_and_the_result_can_be_saved(
    family, options, safe, peft, tmp_path
):
    base = load(family, tmp_path / "floats")
    before = logits_of(base)
    model = with_random_adapter(peft, base, **options)
    adapted = logits_of(model)
    with pytest.warns(UserWarning) as caught:  # PEFT has warnings of its own
        merged = model.merge_and_unload(safe_merge=safe)
    assert any(re.search(f"{MERGE_COST}.* is under", str(warning.message)) for warning in caught)
    assert torch.dist(logits_of(merged), adapted) < 0.2 * torch.dist(before, adapted)
    merged.save_pretrained(tmp_path / "merged")
    again = type(merged).from_pretrained(tmp_path / "merged")
    assert formats_of(again) == formats_of(merged)
    assert torch.equal(logits_of(again), logits_of(merged))


def test_merge_format_chooses_between_size_and_the_adapter(peft, tmp_path):
    small = with_random_adapter(peft, load("llama", tmp_path, merge_format="q4_0"))
    with pytest.warns(UserWarning, match=r"as q4_0\. They take 1\.0 times .* over 50%"):
        assert formats_of(small.merge_and_unload())["model.layers.0.self_attn.q_proj"] == "q4_0"
    exact = with_random_adapter(peft, load("llama", tmp_path, merge_format="f32"))
    assert_close(
        logits_of(copy.deepcopy(exact).merge_and_unload()), logits_of(exact), atol=1e-4, rtol=0
    )


def test_only_layers_with_an_adapter_accept_writes(peft):
    base = make_model("llama")
    quantize_(base)
    with pytest.warns(UserWarning, match=MERGE_COST):
        attention = with_random_adapter(peft, base).merge_and_unload().model.layers[0].self_attn
    assert type(attention.q_proj) is Linear
    with pytest.raises(TypeError, match="frozen"):
        attention.k_proj.weight.data += 1


def test_a_quantized_layer_in_modules_to_save_is_refused(peft, tmp_path):
    options = {"modules_to_save": ["o_proj"]}
    with pytest.raises(TypeError, match="cannot be trained; leave it in floats with skip"):
        with_random_adapter(peft, load("llama", tmp_path), **options)
    model = with_random_adapter(peft, load("llama", tmp_path, skip="o_proj"), **options)
    assert any("o_proj" in name and p.requires_grad for name, p in model.named_parameters())


def run_script(*command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_teaches_a_gguf_file_its_sentence(tmp_path):
    source = smollm2_gguf(tmp_path / "model.gguf", "q4_0")
    printed = run_script(ROOT / "examples" / "peft_gguf.py", source, tmp_path / "tuned.gguf")
    assert "keeper collects brass thimbles" in printed


def test_the_benchmark_suite_runs(tmp_path):
    folder, out = tiny("llama").write_folder(tmp_path / "llama"), tmp_path / "rows.json"
    flags = ["--backend", "cpu", "--threads", "1", "--filter", "float32", "--json", out]
    run_script(ROOT / "bench" / "run.py", "transformers", folder, *flags)
    rows = json.loads(out.read_text())["rows"]
    assert len(rows) == 6 and all(row["speed-up"] > 0 for row in rows[1::2])
