"""What a GGUF file may hold: keys and tensors that are applied, ignored or refused."""

import numpy as np
import pytest

from fastq4 import llm
from support.tiny_models import TOKENS, VOCAB, YARN, Tiny, logits_of, tiny, worst_error

PROMPT = TOKENS[:60]  # longer than the tiny models' windows
ONES = np.ones(128, "f4")
GGUF_YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 128,
}
VISION_KEYS = {"vision.block_count": 27, "vision.image_size": 896, "mm.tokens_per_image": 256}
VISION_TENSORS = {"v.blk.0.attn_q.weight": ONES, "mm.mm_soft_emb_norm.weight": ONES}


def error_against(source, path):
    logits = llm.load(path, precision="float32").forward(PROMPT, all_logits=True)
    return worst_error(logits, logits_of(source.model, PROMPT))


def fused_qkv(source):
    """The changes to the tensors that the converter's --fuse-qkv makes."""
    tensors, changes = source.gguf_contents()[2], {}
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        changes[name.replace("attn_q", "attn_qkv")] = np.concatenate([tensors[p] for p in parts])
        changes |= dict.fromkeys(parts)
    return changes


@pytest.mark.parametrize(
    ("name", "config", "settings"),
    [
        ("qwen3", {"rope_scaling": YARN}, GGUF_YARN),
        ("gemma3", {"rope_scaling": YARN}, GGUF_YARN),
        ("gemma3", {"final_logit_softcapping": 2.0}, {"final_logit_softcapping": 2.0}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, {}),
        ("llama", {}, {"attention.head_count": [4, 4], "feed_forward_length": [256, 256]}),
        ("llama", {}, {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        ("llama", {}, {"rope.scaling.factor": 0.0, "rope.scale_linear": 4.0}),
    ],
    ids=str,
)
def test_settings_give_transformers_logits(name, config, settings, tmp_path):
    source = Tiny(name, **config)
    assert error_against(source, source.write_gguf(tmp_path / "model.gguf", settings)) < 1e-4


def test_fused_qkv(tmp_path):
    source = tiny("qwen2")
    path = source.write_gguf(tmp_path / "model.gguf", tensors=fused_qkv(source))
    assert error_against(source, path) < 1e-4
    plain = source.write_gguf(tmp_path / "plain.gguf")
    assert np.array_equal(*(llm.load(p, format="q4_0").forward(PROMPT) for p in (path, plain)))


def test_notes_and_other_parts_are_ignored(tmp_path):
    unread = {"pooling_type": 3, "logit_scale": 2.0, "attention.sliding_window": 8}
    notes = {
        "general.description": "Merged from a LoRA adapter, with no Hadamard rotation",
        "general.sampling.top_k": 40,
        "quantize.imatrix.chunks_count": 125,
        "quantize.rotation": "none",
        "mradermacher.quantize_version": "2",
        "training.lora_rank": 16,
        "transformers.version": "4.50.0",
        "qwen2.expert_count": 8,
    }
    source = tiny("llama")
    path = source.write_gguf(tmp_path / "model.gguf", unread | VISION_KEYS, VISION_TENSORS, notes)
    assert error_against(source, path) < 1e-4


def narrow_gemma(layers, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 4, "query_pre_attn_scalar": 4}
    return Tiny("gemma3", num_hidden_layers=layers, **sizes, **changes)


def test_ollamas_gemma_4b_omits_the_epsilon_and_the_rope_settings(tmp_path):
    source = narrow_gemma(34, rms_norm_eps=1e-6)
    omitted = ["attention.layer_norm_rms_epsilon", "rope.freq_base"]
    settings = VISION_KEYS | dict.fromkeys([*omitted, "rope.scaling.type", "rope.scaling.factor"])
    path = source.write_gguf(tmp_path / "model.gguf", settings, VISION_TENSORS)
    assert error_against(source, path) < 1e-3


def test_ollamas_gemma_1b_renames_the_rope_bases_and_has_a_cap_that_is_not_applied(tmp_path):
    source = narrow_gemma(26, rope_scaling=None, rope_theta=5e4, rope_local_base_freq=300.0)
    settings = {
        "rope.freq_base": None,
        "rope.global.freq_base": 5e4,
        "rope.local.freq_base": 300.0,
        "final_logit_softcapping": 3.0,
    }
    assert error_against(source, source.write_gguf(tmp_path / "model.gguf", settings)) < 1e-3


def test_googles_qat_gemma_has_vision_keys_and_states_its_rope_scaling(tmp_path):
    source = tiny("gemma3")
    assert error_against(source, source.write_gguf(tmp_path / "model.gguf", VISION_KEYS)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba', but .* only .*from_pretrained"),
        ({"metadata": {"prism.hadamard.version": 1}}, "'prism.hadamard.version' says"),
        ({"metadata": {"general.weight_rotation": "r1"}}, "'general.weight_rotation' says"),
        ({"metadata": {"fork.quarot.blocks": [32, 32]}}, "'fork.quarot.blocks' says"),
        ({"settings": {"input_transform": True}}, "'llama.input_transform' says"),
        ({"metadata": {"adapter.type": "lora"}}, "'adapter.type' says"),
        ({"metadata": {"general.type": "adapter"}}, "'adapter', but must be a whole model"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "'rope_factors_short.weight' must"),
        ({"settings": {"expert_count": 8}}, "llama.expert_used_count"),
        ({"settings": {"nextn_predict_layers": 1}}, "nextn_predict_layers"),
        ({"settings": {"rope.dimension_count": 16}}, "dimension_count' is 16, .* only 32"),
        ({"settings": {"attention.causal": False}}, "attention.causal"),
        ({"settings": {"attention.head_count_kv": [2, 4]}}, r"head_count_kv' is \[2, 4\]"),
        ({"settings": {"block_count": None}}, "'llama.block_count' is missing"),
        ({"settings": {"block_count": 1025}}, "from 1 to 1024"),
        ({"settings": {"block_count": 1}}, r"blk.1.attn_k.weight' is not part .*8 more"),
        ({"tensors": {"blk.0.ffn_up.bias": np.ones(256, "f4")}}, "ffn_up.bias' is not part"),
        ({"tensors": {"blk.1.attn_v.scale": np.ones(1, "f4")}}, "attn_v.scale' is not part"),
        ({"tensors": {"blk.1.attn_v.weight.lora_a": ONES}}, "lora_a' is not part"),
        ({"tensors": {"token_embd.weight": None}}, "'token_embd.weight' is missing"),
        ({"tensors": {"token_embd.weight": np.ones(2**22 + 1, "i1")}}, "1 to 4194304"),
        ({"tensors": {"rope_freqs.weight": np.zeros(16, "f4")}}, "16 positive numbers"),
        ({"tensors": {"output.weight": np.ones((VOCAB, 128), "i4")}}, "holds int32"),
    ],
)
def test_refused_files(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        llm.load(tiny("llama").write_gguf(tmp_path / "model.gguf", **changes))


@pytest.mark.parametrize("key", ["quantize.note", "prism.hadamard.version"])
def test_a_key_in_a_later_shard(key, tmp_path):
    source = tiny("llama")
    names = list(source.gguf_contents()[2])
    first, second = (tmp_path / f"split-0000{number}-of-00002.gguf" for number in (1, 2))
    source.write_gguf(first, {}, dict.fromkeys(names[9:]), {"split.no": 0, "split.count": 2})
    source.write_gguf(
        second, {}, dict.fromkeys(names[:9]), {"split.no": 1, "split.count": 2, key: 1}
    )
    if "hadamard" in key:
        with pytest.raises(ValueError, match=key):
            llm.load(first)
    else:
        assert error_against(source, first) < 1e-4


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("qwen3", GGUF_YARN, {}),
        ("llama3", GGUF_YARN, {}),
        ("gemma3", GGUF_YARN | {"rope.scaling.attn_factor": 0.7}, {}),
        ("gemma3", {"final_logit_softcapping": 2.0, "attention.sliding_window_pattern": 0}, {}),
        ("gemma3", {"attention.sliding_window_pattern": [False, True]}, {}),
        ("llama", {"rope.scaling.attn_factor": 1.3, "rope.scale_linear": 2.0}, {}),
        ("llama", {"final_logit_softcapping": 2.0, "attention.sliding_window": 8}, {}),
        ("llama", {"attention.head_count_kv": [2, 2]}, {"blk.1.attn_output.bias": ONES}),
        ("qwen2", {}, fused_qkv),
    ],
)
def test_llama_cpp_gives_the_same_logits(name, settings, tensors, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    tensors = tensors(tiny(name)) if callable(tensors) else tensors
    contents = settings | {"vocab_size": VOCAB}, tensors, {"tokenizer.ggml.model": "none"}
    path = tiny(name).write_gguf(tmp_path / "model.gguf", *contents)
    # llama-cpp-python's own defaults for YaRN would replace the file's.
    unset = {"yarn_attn_factor": -1.0, "yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}
    peer = llama_cpp.Llama(str(path), n_threads=1, logits_all=True, verbose=False, **unset)
    peer.eval(PROMPT)
    expected = np.array(peer.scores[: len(PROMPT)])
    peer.close()
    assert worst_error(llm.load(path).forward(PROMPT, all_logits=True), expected) < 0.02
