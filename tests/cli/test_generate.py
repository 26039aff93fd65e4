"""`fastq4 generate`."""

import io
import re
import sys

import pytest
import tokenizers

from fastq4 import llm
from fastq4._cli import main
from fastq4.llm._text import limits as _limits
from support.tiny_models import tiny
from support.vocabularies import TEMPLATE, TEXT, byte_level, metadata_of, trained, write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tiny("llama").write_folder(tmp_path / "model"))


@pytest.fixture
def pipe(monkeypatch):
    """Sets the bytes of standard input, in a locale that is not UTF-8."""
    return lambda data: monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "latin-1", newline="\n")
    )


@pytest.fixture
def reply_with(monkeypatch):
    """Makes every model reply with a text, one character in each token."""

    def set_reply(text, then=None):
        def generate(*args, **kwargs):
            for character in text:
                yield from trained().encode(character).ids
            if then:
                raise then

        monkeypatch.setattr(llm.Model, "generate", generate)

    return set_reply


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
def test_generate(flags, prompt, format, sampling, folder, generate):
    ids = trained().encode(prompt).ids
    reply = list(llm.load(folder, format=format, precision="fastest").generate(ids, 9, **sampling))
    printed = generate(folder, "Hi", "-n", 9, *flags)
    assert printed.out == trained().decode(reply).rstrip("\ufffd") + "\n"  # no cut characters
    assert re.search(rf"prompt: {len(ids)} tokens.*reply: 9 tokens at [\d.]+ tokens/s", printed.err)


def test_generate_with_a_q8_0_cache(folder, generate, monkeypatch):
    models, load = [], llm.load
    monkeypatch.setattr(llm, "load", lambda *a, **k: models.append(load(*a, **k)) or models[-1])
    generate(folder, "Hi", "-n", 2, "--cache-dtype", "q8_0")
    assert models[0]._sequence.decoder.caches[0].dtype == "q8_0"


def test_generate_from_gguf(folder, generate, tmp_path, monkeypatch):
    expected = generate(folder, "Hi", "-n", 5).out
    metadata = metadata_of(byte_level(), TEMPLATE)
    whole = tiny("llama").write_gguf(tmp_path / "whole.gguf", metadata=metadata)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert generate(whole, "-", "-n", 5).out == expected
    bare = tiny("llama").write_gguf(tmp_path / "bare.gguf")
    assert "--tokenizer" in generate(bare, "Hi", status=1).err
    assert generate(bare, "Hi", "-n", 5, "--tokenizer", folder / "tokenizer.json").out == expected


def test_what_generate_tells_the_user(folder, generate, monkeypatch):
    assert "end of the context" in generate(folder, "Hi", "--raw", "--context", 6).err
    assert "raise it with --context" in generate(folder, TEXT, "--context", 6, status=1).err
    assert "the prompt is empty" in generate(folder, "", "--raw", status=1).err
    assert "not valid UTF-8" in generate(folder, "\udcff", status=1).err
    assert "top_p must be" in generate(folder, "Hi", "--top-p", 2, status=1).err

    write_folder(folder, "{{ raise_exception('no') }}")
    error = generate(folder, "Hi", status=1).err
    assert error == "the chat template failed: no; --raw goes without it\n"  # before any weights
    (folder / "tokenizer_config.json").unlink()
    assert "no chat template" in generate(folder, "Hi", "-n", 1).err
    assert "--system needs" in generate(folder, "Hi", "--system", "Be", status=1).err
    larger = tokenizers.Tokenizer.from_str(trained().to_str())
    larger.add_tokens(["<new>"])
    larger.save(str(folder / "tokenizer.json"))
    assert "not this model's" in generate(folder, "<new>", status=1).err
    (folder / "tokenizer.json").write_text("{}")
    assert "the tokenizer failed" in generate(folder, "Hi", status=1).err
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert 'pip install "fastq4[llm]"' in generate(folder, "Hi", status=1).err


def test_a_fault_of_the_model_is_not_blamed_on_its_tokenizer(folder, generate):
    assert "give its folder" in generate(folder / "model.safetensors", "Hi", status=1).err
    error = generate(folder / "missing.gguf", "Hi", status=1).err
    assert "no file or folder" in error and "--tokenizer" not in error
    (folder / "files").mkdir()
    (folder / "files" / "a.gguf").touch()
    assert generate(folder / "files", "Hi", status=1).err.endswith("a.gguf\n")


def test_closed_output(folder, generate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert generate(folder, "Hi", status=1).err == "standard output is closed\n"
    monkeypatch.setattr(sys, "stderr", None)
    assert "tokens" not in generate(folder, "Hi", "--raw", "-n", 1).out


def test_a_prompt_longer_than_the_trained_context(folder, generate):
    assert "context of 512; raise" in generate(folder, "<s>" * 512, "--raw", status=1).err


def test_only_raw_reads_markers_as_tokens(folder, generate):
    assert "prompt: 2 tokens" in generate(folder, "<s></s>", "--raw", "-n", 1).err
    count = len(trained().encode("<s>user: </ s></s>assistant:").ids) - 1
    assert f"prompt: {count} tokens" in generate(folder, "</s>", "-n", 1).err


def test_a_prompt_as_windows_saves_it(folder, generate, pipe):
    clean = generate(folder, "café\nau lait", "--raw", "-n", 5)
    pipe("\ufeffcafé\r\nau lait".encode())
    piped = generate(folder, "-", "--raw", "-n", 5)
    assert piped.out == clean.out
    assert f"prompt: {len(trained().encode('café' + chr(10) + 'au lait').ids)} tokens" in piped.err


def test_standard_input_that_is_no_prompt(folder, generate, pipe, monkeypatch):
    pipe("café".encode("latin-1"))
    assert "not valid UTF-8, at character 4" in generate(folder, "-", status=1).err
    monkeypatch.setattr(_limits, "TEXT_CHARACTERS", 1000)
    pipe(bytes(10**6))
    assert "limit of 1000 characters" in generate(folder, "-", status=1).err
    assert sys.stdin.buffer.tell() < 10**5
    monkeypatch.setattr(sys, "stdin", None)
    assert "closed" in generate(folder, "-", status=1).err


def test_a_terminal_gets_no_control_characters(folder, generate, reply_with, monkeypatch):
    text = "\x1b]0;a\x07\x9b2J\x7f\rb\r\n\t👩\u200d🔬\r"
    reply_with(text)
    assert generate(folder, "Hi", "--raw").out == text + "\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = "\\x1b]0;a\\x07\\x9b2J\\x7f\\rb\n\t👩\u200d🔬\\r\n"
    assert generate(folder, "Hi", "--raw").out == shown


def test_a_later_tokenizers_is_named(folder, generate, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    assert 'pip install "tokenizers<1"' in generate(folder, "Hi", status=1).err


def test_error_messages_hold_no_control_characters(generate, tmp_path):
    (folder := tmp_path / "\x9b2J").mkdir()  # Windows allows no ESC in a name, but this means ESC [
    error = generate(folder, "Hi", status=1).err
    assert "\\x9b2J" in error and "\x9b" not in error


def test_stop_strings(folder, generate, reply_with):
    reply_with("one two three")
    assert generate(folder, "Hi", "--raw", "--stop", "ee", "--stop", " th").out == "one two\n"


def test_ctrl_c_keeps_the_reply_so_far(folder, generate, reply_with):
    reply_with("Hel", then=KeyboardInterrupt)
    assert generate(folder, "Hi", "--raw", status=130).out == "Hel"
