"""Tokenizers, chat templates and `fastq4 generate`."""

import io
import json
import re
import sys

import pytest
import tokenizers

import fastq4
from fastq4 import llm
from fastq4._cli import main
from fastq4.llm._chat import render
from fastq4.llm._tokenizer import load_tokenizer
from support.tiny_models import VOCAB, tiny

TEXT = "It's 12345 o'clock in the  caf\u00e9,\n\n    the HTTPServer says: 日本語 🦙!"
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
  {%- endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


@pytest.fixture(scope="module")
def trained():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT[:-6], __doc__, TEMPLATE], trainer)
    return tokenizer


@pytest.fixture
def vocabulary(trained):
    model = json.loads(trained.to_str())["model"]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "token_type": [3] * 3 + [1] * (VOCAB - 3),
        "merges": [" ".join(merge) for merge in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def metadata_of(vocabulary):
    return {f"tokenizer.ggml.{k}": value for k, value in vocabulary.items() if value is not None}


@pytest.fixture
def from_gguf(tmp_path):
    def load(vocabulary, architecture="llama"):
        metadata = {"general.architecture": architecture} | metadata_of(vocabulary)
        fastq4.save(tmp_path / "vocabulary.gguf", {}, metadata)
        return load_tokenizer(tmp_path / "vocabulary.gguf")

    return load


@pytest.fixture
def folder(trained, tmp_path):
    folder = tiny("qwen2").write_folder(tmp_path / "model")
    trained.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_a_byte_level_vocabulary(trained, vocabulary, from_gguf):
    text = f"<s>{TEXT}</s>"
    assert from_gguf(vocabulary).encode(text) == trained.encode(text).ids
    assert from_gguf(vocabulary | {"add_bos_token": True}).encode("") == [1]
    assert from_gguf(vocabulary | {"pre": None}, "bitnet-b1.58").encode("") == [1]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M|Ġ1234|Ġ(|aB|)./|ĊĊ|Ġx"),
        ("smollm", "I|'|M|Ġ|1|2|3|4|Ġ(|aB|)./|ĊĊ|Ġx"),
        ("llama-bpe", "I|'M|Ġ|123|4|Ġ(|aB|)./ĊĊ|Ġx"),
        ("qwen2", "I|'M|Ġ|1|2|3|4|Ġ(|aB|)./ĊĊ|Ġx"),
        ("tekken", "I|'M|Ġ|1|2|3|4|Ġ(|a|B|)./ĊĊ|Ġx"),
    ],
)
def test_pre_tokenizers(pre, words, vocabulary, from_gguf):
    splitter = from_gguf(vocabulary | {"pre": pre}).native.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("I'M 1234 (aB)./\n\n x")] == words.split(
        "|"
    )


def test_a_sentencepiece_vocabulary(from_gguf):
    scores = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    texts = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    vocabulary = {
        "model": "llama",
        "tokens": texts,
        "token_type": [2, 3] + [6] * 256 + [1] * len(scores),
        "scores": [0.0] * 258 + list(scores.values()),
        "bos_token_id": 1,
    }
    tokenizer = from_gguf(vocabulary)
    ids = tokenizer.encode("abc ab\u00e9 a")
    assert [texts[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "▁a"]
    assert list(tokenizer.stream(ids)) == ["a", "bc", " ", "ab", "\u00e9", " a"]
    assert list(tokenizer.stream(ids[-1:], after=ids[:2])) == [" a"]
    bare = from_gguf(vocabulary | {"add_space_prefix": False, "add_bos_token": False})
    assert [texts[i] for i in bare.encode("abc")] == ["a", "bc"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "'t5'"),
        ({"model": None}, "model' is missing"),
        ({"pre": "falcon"}, "'falcon'"),
        ({"pre": None}, "tokenizer.ggml.pre"),
        ({"merges": ["a nothing"]}, "joins 'a' and 'nothing'"),
        ({"token_type": [1]}, "token_type"),
        ({"tokens": [1, 2]}, "tokens"),
        ({"tokens": ["\udc80"] * VOCAB}, "not UTF-8"),
        ({"bos_token_id": VOCAB}, "bos_token_id"),
    ],
)
def test_other_vocabularies_ask_for_a_tokenizer(changes, message, vocabulary, from_gguf):
    with pytest.raises(ValueError, match=f"{message}.*--tokenizer"):
        from_gguf(vocabulary | changes)


def test_streaming_keeps_characters_whole(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.encode(TEXT)
    pieces = list(tokenizer.stream(ids))
    assert "".join(pieces) == TEXT and "🦙" in pieces and len(pieces) < len(ids)
    assert list(tokenizer.stream(ids[:-2]))[-1] == "\N{REPLACEMENT CHARACTER}"


def test_where_a_folder_keeps_its_template(folder, trained):
    def chat():
        return load_tokenizer(folder).encode_chat([{"role": "user", "content": "Hi"}])

    assert chat() == trained.encode("<s>user: Hi</s>assistant:").ids
    named = [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert chat() == trained.encode("b").ids
    (folder / "chat_template.jinja").write_text("{{ '<é>' | tojson }}", "utf-8")
    assert chat() == trained.encode('"<é>"').ids


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails(template, message):
    with pytest.raises(ValueError, match=f"the chat template failed: .*{message}.*--raw"):
        render(template, [], {})


@pytest.fixture
def generate(capsys):
    def run(*arguments, status=0):
        assert main(["generate", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "prompt", "format", "sampling"),
    [
        ([], "<s>user: Hi</s>assistant:", "q4_0", {}),
        (["--system", "Be"], "<s>system: Be</s>user: Hi</s>assistant:", "q4_0", {}),
        (["--raw", "--format", "F16"], "Hi", "f16", {}),
        (
            ["--raw", "--temperature=2", "--top-p=0.8", "--seed=3"],
            "Hi",
            "q4_0",
            {"temperature": 2, "top_p": 0.8, "seed": 3},
        ),
    ],
)
def test_generate(flags, prompt, format, sampling, folder, trained, generate):
    ids = trained.encode(prompt).ids
    reply = list(llm.load(folder, format=format).generate(ids, 9, **sampling))
    printed = generate(folder, "Hi", "-n", 9, *flags)
    assert printed.out == trained.decode(reply) + "\n"
    assert re.search(rf"prompt: {len(ids)} tokens.*reply: 9 tokens at [\d.]+ tokens/s", printed.err)


def test_generate_from_gguf(folder, vocabulary, generate, tmp_path, monkeypatch):
    expected = generate(folder, "Hi", "-n", 5).out
    metadata = metadata_of(vocabulary) | {"tokenizer.chat_template": TEMPLATE}
    whole = tiny("qwen2").write_gguf(tmp_path / "whole.gguf", metadata=metadata)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert generate(whole, "-", "-n", 5).out == expected
    bare = tiny("qwen2").write_gguf(tmp_path / "bare.gguf")
    assert "--tokenizer" in generate(bare, "Hi", status=1).err
    assert generate(bare, "Hi", "-n", 5, "--tokenizer", folder / "tokenizer.json").out == expected


def test_what_generate_tells_the_user(folder, trained, generate, monkeypatch):
    assert "end of the context" in generate(folder, "Hi", "--raw", "--context", 6).err
    assert "raise it with --context" in generate(folder, TEXT, "--context", 6, status=1).err
    assert "the prompt is empty" in generate(folder, "", "--raw", status=1).err
    assert "not valid UTF-8" in generate(folder, "\udcff", status=1).err
    assert "top_p must be" in generate(folder, "Hi", "--top-p", 2, status=1).err

    (folder / "tokenizer_config.json").unlink()
    assert "no chat template" in generate(folder, "Hi", "-n", 1).err
    assert "--system needs" in generate(folder, "Hi", "--system", "Be", status=1).err
    larger = tokenizers.Tokenizer.from_str(trained.to_str())
    larger.add_tokens(["<new>"])
    larger.save(str(folder / "tokenizer.json"))
    assert "not this model's" in generate(folder, "<new>", status=1).err
    (folder / "tokenizer.json").write_text("{}")
    assert "not a tokenizer" in generate(folder, "Hi", status=1).err
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install 'fastq4[llm]'" in generate(folder, "Hi", status=1).err
