"""Generating tokens: sampling, and where it stops."""

import json

import numpy as np
import pytest

from fastq4 import llm
from fastq4.llm._sampling import Sampler
from support.tiny_models import (
    TOKENS,
    tiny,
)


def test_greedy_generation_matches_transformers(folder):
    import torch

    reply = tiny("llama").model.generate(torch.tensor([TOKENS[:5]]), max_new_tokens=12)[0, 5:]
    model = llm.load(folder, precision="float32")
    assert list(model.generate(TOKENS[:5], 12)) == reply.tolist() and model.position == 17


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
    ("temperature", "top_p", "expected"),
    [
        (1.0, 1.0, [0.1, 0.5, 0.15, 0.25]),
        (0.5, 1.0, [0.029, 0.725, 0.065, 0.181]),
        (1.0, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1.0, 1e-9, [0, 1, 0, 0]),
        (1e-320, 1.0, [0, 1, 0, 0]),
    ],
)
def test_the_distribution_of_samples(temperature, top_p, expected):
    choose, logits = Sampler(temperature, top_p, 0), np.log(np.array([2, 10, 3, 5], "f4")) + 1000
    shares = np.bincount([choose(logits) for _ in range(2000)], minlength=4) / 2000
    assert np.allclose(shares, expected, atol=0.03) and not shares[np.equal(expected, 0)].any()


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"top_p": 0}, {"top_p": 1.5}, {"seed": -1}, {"max_tokens": -1}]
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
