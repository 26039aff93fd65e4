"""Tests of loading a model, its KV cache, sampling, and the errors for bad input."""

import copy
import gc
import itertools
import json
import pickle
import shutil
import sys
import tracemalloc
import types
import weakref

import numpy as np
import pytest

import fastq4
from fastq4 import llm
from fastq4.llm import _convert, _decoder
from fastq4.llm._sampling import Sampler
from support.tiny_models import (
    TOKENS,
    VOCAB,
    Tiny,
    logits_of,
    through_the_cache,
    tiny,
    worst_error,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny("llama").write_folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return llm.load(folder, format="q4_0")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_cache(duplicate, model):
    model.forward([5, 6])
    branch = duplicate(model)
    logits = branch.forward([7])
    assert (branch.position, model.position) == (3, 2)
    np.testing.assert_array_equal(model.forward([7]), logits)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)


def test_any_split_of_a_sequence_gives_the_same_logits(model):
    whole = model.forward(TOKENS, all_logits=True)
    assert (model.position, model.context, model.vocab_size) == (len(TOKENS), 512, VOCAB)
    assert worst_error(through_the_cache(model), whole) < 0.03
    model.reset()
    assert np.array_equal(model.forward(np.array(TOKENS, np.uint16)), whole[-1])
    assert model.forward(iter([5]), all_logits=True).shape == (1, VOCAB)


def test_one_token_runs_as_one_program(model, monkeypatch):
    dispatch, calls = fastq4._backends.dispatch._run_on_cpu, []
    monkeypatch.setattr(
        fastq4._backends.dispatch, "_run_on_cpu", lambda *a: calls.append(dispatch(*a))
    )
    for token in TOKENS[:3]:
        model.forward([token])
    assert len(calls) == 3


def test_a_prompt_runs_in_chunks_and_only_its_last_token_reaches_the_head(model, monkeypatch):
    seen = []

    def spy(function):
        return lambda w, x, *rest, **keywords: (
            seen.append(x.shape) or function(w, x, *rest, **keywords)
        )

    monkeypatch.setattr(_decoder, "full_layer", spy(fastq4.full_layer))
    monkeypatch.setattr(_decoder, "q4_matvec", spy(fastq4.q4_matvec))
    model.forward(TOKENS)
    assert seen == [(256, 128), (256, 128), (44, 128), (44, 128), (128,)]


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([VOCAB], ValueError, "at most 319, not 320"),
        ([*TOKENS, -1], ValueError, "at least 0, not -1"),
        ([2**70], ValueError, "at most 319"),
        ([1] * 510, ValueError, "holds 3 tokens of a context of 512, and 510 more"),
        (itertools.repeat(1), ValueError, "over 512 more"),
        ([], ValueError, "empty"),
        ([1.0], TypeError, "integer, not float"),
        ([[1, 2]], TypeError, "integer, not list"),
        ("hello", TypeError, "token ids, not str"),
        (7, TypeError, "token ids, not int"),
    ],
)
def test_bad_tokens_leave_the_cache_unchanged(model, tokens, error, message):
    model.forward(TOKENS[:3])
    with pytest.raises(error, match=message):
        model.forward(tokens)
    with pytest.raises(error, match=message):
        model.generate(tokens, 1)
    assert model.position == 3


def test_an_interrupted_prompt_leaves_the_cache_unchanged(model, monkeypatch):
    model.forward(TOKENS[:3])
    expected = model.forward(TOKENS[3:5])
    model.reset()
    model.forward(TOKENS[:3])
    turns = iter(range(4))

    def fail_in_the_second_chunk(*arguments, **keywords):
        if next(turns) == 3:
            raise KeyboardInterrupt
        return fastq4.full_layer(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_decoder, "full_layer", fail_in_the_second_chunk)
        model.forward(TOKENS)
    assert model.position == 3 and np.array_equal(model.forward(TOKENS[3:5]), expected)


def test_an_interrupt_at_any_line_leaves_the_model_usable(folder):
    """Covers the interrupts that arrive during `reset`, and during the repair after another one."""
    model = llm.load(folder)
    model.forward([1]), model.reset()
    expected = {n: (model.reset(), model.forward([*TOKENS[:n], 9, 9]))[1] for n in (0, 2, 4, 5)}
    files = (_decoder.__file__, sys.modules[type(model).__init__.__module__].__file__)

    for stop in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, lines=lines, stop=stop):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename in files else None

        model.reset(), model.forward(TOKENS[:7]), model.reset()
        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            model.forward(TOKENS[:2]), model.forward(TOKENS[2:4]), model.forward(TOKENS[4:5])
            model.reset()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        position = model.position
        assert worst_error(model.forward([9, 9]), expected[position]) < 1e-2
    assert stop > 50


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_without_mmap_the_files_may_be_overwritten(kind, tmp_path):
    source = tiny("qwen2")  # its embedding is not tied, so it is used in place
    path = (
        source.write_gguf(tmp_path / "m.gguf") if kind == "gguf" else source.write_folder(tmp_path)
    )
    model = llm.load(path, precision="float32", mmap=False)
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert worst_error(model.forward(TOKENS), source.logits[-1]) < 1e-4


def test_without_mmap_each_tensor_is_freed_once_it_is_packed(tmp_path):
    source = Tiny("llama", num_hidden_layers=12)
    metadata = fastq4.load(source.write_gguf(tmp_path / "floats.gguf")).metadata
    tensors = source.gguf_contents()[2]
    path = tmp_path / "q8_0.gguf"
    fastq4.save(
        path,
        {n: fastq4.quantize(w, "q8_0") if w.ndim == 2 else w for n, w in tensors.items()},
        metadata,
    )
    tracemalloc.start()
    try:
        llm.load(path, mmap=False, context=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / path.stat().st_size < 1.5


@pytest.mark.parametrize("lengths", [[6], [3, 3], [1] * 6], ids=str)
def test_a_value_too_large_for_float16_widens_the_cache(lengths, tmp_path):
    """The first layer's values are huge for token 7, and only for it."""
    source = Tiny("qwen2")
    embedding = source.weights["model.embed_tokens.weight"]
    embedding[:, 0], embedding[7, 0] = 0, 1
    source.weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e6
    tokens = [3, 4, 5, 6, 7, 8]
    model = llm.load(source.write_folder(tmp_path))
    before = model.forward(tokens[:4])
    model.reset()

    for part in np.split(tokens, np.cumsum(lengths)[:-1]):
        logits = model.forward(part)
    assert worst_error(logits, logits_of(source.model, tokens)[-1]) < 1e-4
    assert np.array_equal(copy.copy(model).forward([9]), model.forward([9])) and model.position == 7
    model.reset()
    assert np.array_equal(model.forward(tokens[:4]), before)


def test_the_default_context_and_a_full_cache(folder, tmp_path):
    assert (
        llm.load(tiny("llama").write_folder(tmp_path, max_position_embeddings=9999)).context == 4096
    )
    model = llm.load(folder, context=4)
    model.end_tokens.clear()
    tokens = model.generate([5, 6], 9)
    next(tokens), next(tokens)
    with pytest.raises(ValueError, match="the cache is full"):
        next(tokens)
    assert model.position == 4


def test_a_dropped_model_is_freed_at_once(folder):
    model = llm.load(folder, format="q4_0")
    model.forward([1]), model.forward([1, 2])
    weights = weakref.ref(model._decoder.head)
    gc.disable()
    try:
        del model
        assert weights() is None
    finally:
        gc.enable()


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


def test_quantizing_while_loading(format, tmp_path, monkeypatch):
    """Compares with a float model that holds the same values. Each matrix takes several chunks."""
    monkeypatch.setattr(_convert, "_CHUNK_WEIGHTS", 10000)
    source = tiny("llama", hidden_size=256, num_hidden_layers=1)
    path = source.write_folder(tmp_path / "floats")
    rounded = {
        name: fastq4.dequantize(fastq4.quantize(w, format if "proj" in name else head))
        for name, w in source.weights.items()
        if w.ndim == 2
        for head in [format if format in ("affine8", "f32", "f16", "bf16") else "q8_0"]
    }
    peer = llm.load(
        source.write_folder(tmp_path / "peer", source.weights | rounded), precision="float32"
    )
    expected = peer.forward(TOKENS[:20])
    exact = llm.load(path, format=format.upper(), precision="float32")
    assert worst_error(exact.forward(TOKENS[:20]), expected) < 1e-4
    packed, in_place = (llm.load(path, format=format, pack=pack) for pack in (True, False))
    logits = packed.forward(TOKENS[:20])
    assert worst_error(logits, expected) < 0.04
    assert np.array_equal(in_place.forward(TOKENS[:20]), logits)
    assert not in_place._decoder.layers[0].q.is_packed


@pytest.mark.parametrize(
    ("format", "fallback"),
    [
        ("q4_k", "q5_0"),
        ("q5_k", "q5_1"),
        ("q6_k", "q8_0"),
        ("iq4_xs", "iq4_nl"),
        ("i2_s", "q8_0"),
        ("affine4", "affine4"),
    ],
)
def test_a_width_that_does_not_fit_the_format_takes_its_fallback(format, fallback, tmp_path):
    tiny("llama", hidden_size=96, head_dim=10).write_folder(tmp_path)
    layer = llm.load(tmp_path, format=format)._decoder.layers[0]
    assert (layer.down.format, layer.up.format, layer.o.format) == (format, fallback, "f32")
    assert layer.up.group_size == 32 and layer.up.is_packed


def test_quantized_weights_are_not_quantized_again(tmp_path):
    path = tiny("bitnet").write_gguf(tmp_path / "model.gguf")
    decoder = llm.load(path, format="q4_0")._decoder
    assert (decoder.layers[0].q.format, decoder.head.format) == ("i2_s", "q8_0")


def test_an_mlx_folder(tmp_path):
    mx = pytest.importorskip("mlx.core")
    source, stored, rounded = tiny("qwen3"), {}, {}
    for name, values in source.weights.items():
        stored[name] = rounded[name] = values
        if values.ndim == 2:
            planes = mx.quantize(mx.array(values))
            names = (name.replace("weight", plane) for plane in ("weight", "scales", "biases"))
            stored |= dict(zip(names, map(np.array, planes), strict=True))
            rounded[name] = np.array(mx.dequantize(*planes))
    settings = {"group_size": 64, "bits": 4}
    source.write_folder(tmp_path / "a", stored, quantization=settings, quantization_config=settings)
    source.write_folder(tmp_path / "b", rounded)
    logits = (llm.load(tmp_path / name, precision="float32").forward(TOKENS) for name in "ab")
    assert worst_error(*logits) < 1e-4


def test_bad_sources_and_arguments(folder, tmp_path):
    for missing in ("", "model.gguf", "models/model.gguf", tmp_path / "none"):
        with pytest.raises(FileNotFoundError, match="is no file or folder"):
            llm.load(missing)
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        llm.load(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(fastq4.FileFormatError, match="cannot be read as JSON"):
        llm.load(tmp_path)
    with pytest.raises(ValueError, match="give its folder"):
        llm.load(folder / "model.safetensors")
    with pytest.raises(TypeError, match="source must be a path"):
        llm.load(None)
    for bad in ({"format": "q3"}, {"context": 0}, {"precision": "low"}, {"backend": "tpu"}):
        with pytest.raises(ValueError, match=f"load: .*{next(iter(bad))}"):
            llm.load(folder, **bad)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake hub. It serves the returned folder as owner/model, and downloads to tmp_path/cache."""
    served, cache = tmp_path / "served", tmp_path / "cache"

    def snapshot_download(repo, allow_patterns):
        if repo != "owner/model":
            raise RuntimeError("404")
        cache.mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in served.glob(pattern)):
            shutil.copy(file, cache)
        return str(cache)

    fake_hub = types.SimpleNamespace(snapshot_download=snapshot_download)
    tiny("llama").write_gguf(tiny("llama").write_folder(served) / "tiny.gguf")
    monkeypatch.setitem(sys.modules, "huggingface_hub", fake_hub)
    return served


def test_a_hugging_face_name(hub, tmp_path):
    assert llm.load("owner/model").vocab_size == VOCAB
    assert not (tmp_path / "cache" / "tiny.gguf").exists()
    assert llm.load("owner/model/tiny.gguf").vocab_size == VOCAB
    with pytest.raises(FileNotFoundError, match=r"has no other\.gguf"):
        llm.load("owner/model/other.gguf")
    with pytest.raises(OSError, match="downloading it failed: 404"):
        llm.load("owner/other")


def test_an_unknown_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    tiny("llama").write_folder(hub, model_type="mamba")
    with pytest.raises(ValueError, match="mamba"):
        llm.load("owner/model")
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["config.json"]


def test_a_local_model_needs_only_numpy(folder, run_python):
    printed = run_python(f"""
        import sys
        sys.modules.update(dict.fromkeys(["huggingface_hub", "jinja2", "tokenizers", "torch"]))
        import fastq4.llm
        print(fastq4.llm.load({str(folder)!r}).forward([1, 2]).shape)
        try:
            fastq4.llm.load("owner/model")
        except ImportError as error:
            print(error)
    """)
    assert printed.startswith("(320,)") and "huggingface_hub: pip install 'fastq4[llm]'" in printed


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_the_file_are_released(tmp_path, run_python):
    source = Tiny("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=3)
    quantized = {
        name: fastq4.quantize(w, "q8_0") if w.ndim == 2 else w
        for name, w in source.gguf_contents()[2].items()
    }
    floats = source.write_gguf(tmp_path / "floats.gguf")
    fastq4.save(tmp_path / "q8_0.gguf", quantized, fastq4.load(floats).metadata)
    printed = run_python(r"""
        import os, re, fastq4.llm
        for name in ("floats.gguf", "q8_0.gguf"):
            opened = fastq4.load(name)  # keeps the file mapped, as an untied embedding does
            fastq4.llm._load.load_tensors = lambda path, mmap: opened
            fastq4.llm.load(name, format="q4_0").forward([1, 2])
            kilobytes = re.search(rf"{name}\n.*?Rss: +(\d+)", open("/proc/self/smaps").read(), re.S)
            print(1024 * int(kilobytes[1]) / os.path.getsize(name))
    """)
    assert [float(share) < 0.2 for share in printed.split()] == [True, True]
