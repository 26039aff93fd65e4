"""SmolLM2, which llama.cpp has quantized to ggml's types of 1 to 3 bits, still answers.

Only its `ffn_down` matrices have a width that blocks of 256 divide. The others are Q8_0.
"""

import ctypes

import gguf
import numpy as np
import pytest
import torch
import transformers

import fastq4
from fastq4 import llm
from support.tiny_models import Tiny, worst_error

pytestmark = pytest.mark.llama_cpp

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model this small cannot take these throughout, and their encoders are slow, so one layer each.
RARER = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s", "tq1_0", "tq2_0"]
FORMAT_OF_LAYER = {
    "q2_k": dict.fromkeys(range(30), "q2_k"),
    "q3_k": dict.fromkeys(range(30), "q3_k"),
    "mixed": dict(enumerate(RARER, start=4)),
}


class Trained(Tiny):
    def __init__(self, name):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.config = self.model.config.to_dict()
        self.weights = {key: p.detach().numpy() for key, p in self.model.named_parameters()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model, path = Trained(SMOLLM2), tmp_path_factory.mktemp("smollm2") / "f32.gguf"
    vocabulary = {"vocab_size": model.config["vocab_size"]}
    yield model.write_gguf(path, vocabulary, None, {"tokenizer.ggml.model": "none"})
    path.unlink()


def quantize_with_llama_cpp(source, target, formats):
    """`formats` has the type of each tensor that is not Q8_0. All inputs get equal importance."""
    import llama_cpp

    def terminated(struct, rows):
        return (struct * (len(rows) + 1))(*(struct(*row) for row in rows))

    ones = np.ctypeslib.as_ctypes(np.ones(1536, np.float32))
    types = [(k.encode(), gguf.GGMLQuantizationType[name.upper()]) for k, name in formats.items()]
    importance = [(key.encode(), ones, len(ones)) for key in formats]
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    settings.tt_overrides = terminated(llama_cpp.llama_model_tensor_override, types)
    settings.imatrix = terminated(llama_cpp.llama_model_imatrix_data, importance)
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0


@pytest.mark.parametrize("mix", FORMAT_OF_LAYER)
def test_it_has_the_values_and_logits_of_llama_cpp(mix, source, tmp_path):
    import llama_cpp

    path = tmp_path / "model.gguf"
    formats = {f"blk.{i}.ffn_down.weight": name for i, name in FORMAT_OF_LAYER[mix].items()}
    quantize_with_llama_cpp(source, path, formats)
    ours = fastq4.load(path)
    assert {key: ours[key].format for key in formats} == formats
    for theirs in gguf.GGUFReader(path).tensors:
        if theirs.name in formats:
            expected = gguf.dequantize(theirs.data, theirs.tensor_type)
            np.testing.assert_array_equal(fastq4.dequantize(ours[theirs.name]), expected)

    tokenizer, model = llm.load_tokenizer(SMOLLM2), llm.load(path)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
    answer = tokenizer.decode(list(model.generate(prompt, 12)))
    assert "Paris" in answer

    peer = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    peer.eval(prompt)
    theirs = np.array(peer.scores[len(prompt) - 1])
    peer.close()
    model.reset()
    exact = llm.load(path, precision="float32").forward(prompt)
    errors = [worst_error(logits[None], exact[None]) for logits in (model.forward(prompt), theirs)]
    path.unlink()
    assert max(errors) < 0.2  # llama.cpp rounds activations with one scale for each 256
