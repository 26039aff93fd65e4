"""`llm.quantize` on mixtures of experts."""

import numpy as np
import pytest

import fastq4
from fastq4 import llm
from fastq4._layers.moe import Route
from fastq4.llm._quantize.experts import choose_tokens
from support import quantized_folders as quantized
from support.tiny_models import TOKENS, Tiny, tiny, worst_error
from support.vocabularies import write_folder

MIXTURES = ["qwen3-moe", "mixtral", "gpt-oss"]
SAMPLED = [MIXTURES[0], *(pytest.param(n, marks=pytest.mark.thorough) for n in MIXTURES[1:])]
SHORT = {"max_position_embeddings": 64}  # so that the model writes its samples in few steps


def logits(path):
    return llm.load(path, precision="float32").forward(TOKENS[:64], all_logits=True)


def error(path, reference):
    """The median over positions, since a few of them choose another expert."""
    return np.median(np.square(logits(path) - logits(reference)).mean(axis=1))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", SAMPLED)
def test_calibration_lowers_the_error_and_the_router_stays_in_floats(name, tmp_path, out):
    source = tiny(name).write_gguf(tmp_path / "float.gguf", {"context_length": 64})
    llm.quantize(source, plain := tmp_path / "plain.gguf", calibration=None)
    llm.quantize(source, out, tokens=1024)
    assert out.stat().st_size == plain.stat().st_size
    assert error(out, source) < 0.85 * error(plain, source)
    file, router = fastq4.load(out), "blk.1.ffn_gate_inp.weight"
    np.testing.assert_array_equal(file[router], fastq4.load(source)[router])
    assert file["blk.1.ffn_down_exps.weight"].format == "q4_0"


def test_the_closest_tokens_make_up_the_number():
    scores = np.float32([[3, 2, 0], [9, 1, 8], [5, 4, 3.5], [2, 3, 1]])
    chosen = np.array([[0, 1], [0, 2], [0, 1], [1, 0]])
    routed = Route(chosen, np.float32([[8, 2], [7, 3], [6, 4], [9, 1]]), scores)
    for expert, least, tokens, weights in [
        (0, 2, [0, 1, 2, 3], [8, 7, 6, 1]),
        (2, 2, [1, 2], [3, 4]),
    ]:
        found = choose_tokens(routed, expert, least)
        assert (found[0].tolist(), found[1].ravel().tolist()) == (tokens, weights)


def test_an_expert_that_gets_no_token_is_still_sound(tmp_path, out):
    bias = np.float32([0, 0, 0, 0, 0, -1000])
    changes = {"tensors": {"blk.1.ffn_gate_inp.bias": bias}, "settings": {"context_length": 64}}
    source = tiny("gpt-oss").write_gguf(tmp_path / "float.gguf", **changes)
    llm.quantize(source, out, tokens=512)
    for part in ("gate", "up", "down"):
        floats, w = (fastq4.load(f)[f"blk.1.ffn_{part}_exps.weight"][5] for f in (source, out))
        assert np.linalg.norm(fastq4.dequantize(w) - floats) < 0.2 * np.linalg.norm(floats)


def test_a_budget_goes_to_the_stacks_that_matter(tmp_path, out):
    weights, key = dict(tiny("mixtral").weights), "model.layers.0.mlp.experts.down_proj"
    weights[key] = weights[key] / 100
    source = tiny("mixtral").write_folder(tmp_path / "float", weights, **SHORT)
    llm.quantize(source, out, bits=7.5, tokens=512)
    assert 7.2 < 8 * out.stat().st_size / sum(each.size for each in weights.values()) <= 7.5
    first, second = (fastq4.load(out)[f"blk.{i}.ffn_down_exps.weight"] for i in (0, 1))
    assert first.format == "iq4_nl" and second.nbytes > first.nbytes


def test_an_importance_matrix_has_a_row_for_each_expert(rng, tmp_path, out):
    source, name = tiny("mixtral").write_gguf(tmp_path / "float.gguf"), "blk.1.ffn_up_exps.weight"
    tensors = {k: w for k, w in fastq4.load(source).items() if w.ndim > 1 and k.startswith("blk")}
    sums = {k: rng.lognormal(0, 2, w[..., 0, :].shape).astype("f") for k, w in tensors.items()}
    sums[name][3] = 0  # it got no token
    fastq4.save(file := tmp_path / "imatrix.gguf", {f"{k}.in_sum2": x for k, x in sums.items()})
    llm.quantize(source, out, imatrix=file)
    found, plain = (
        np.square(fastq4.dequantize(w) - tensors[name]).sum(axis=1)
        for w in (fastq4.load(out)[name], fastq4.quantize(tensors[name]))
    )
    assert ((found * sums[name]).sum(axis=1) < 0.7 * (plain * sums[name]).sum(axis=1))[:3].all()
    assert found[3].sum() < 1.5 * plain[3].sum()


def test_the_mxfp4_experts_of_gpt_oss_are_copied(rng, tmp_path, out):
    model, stored = tiny("gpt-oss"), {}
    for key, values in model.weights.items():
        if key.endswith(("gate_up_proj", "down_proj")):
            codes, scales, *_ = quantized.fp4_layer(rng, values.swapaxes(1, 2).shape, "mxfp4")
            stored |= {f"{key}_blocks": codes.reshape(*scales.shape, 16), f"{key}_scales": scales}
        else:
            stored[key] = values
    settings = SHORT | {"quantization_config": {"quant_method": "mxfp4"}}
    source = model.write_folder(tmp_path / "float", stored, **settings)
    llm.quantize(source, out, bits=6, tokens=512)
    ours = fastq4.load(out)["blk.1.ffn_down_exps.weight"]
    theirs = fastq4.load(source)["model.layers.1.mlp.experts.down_proj.weight"]
    assert ours.format == "mxfp4"
    np.testing.assert_array_equal(fastq4.dequantize(ours), fastq4.dequantize(theirs))
    with pytest.raises(ValueError, match="copies only to GGUF"):
        llm.quantize(source, tmp_path / "mlx", format="affine4")


def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, out):
    with pytest.raises(ValueError, match="unnormalized weights of experts"):
        llm.quantize(tiny("qwen3-moe").write_folder(tmp_path / "a", norm_topk_prob=False), out)
    with pytest.raises(ValueError, match="layers without experts"):
        llm.quantize(Tiny("qwen3-moe", mlp_only_layers=[0]).write_folder(tmp_path / "b"), out)


@pytest.mark.parametrize("name", SAMPLED)
def test_mlx_lm_runs_the_folder(name, tmp_path):
    mlx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    settings = {"decoder_sparse_step": 1, "mlp_only_layers": [], "head_dim": 32}
    settings |= {"rope_theta": 1e4, "tie_word_embeddings": False}  # mlx-lm has no defaults
    source = tiny(name).write_folder(tmp_path / "float", **settings)
    llm.quantize(source, out := tmp_path / "mlx", format="affine8", calibration=None)
    found = np.array(utils.load_model(out)[0](mlx.array([TOKENS[:8]]))[0])
    assert worst_error(found, logits(out)[:8]) < 0.05 and error(out, source) < 3e-3


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", MIXTURES)
def test_llama_cpp_runs_the_calibrated_file(name, tmp_path, out):
    llama_cpp = pytest.importorskip("llama_cpp")
    source = write_folder(tiny(name).write_folder(tmp_path / "float"))
    llm.quantize(source, out, format="q8_0", tokens=512)
    model = llama_cpp.Llama(str(out), n_ctx=512, logits_all=True, n_threads_batch=1, verbose=False)
    model.eval(TOKENS[:64])
    for expected, bound in ((logits(out), 2e-3), (tiny(name).logits[:64], 1e-2)):
        assert np.median(np.square(model.scores[:64] - expected).mean(axis=1)) < bound
    model.close()
