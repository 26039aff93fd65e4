"""Loading a model: quantizing, memory, Hugging Face names, and bad sources."""

import shutil
import sys
import tracemalloc
import types

import numpy as np
import pytest

import fastq4
from fastq4 import llm
from fastq4.llm._weights import convert as _convert
from support.tiny_models import (
    TOKENS,
    VOCAB,
    Tiny,
    tiny,
    worst_error,
)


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


def test_quantizing_while_loading(writable_format, tmp_path, monkeypatch):
    """Compares with a float model that holds the same values. Each matrix takes several chunks."""
    format = writable_format
    monkeypatch.setattr(_convert, "_CHUNK_WEIGHTS", 10000)
    source = tiny("llama", hidden_size=256, num_hidden_layers=1)
    path = source.write_folder(tmp_path / "floats")
    rounded = {
        name: fastq4.dequantize(fastq4.quantize(w, format if "proj" in name else head))
        for name, w in source.weights.items()
        if w.ndim == 2
        for head in [format if format in ("affine8", "mxfp8", "f32", "f16", "bf16") else "q8_0"]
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
    assert printed.startswith("(320,)") and 'huggingface_hub: pip install "fastq4[llm]"' in printed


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
