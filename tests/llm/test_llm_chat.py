"""`Model.chat` and `Model.tokenizer`."""

import copy
import itertools
import shutil

import pytest

from fastq4 import llm
from fastq4.llm._sequence import CachedSequence
from support.tiny_models import tiny
from support.vocabularies import (
    NORMAL,
    TEMPLATE,
    TEXT,
    VOCAB,
    byte_level,
    chat,
    metadata_of,
    sentencepiece,
    trained,
    write_folder,
    write_gguf,
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return llm.load_tokenizer(write_folder(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def model(folder, tokenizer):
    return llm.load(folder, format="q4_0", tokenizer=tokenizer)


@pytest.fixture
def reply_with(monkeypatch):
    def set_reply(text):
        ids = iter([*trained().encode(text).ids, 2])
        monkeypatch.setattr(llm.Sampler, "choose", lambda *_: next(ids))

    return set_reply


def test_a_reply_does_not_depend_on_what_the_cache_held(model):
    messages, sampling = chat("Hi"), {"temperature": 2, "repetition_penalty": 1.5, "seed": 1}
    ids = list(model.generate(model.tokenizer.encode_chat(messages), 20, **sampling))
    expected = model.tokenizer.decode(ids).rstrip("\ufffd")
    for before in (chat("Hi", "Ho", "Hm"), messages, chat("x", system="Be")):
        list(model.chat(before, 3))
        assert "".join(model.chat(messages, 20, **sampling)) == expected != ""


def test_a_later_turn_computes_only_its_new_tokens(model, reply_with, monkeypatch):
    reply_with(" the server")
    reply = "".join(model.chat(chat(TEXT)))
    lengths, forward = [], CachedSequence.forward
    monkeypatch.setattr(
        CachedSequence, "forward", lambda s, ids: lengths.append(len(ids)) or forward(s, ids)
    )
    list(model.chat(chat(TEXT, reply[1:], "Why?"), 0))
    assert lengths == [len(trained().encode("</s>user: Why?</s>assistant:").ids)]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (None, TEXT),
        ("語 🦙", TEXT[:-4]),
        (["says", "Server s"], TEXT[: TEXT.index("Server")]),
        (["It"], ""),
        (["clocks", "🦙!?"], TEXT),
    ],
)
def test_stop_strings(stop, expected, model, reply_with):
    reply_with(TEXT)
    pieces = list(model.chat(chat("Hi"), stop=stop))
    assert "".join(pieces) == expected and all(pieces)


def test_text_is_held_back_only_while_it_may_be_a_stop_string(tokenizer):
    ids = iter([trained().token_to_id(letter) for letter in "xaaacaabyz"])
    assert list(tokenizer.stream(ids, stop=["aab"])) == ["x", "a", "aac"]
    assert tokenizer.decode(ids) == "yz"


def test_a_reply_that_is_cut_short_has_no_broken_character(tmp_path):
    for vocabulary in (byte_level(), sentencepiece()):
        tokenizer = llm.load_tokenizer(write_gguf(tmp_path, vocabulary))
        ids = tokenizer.encode("é日🦙", add_special_tokens=False)
        assert 1 not in ids
        texts = {"".join(tokenizer.stream(ids[:count])) for count in range(len(ids) + 1)}
        assert texts == {"", "é", "é日", "é日🦙"}


def test_a_stream_goes_on_if_no_token_ends_a_character(tmp_path):
    # The new token holds the last byte of one "é" and the first byte of the next.
    tokenizer = llm.load_tokenizer(write_gguf(tmp_path, byte_level({"©Ã": NORMAL})))
    first, last = map(trained().token_to_id, "Ã©")
    for ids in ([first, *[VOCAB] * 99, last], [*[last] * 70, *[0] * 70, first, last]):
        pieces = list(tokenizer.stream(ids))
        assert "".join(pieces) == tokenizer.decode(ids) and max(map(len, pieces)) <= 33


def test_a_reply_ends_with_the_context(folder, tokenizer):
    model = llm.load(folder, context=30, tokenizer=tokenizer)
    model.end_tokens.clear()
    list(model.chat(chat("Hi")))
    assert model.position == 30
    with pytest.raises(llm.ContextError, match="a context of 30"):
        model.chat(chat(TEXT))
    assert model.position == 30


def test_two_replies_at_once_need_two_models(model, reply_with):
    reply_with("abc" * 9)
    first, second = model.chat(chat("Hi")), model.chat(chat("Ho"))
    next(first), next(second)
    with pytest.raises(RuntimeError, match=r"copy\.copy\(model\)"):
        next(first)
    twin = copy.copy(model)
    assert len(list(itertools.islice(zip(second, twin.chat(chat("Hi")), strict=True), 3))) == 3


@pytest.mark.parametrize(
    ("messages", "options", "error", "message"),
    [
        ("Hi", {}, TypeError, "must be a list such as"),
        (chat("Hi")[0], {}, TypeError, "not dict"),
        (["Hi"], {}, ValueError, "role and content"),
        ([], {}, ValueError, "needs messages"),
        ([{"role": "\udcff", "content": ""}], {}, ValueError, "not valid UTF-8"),
        (chat("Hi"), {"stop": [""]}, ValueError, "must not be empty"),
        (chat("Hi"), {"stop": [2]}, TypeError, "list of strings"),
        (chat("Hi"), {"max_tokens": -1}, ValueError, "max_tokens must be"),
        (chat("Hi"), {"min_p": 2}, ValueError, "min_p must be"),
        (chat("Hi"), {"enable_thinking": False}, TypeError, "go in chat_template_kwargs"),
        (chat("Hi"), {"chat_template_kwargs": "x"}, TypeError, "must be a dict, not str"),
        (chat("Hi"), {"chat_template_kwargs": {"x": {1}}}, TypeError, "but holds a set"),
        (chat("Hi"), {"chat_template_kwargs": {"tools": []}}, ValueError, "argument of its own"),
        (chat("Hi"), {"tools": [print]}, TypeError, "list of dicts"),
        (chat("Hi"), {"tools": [{"name": "f"}]}, llm.TemplateError, "no place for tools"),
        (chat(None), {}, ValueError, "role and content"),
        (chat([{"type": "image"}]), {}, ValueError, "may hold only text"),
    ],
)
def test_bad_arguments_raise_before_iteration(messages, options, error, message, model):
    with pytest.raises(error, match=message):
        model.chat(messages, **options)


def test_bad_arguments_of_the_tokenizer(tokenizer):
    with pytest.raises(TypeError, match="text must be a string, not list"):
        tokenizer.encode(["Hi"])
    with pytest.raises(ValueError, match="at least 0, not -1"):
        tokenizer.decode([-1])


def test_the_tokenizer_is_made_on_first_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny("llama").write_folder(tmp_path / "model"))
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        llm.load(".").chat(chat("Hi"))
    write_folder(tmp_path / "model", None)
    model, unused = llm.load("."), llm.load(".")
    monkeypatch.chdir(tmp_path)
    assert model.tokenizer is copy.copy(model).tokenizer
    assert model.tokenizer.decode(model.tokenizer.encode(TEXT)) == TEXT
    with pytest.raises(llm.TemplateError, match="no chat template"):
        model.chat(chat("Hi"))
    (tmp_path / "model" / "tokenizer.json").write_text("{}")
    with pytest.raises(OSError, match="has changed since the model was loaded"):
        unused.chat(chat("Hi"))


def test_without_mmap_the_tokenizer_outlives_its_files(tmp_path):
    folder = write_folder(tiny("llama").write_folder(tmp_path / "model"))
    file = tiny("llama").write_gguf(folder / "a.gguf", metadata=metadata_of(byte_level(), TEMPLATE))
    models = [llm.load(source, mmap=False) for source in (folder, file)]
    shutil.rmtree(folder)
    assert all(model.tokenizer.encode(TEXT) == trained().encode(TEXT).ids for model in models)
