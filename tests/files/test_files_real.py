"""Checks files against llama.cpp and a published model. They run only if `-m` selects them."""

import ctypes

import gguf
import numpy as np
import pytest

import fastq4
from fastq4.testing import weights_like
from support import model_files as files

WIDTH, VOCABULARY = 256, 40


def tiny_llama(format, normal):
    matrices = dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"], 0.1)
    matrices |= {"attn_output": 0.0, "ffn_down": 0.0}  # so that the layer adds nothing
    floats = {f"blk.0.{name}": size * normal(WIDTH, WIDTH) for name, size in matrices.items()}
    floats |= {name: normal(VOCABULARY, WIDTH) for name in ("token_embd", "output")}
    tensors = {name: weights_like(w, format).pack() for name, w in floats.items()}
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[name] = normal(WIDTH)
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 32,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 4,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"t{n}" for n in range(VOCABULARY - 1)] + ["<0x0A>"],
        "tokenizer.ggml.scores": [0.0] * VOCABULARY,
        "tokenizer.ggml.token_type": [1] * VOCABULARY,
        "split.count": np.uint16(3),
    }
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}, metadata


@pytest.mark.llama_cpp
@pytest.mark.parametrize("alignment", [32, 128])
@pytest.mark.parametrize("format", files.GGML_FORMATS)
def test_llama_cpp_runs_a_saved_model(format, alignment, normal, tmp_path):
    import llama_cpp

    tensors, metadata = tiny_llama(format, normal)
    fastq4.save(tmp_path / "m.gguf", tensors, metadata | {"general.alignment": alignment})
    model = llama_cpp.Llama(str(tmp_path / "m.gguf"), n_ctx=32, logits_all=True, verbose=False)
    tokens = [5, 0, 39]
    model.eval(tokens)
    embedded = fastq4.dequantize(tensors["token_embd.weight"], tokens)
    expected = fastq4.rms_norm(embedded, tensors["output_norm.weight"]) @ tensors["output.weight"].T
    assert np.linalg.norm(model.scores[:3] - expected) < 0.03 * np.linalg.norm(expected)
    model.close()


@pytest.mark.llama_cpp
@pytest.mark.parametrize("mix", ["Q4_0", "Q4_K_M"])
def test_what_llama_cpp_quantizes_loads_whole(mix, normal, tmp_path):
    import llama_cpp

    tensors, metadata = tiny_llama("f16", normal)
    source, target = tmp_path / "f16.gguf", tmp_path / "q.gguf"
    fastq4.save(source, tensors, metadata)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0
    model = fastq4.load(target)
    assert model["output.weight"].format == "q6_k" and sorted(model) == sorted(tensors)
    for theirs in gguf.GGUFReader(target).tensors:
        expected = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_allclose(files.values(model[theirs.name]), expected, atol=1e-6)
    fastq4.save(source, model, model.metadata)
    assert source.read_bytes() == target.read_bytes()


@pytest.mark.download
def test_a_hugging_face_snapshot():
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    model, theirs = fastq4.load(folder), load_file(f"{folder}/model.safetensors")
    assert sorted(model) == sorted(theirs)
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(files.values(model[name]), tensor.float().numpy())
