"""`llm.quantize`: the files that it writes, what calibration gains, and what it refuses."""

import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import fastq4
from fastq4 import llm
from fastq4.llm._text.passages import read_passages
from support.tiny_models import TOKENS, VOCAB, YARN, tiny, worst_error
from support.vocabularies import BYTES, TEMPLATE, TEXT, chat, trained, write_folder

SHORT = {"max_position_embeddings": 64}  # so that the model writes its samples in few steps
FEW = TOKENS[:64]


def logits(path, tokens=FEW):
    return llm.load(path, precision="float32").forward(tokens, all_logits=True)


def error(path, reference):
    return np.square(logits(path) - logits(reference)).mean()


def formats_in(path):
    return {name: getattr(w, "format", "f32") for name, w in fastq4.load(path).items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder without a tokenizer."""
    return tiny("llama").write_folder(tmp_path_factory.mktemp("float"), **SHORT)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "llama3",
        "llama-linear",
        "qwen2",
        "qwen3",
        "gemma3",
        "phi3",
        "smollm3",
        "ministral3",
        "qwen3-moe",
        "mixtral",
        "gpt-oss",
    ],
)
def test_a_folder_becomes_the_tensors_of_llama_cpps_converter(name, tmp_path, out):
    model = tiny(name)
    llm.quantize(model.write_folder(tmp_path / "float"), out, format="f32")
    architecture, _, expected = model.gguf_contents()
    file = fastq4.load(out)
    assert file.metadata["general.architecture"] == architecture and set(file) == set(expected)
    for key, values in expected.items():
        np.testing.assert_allclose(file[key], values, rtol=1e-5)
    assert worst_error(logits(out, TOKENS), model.logits) < 1e-3


def test_settings_that_gguf_lacks_limit_the_context_or_are_refused(tmp_path, out):
    llm.quantize(tiny("mistral-window").write_folder(tmp_path / "a"), out, calibration=None)
    assert fastq4.load(out).metadata["llama.context_length"] == 40
    llm.quantize(
        folder := tiny("qwen2").write_folder(tmp_path / "b", rope_scaling=YARN), out, format="f32"
    )
    assert worst_error(logits(out), logits(folder)) < 1e-3
    with pytest.raises(ValueError, match="cannot have its attention scale"):
        llm.quantize(tiny("gemma3-pattern").write_folder(tmp_path / "c"), out)


@pytest.mark.parametrize("name", ["llama", "llama-linear", "gemma3-pattern", "phi3"])
def test_calibration_lowers_the_error_in_the_same_bytes(name, tmp_path, out):
    source = tiny(name).write_gguf(tmp_path / "float.gguf", {"context_length": 64})
    llm.quantize(source, plain := tmp_path / "plain.gguf", calibration=None)
    llm.quantize(source, out, tokens=1024)
    assert formats_in(out) == formats_in(plain) and out.stat().st_size == plain.stat().st_size
    assert error(out, source) < 0.85 * error(plain, source)


def test_the_seed_alone_decides_the_bytes(source, out):
    files, shares = [], []
    for seed, threads in ((1, 1), (1, 2), (2, 2)):
        with fastq4.options(threads=threads):
            shares.clear()
            llm.quantize(source, out, tokens=512, seed=seed, progress=lambda _, s: shares.append(s))
        files.append(out.read_bytes())
    assert files[0] == files[1] != files[2]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1) and shares[-2] > 0.9
    reader = gguf.GGUFReader(out)
    assert {each.tensor_type.name for each in reader.tensors} == {"Q4_0", "Q8_0", "F32"}


def test_a_budget_goes_to_the_matrices_that_matter(tmp_path, out):
    """The first layer adds almost nothing to the residual stream, so its matrices need few bits."""
    weights = dict(tiny("llama").weights)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[key] = weights[key := f"model.layers.0.{name}.weight"] / 100
    source = tiny("llama").write_folder(tmp_path / "float", weights, **SHORT)
    llm.quantize(source, out, bits=6.5, tokens=512)
    assert 6.35 < 8 * out.stat().st_size / sum(each.size for each in weights.values()) <= 6.5
    formats = formats_in(out)
    assert (formats["blk.0.ffn_up.weight"], formats["blk.1.attn_v.weight"]) == ("iq4_nl", "q8_0")
    with pytest.raises(ValueError, match=r"smallest file of this model takes 4\.\d+ bits"):
        llm.quantize(source, out, bits=3)


@pytest.mark.parametrize("options", [{"calibration": None}, {"bits": 6, "tokens": 512}])
def test_mlx_lm_runs_an_affine_folder(options, tmp_path):
    mlx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    halves = {name: w.astype(np.float16) for name, w in tiny("llama").weights.items()}
    source = write_folder(tiny("llama").write_folder(tmp_path / "float", halves, **SHORT))
    llm.quantize(source, out := tmp_path / "mlx", format="affine4", **options)
    found = np.array(utils.load_model(out)[0](mlx.array([FEW]))[0].astype(mlx.float32))
    assert worst_error(found, logits(out)) < 0.02 and worst_error(found, logits(source)) < 0.6
    assert fastq4.load(out)["model.layers.0.mlp.up_proj.weight"].scales.dtype == np.float16
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    with pytest.raises(FileExistsError, match="new or empty folder"):
        llm.quantize(source, out, format="affine4")


def test_a_bfloat16_model_stays_bfloat16_for_mlx(tmp_path):
    weights = {name: w.astype(ml_dtypes.bfloat16) for name, w in tiny("llama").weights.items()}
    source = tiny("llama").write_folder(tmp_path / "float", weights)
    llm.quantize(source, out := tmp_path / "mlx", format="affine8", calibration=None)
    with safetensors.safe_open(out / "model.safetensors", "np") as file:
        names = file.keys()
        assert {file.get_slice(name).get_dtype() for name in names} == {"BF16", "U32"}
    assert worst_error(logits(out), logits(source)) < 0.1


def sentencepiece_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", *BYTES, *"\u2581aehtlo", "th", "the", "\u2581the", "he"]
    merges = [("t", "h"), ("th", "e"), ("\u2581", "the"), ("h", "e")]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        prepend_scheme="first", split=False
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 1)]
    )
    return tokenizer


@pytest.mark.parametrize("make", [lambda: None, sentencepiece_tokenizer])
def test_the_file_has_the_tokenizer_the_template_and_the_end_tokens(make, tmp_path, out):
    source = tiny("llama").write_folder(tmp_path / "float", eos_token_id=[2, 7], **SHORT)
    write_folder(source, tokenizer=make())
    llm.quantize(source, out, tokens=64 * 36)  # the second batch has chats
    ours, theirs = llm.load_tokenizer(out), llm.load_tokenizer(source)
    assert ours.encode(TEXT) == theirs.encode(TEXT) and ours.end_tokens == {2, 7}
    assert ours.encode_chat(chat("Hi")).count(2) == 1
    assert fastq4.load(out).metadata["tokenizer.chat_template"] == TEMPLATE


@pytest.mark.parametrize("file", ["tokenizer.model", "vocab.json"])
def test_a_folder_without_tokenizer_json(file, tmp_path, out):
    settings = {"tokenizer_class": "GPT2Tokenizer"} if file == "vocab.json" else {}
    source = write_folder(tiny("llama").write_folder(tmp_path / "float"), **settings)
    (source / "tokenizer.json").unlink()
    if file == "vocab.json":
        trained().model.save(str(source))
    else:
        model = ModelProto(trainer_spec={"model_type": "BPE", "byte_fallback": True})
        model.normalizer_spec.remove_extra_whitespaces = False
        for kind, texts in ((2, ["<unk>"]), (3, ["<s>", "</s>"]), (6, BYTES), (1, "\u2581eht")):
            model.pieces.extend(ModelProto.SentencePiece(piece=text, type=kind) for text in texts)
        for text, score in (("th", -2), ("he", -1)):  # the later one is merged first
            model.pieces.add(piece=text, score=score)
        (source / file).write_bytes(model.SerializeToString())
    llm.quantize(source, out, calibration=None)
    assert llm.load_tokenizer(out).encode(TEXT) == llm.load_tokenizer(source).encode(TEXT)


def test_a_tokenizer_that_gguf_would_change_is_refused(tmp_path, out):
    source = write_folder(tiny("llama").write_folder(tmp_path / "float"))
    content = json.loads((source / "tokenizer.json").read_bytes())
    (source / "tokenizer.json").write_text(
        json.dumps(content | {"normalizer": {"type": "Lowercase"}})
    )
    with pytest.raises(ValueError, match="cannot write this kind of tokenizer"):
        llm.quantize(source, out)
    (source / "tokenizer.json").unlink()  # its settings remain
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        llm.quantize(source, out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_as_windows_saves_it(encoding, tmp_path):
    tokenizer, file = llm.load_tokenizer(write_folder(tmp_path)), tmp_path / "a.txt"
    file.write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode(encoding))
    assert read_passages(file, tokenizer, 1, 99, VOCAB).tolist() == [tokenizer.encode(TEXT)]
    file.write_bytes(("\ufeff" + "a" * 9998).encode(encoding))  # only parts of this are read
    assert set(tokenizer.decode(read_passages(file, tokenizer, 7, 9, VOCAB).ravel())) == {"a"}


def test_a_text_file(tmp_path, out):
    source, text = write_folder(tiny("llama").write_folder(tmp_path / "float")), tmp_path / "a.txt"
    llm.quantize(source, plain := tmp_path / "plain.gguf", format="q8_0", calibration=None)
    text.write_text("a" * 600)  # the inputs are the same at nearly every position
    llm.quantize(source, out, format="q8_0", calibration=text)
    assert out.read_bytes() != plain.read_bytes() and error(out, source) < 3 * error(plain, source)
    for content, message in ((b"Too short.", "too short"), (b"\0\xff" * 999, "not UTF-8")):
        text.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            llm.quantize(source, out, calibration=text)


def write_imatrix(path, sums):
    if path.suffix == ".gguf":
        fastq4.save(path, {f"{name}.in_sum2": each[None] for name, each in sums.items()})
        return path
    entries = (
        struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 1, len(x)) + x.tobytes()
        for name, x in sums.items()
    )
    path.write_bytes(struct.pack("<i", len(sums)) + b"".join(entries))
    return path


@pytest.mark.parametrize("file", ["imatrix.gguf", "imatrix.dat"])
def test_an_importance_matrix(file, source, tmp_path, out):
    rng, tensors, name = (
        np.random.default_rng(0),
        tiny("llama").gguf_contents()[2],
        "blk.1.attn_q.weight",
    )
    matrices = {key: w for key, w in tensors.items() if w.ndim == 2 and key.startswith("blk")}
    sums = {key: rng.lognormal(0, 2, w.shape[1]).astype("f") for key, w in matrices.items()}
    llm.quantize(source, out, imatrix=write_imatrix(tmp_path / file, sums))
    expected = fastq4.quantize(matrices[name], importance=sums[name])
    np.testing.assert_array_equal(fastq4.load(out)[name].data, expected.data)

    for changed, message in [
        (sums | {name: sums[name][:64]}, "another model: it has 64 values"),
        (sums | {"blk.2.attn_q.weight": sums[name]}, "another model: .* has no matrix"),
        ({name: sums[name]}, "another model: it has nothing for"),
        (sums | {name: sums[name] * np.nan}, "not all finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.quantize(source, out, imatrix=write_imatrix(tmp_path / file, changed))
    with pytest.raises(ValueError, match="not an importance matrix"):
        llm.quantize(source, out, imatrix=source / "config.json")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [("mlp.down_proj", "holds NaN"), ("input_layernorm", "attn_norm of layer 1 holds NaN")],
)
@pytest.mark.parametrize("calibration", ["auto", None])
def test_nan_is_reported_and_leaves_the_old_file(tensor, message, calibration, tmp_path, out):
    weights, key = dict(tiny("llama").weights), f"model.layers.1.{tensor}.weight"
    weights[key] = weights[key] * np.nan
    out.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        llm.quantize(
            tiny("llama").write_folder(tmp_path / "f", weights), out, calibration=calibration
        )
    assert list(out.parent.iterdir()) == [out] and out.read_bytes() == b"old"


@pytest.mark.parametrize("format", ["q4_0", "affine4"])
def test_an_interrupt_leaves_nothing(format, source, out):
    def interrupt(what, done):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.quantize(
            source, out.with_suffix(""), format=format, calibration=None, progress=interrupt
        )
    assert not list(out.parent.iterdir())


def test_what_cannot_be_quantized_is_refused(source, tmp_path, out):
    llm.quantize(source, quantized := tmp_path / "q.gguf", calibration=None)
    floats = tiny("llama").write_gguf(tmp_path / "float.gguf")
    for arguments, options, message in [
        ((quantized, out), {}, "already quantized"),
        ((floats, floats), {}, "the float model itself"),
        ((source, floats), {"imatrix": floats}, "one of the inputs"),
        ((source, source / "config.json"), {}, "one of the inputs"),
        ((source, out), {"format": "Q4_K_M"}, "Use q4_k for one format, or give bits"),
        ((floats, out.parent), {"format": "affine4"}, "needs the model's Hugging Face name"),
        ((source, out), {"format": "affine4"}, "written as a folder"),
        ((source, out), {"format": "nf4"}, "cannot write a model in nf4"),
        ((source, out), {"calibration": floats, "imatrix": floats}, "not both"),
        ((source, out), {"calibration": "missing.txt"}, "not a file"),
        ((source, out / "deeper"), {}, "there is no folder"),
        ((source, out.parent), {}, "Is a directory"),
        ((tiny("bitnet").write_gguf(tmp_path / "bitnet.gguf"), out), {}, "already ternary"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            llm.quantize(*arguments, **options)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "name", ["llama3", "qwen2", "qwen3", "gemma3", "phi3", "smollm3", "ministral3"]
)
def test_llama_cpp_runs_the_file(name, tmp_path, out):
    llama_cpp = pytest.importorskip("llama_cpp")
    source = write_folder(tiny(name).write_folder(tmp_path / "float"))
    llm.quantize(source, out, format="f32")
    model = llama_cpp.Llama(str(out), n_ctx=512, logits_all=True, n_threads_batch=1, verbose=False)
    model.eval(TOKENS[:150])
    assert worst_error(model.scores[:150], logits(out, TOKENS[:150])) < 0.02
    assert model.tokenize(TEXT.encode()) == llm.load_tokenizer(source).encode(TEXT)
    model.close()
