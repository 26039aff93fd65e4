"""Compares a trained model with transformers, and tiny GGUF files with llama.cpp."""

import numpy as np
import pytest
import torch
import transformers

from fastq4 import llm
from fastq4._cli import main
from fastq4.llm import load_tokenizer
from support.tiny_models import (
    CONFIGS,
    TOKENS,
    VOCAB,
    logits_of,
    through_the_cache,
    tiny,
    worst_error,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.download
def test_smollm2_logits():
    tokens = load_tokenizer(SMOLLM2).encode(" ".join(f"{n} is {n:b}." for n in range(99)))[:1000]
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    logits = through_the_cache(llm.load(SMOLLM2, precision="float32"), tokens)
    assert len(tokens) == 1000 and worst_error(logits, logits_of(peer, tokens)) < 1e-3


@pytest.mark.download
def test_smollm2_answers(capsys):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    peer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    expected = peer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert load_tokenizer(SMOLLM2).encode_chat(messages) == expected
    assert main(["generate", SMOLLM2, messages[0]["content"], "-n", "30"]) == 0
    assert "Paris" in capsys.readouterr().out


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "name", [name for name in CONFIGS if not name.endswith(("-window", "-pattern", "bitnet"))]
)
def test_llama_cpp_reads_the_tiny_files_as_we_do(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    settings = {"vocab_size": VOCAB}
    if name == "phi3":  # llama.cpp ignores its window
        settings["attention.sliding_window"] = 0
    if name == "gpt-oss":  # and these two of its YaRN settings
        settings |= {"rope.scaling.yarn_truncate": True, "rope.scaling.yarn_beta_fast": 32.0}
    if count := getattr(tiny(name).model.config, "num_experts", None):
        settings["expert_used_count"] = count  # or rounding would change some tokens' experts
    no_vocabulary = {"tokenizer.ggml.model": "none"}
    path = tiny(name).write_gguf(tmp_path / "model.gguf", settings, None, no_vocabulary)
    peer = llama_cpp.Llama(str(path), n_ctx=512, n_threads=1, logits_all=True, verbose=False)
    peer.eval(TOKENS)
    expected = np.array(peer.scores[: len(TOKENS)])
    peer.close()
    assert worst_error(through_the_cache(llm.load(path)), expected) < 0.02
