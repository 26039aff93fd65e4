"""Generating tokens: sampling, and where it stops."""

import json

import numpy as np
import pytest

from fastq4 import llm
from support.tiny_models import (
    TOKENS,
    tiny,
)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_generation_matches_transformers(penalty, folder):
    import torch

    options = {"repetition_penalty": penalty}
    reply = tiny("llama").model.generate(torch.tensor([TOKENS[:99]]), max_new_tokens=12, **options)
    model = llm.load(folder, precision="float32")
    model.forward(TOKENS[:98])  # the penalty covers what the cache already holds
    assert list(model.generate(TOKENS[98:99], 12, **options)) == reply[0, 99:].tolist()
    assert model.position == 111


def test_truncate(model):
    expected = model.forward(TOKENS[:6])
    model.forward([7, 8]), model.truncate(4)
    assert model.position == 4 and np.array_equal(model.forward(TOKENS[4:6]), expected)
    for n, message in ((7, "at most 6, not 7"), (-1, "at least 0")):
        with pytest.raises(ValueError, match=message):
            model.truncate(n)


def test_generation_stops_at_any_end_token(model, tmp_path):
    sampling = {"temperature": 1.5, "top_p": 0.9, "seed": 1}
    reply = list(model.generate([5], 12, **sampling))
    model.reset()
    assert list(model.generate([5], 12, **sampling | {"seed": 2})) != reply
    tiny("llama").write_folder(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, reply[6]]}))
    model = llm.load(tmp_path, format="q4_0")
    assert model.end_tokens == {0, 2, reply[6]}
    assert list(model.generate([5], 12, **sampling)) == reply[:6] and model.position == 7


def test_end_tokens_of_a_gguf_file(tmp_path):
    metadata = {
        "tokenizer.ggml.tokens": ["a", "</s>", "<end_of_turn>", "<|im_end|>", "<pad>", "b"],
        "tokenizer.ggml.token_type": [1, 3, 3, 1, 3, 1],
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.eot_token_id": 5,
    }
    path = tiny("llama").write_gguf(tmp_path / "model.gguf", metadata=metadata)
    assert llm.load(path).end_tokens == {1, 2, 3, 5}


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"top_k": -1},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"max_tokens": -1},
    ],
)
def test_bad_sampling_arguments_raise_before_iteration(model, bad):
    with pytest.raises(ValueError, match=f"generate: {next(iter(bad))} must"):
        model.generate([1], **{"max_tokens": 1} | bad)


def test_damaged_weights_are_not_sampled_from(tmp_path):
    name, weights = "model.layers.1.mlp.up_proj.weight", tiny("llama").weights
    damaged = weights[name].copy()
    damaged[9, 0] = np.nan
    tiny("llama").write_folder(tmp_path, weights | {name: damaged})
    with pytest.raises(ValueError, match="logits are not finite"):
        next(llm.load(tmp_path).generate([1], 1))
    with pytest.raises(ValueError, match=rf"{name}.*row 9 of w holds NaN"):
        llm.load(tmp_path, format="q4_0")
