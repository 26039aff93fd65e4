"""A folder's tokenizer files give transformers' tokens."""

import json
import sys

import pytest
import tokenizers
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from fastq4 import llm
from fastq4.llm import load_tokenizer
from support.tiny_models import tiny
from support.vocabularies import (
    TEXT,
    USER_DEFINED,
    VOCAB,
    chat,
    sentencepiece,
    trained,
    write_folder,
)

EVERY_TOKEN = (
    "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|{{ boi_token }}|"
    "{{ image_token }}|{{ tools is none }}{{ documents is none }}<new> {{ messages[0].content }}"
)


def like_llama2():
    """A SentencePiece tokenizer in the layout of Llama 2's tokenizer.json."""
    texts = sentencepiece({"▁a": 0, "▁▁": 0, "<s": 0})["tokens"]
    merges = [("▁", "a"), ("▁", "▁"), ("<", "s"), ("<s", ">")]
    model = tokenizers.models.BPE({t: i for i, t in enumerate(texts)}, merges, byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.normalizers
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 1)]
    )
    tokenizer.add_special_tokens(texts[:3])
    return tokenizer


def splitting_digits():
    tokenizer, steps = tokenizers.Tokenizer.from_str(trained().to_str()), tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = steps.Sequence([steps.Digits(True), tokenizer.pre_tokenizer])
    return tokenizer


@pytest.mark.parametrize(
    ("model_type", "make", "config"),
    [
        (
            "llama",
            splitting_digits,
            {"tokenizer_class": "PreTrainedTokenizerFast", "boi_token": "<i>"},
        ),
        ("llama", splitting_digits, {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama", splitting_digits, {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}),
        ("qwen2", trained, {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", trained, {"extra_special_tokens": {"image_token": "<new>"}}),
        ("llama", trained, {"added_tokens_decoder": {VOCAB: {"content": "<new>", "rstrip": True}}}),
        ("llama", trained, {"additional_special_tokens": ["<new>"]}),
        ("llama", like_llama2, {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", like_llama2, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("llama", like_llama2, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        *[
            (model_type, like_llama2, {"tokenizer_class": "LlamaTokenizer"})
            for model_type in ("mistral", "mixtral", "mistral3", "ministral3", "phi3")
        ],
        ("phi3", splitting_digits, {"tokenizer_class": "GPT2Tokenizer"}),
        ("qwen3_moe", trained, {}),
        ("gpt_oss", splitting_digits, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("smollm3", splitting_digits, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_the_tokens_are_transformers(model_type, make, config, tmp_path):
    write_folder(tmp_path, EVERY_TOKEN, make(), **config)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "special_tokens_map.json").write_text(
        json.dumps({"pad_token": {"content": "</s>"}})
    )
    compare_with_transformers(tmp_path)


def compare_with_transformers(folder):
    tokenizer, peer = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    text = f" a {TEXT} e\u0301    1"
    assert tokenizer.encode(f"{text}</s>a") == peer.encode(f"{text}</s>a")
    expected = peer.apply_chat_template(chat(text), add_generation_prompt=True, return_dict=False)
    assert tokenizer.encode_chat(chat(text)) == expected
    assert tokenizer.decode(expected) == peer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        ("gemma3_text", {"add_eos_token": True}),
        ("mistral", {"added_tokens_decoder": {3: {"content": "<new>", "normalized": True}}}),
        ("mistral", {"legacy": False}),
    ],
)
def test_a_folder_with_only_a_sentencepiece_model(model_type, config, tmp_path):
    # The scores and the ids put the merges in different orders.
    vocabulary = sentencepiece({"▁a": -3, "th": -2, "he": -1, "▁▁": -4}, {"TT": USER_DEFINED})
    model = ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"remove_extra_whitespaces": "legacy" in config},
    )
    pieces = zip(*(vocabulary[key] for key in ("tokens", "scores", "token_type")), strict=True)
    for text, score, kind in pieces:
        model.pieces.add(piece=text, score=score, type=kind)
    (write_folder(tmp_path, EVERY_TOKEN, **config) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    compare_with_transformers(tmp_path)


def test_a_folder_with_only_a_vocabulary_and_merges(tmp_path):
    (write_folder(tmp_path, EVERY_TOKEN, eos_token="Ċ") / "tokenizer.json").unlink()
    trained().model.save(str(tmp_path))
    with pytest.raises(ValueError, match="tokenizer_class must be Qwen2Tokenizer or"):
        load_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    compare_with_transformers(tmp_path)
    assert load_tokenizer(tmp_path).end_tokens == {trained().token_to_id("Ċ")}
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no merges\.txt"):
        load_tokenizer(tmp_path)


def test_a_reply_of_gpt_oss_shows_its_parts_and_only_the_last_goes_back(tmp_path):
    template = "{{ messages[1].content }}<|channel|>"
    markers = ["<|channel|>", "<|message|>"]
    tokenizer = load_tokenizer(write_folder(tmp_path, template, additional_special_tokens=markers))
    reply = "<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Yes"
    assert tokenizer.decode(tokenizer.encode(f"{reply}</s>")) == reply
    assert tokenizer.decode(tokenizer.encode_chat(chat("a", reply, "b"))) == "Yes<|channel|>"


@pytest.mark.parametrize("normalized", [False, True])
def test_a_marker_in_a_message_gets_no_space_prefix(normalized, tmp_path):
    tokenizer = like_llama2()
    tokenizer.add_special_tokens([tokenizers.AddedToken("</s>", normalized=normalized)])
    template = "<s>{{ messages[0].content }}"
    write_folder(tmp_path, template, tokenizer, tokenizer_class="LlamaTokenizer")
    ours = load_tokenizer(tmp_path)
    ids = ours.encode_chat(chat("a</s> a<s>"))  # merges could rebuild the <s>
    assert "|".join(map(tokenizer.id_to_token, ids)) == "<s>|a|<|/|s|>|▁a|<|s|>"
    assert ours.encode("a</s>") == [1, tokenizer.token_to_id("▁a"), 2]


def test_streaming_keeps_characters_whole(tmp_path):
    tokenizer = load_tokenizer(write_folder(tmp_path))
    ids = tokenizer.encode(TEXT)
    pieces = list(tokenizer.stream(ids))
    assert "".join(pieces) == TEXT and "🦙" in pieces and len(pieces) < len(ids)
    assert "".join(tokenizer.stream(ids[:-2])) == TEXT[:-2]


def test_where_a_folder_keeps_its_template(tmp_path):
    def template():
        return load_tokenizer(tmp_path)._template

    write_folder(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "a"}))
    assert template().source == "a"
    named = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "c"}]
    write_folder(tmp_path, named)
    assert template().source == "c"
    write_folder(tmp_path, named[:1])
    with pytest.raises(ValueError, match="none is named default"):
        template().render(chat("x"))
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\nd\r\n".encode())
    assert template().render(chat("x")) == ["é\nd"]
    (tmp_path / "chat_template.jinja").write_bytes(b"caf\xe9")
    with pytest.raises(ValueError, match=r"chat_template\.jinja: not valid UTF-8"):
        template()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token": "<s>"}, {1, 2}),
        (
            {"eos_token": {"content": "<x>"}, "added_tokens_decoder": {7: {"content": "<x>"}}},
            {2, 7},
        ),
        ({"eos_token": "Ċ"}, {2, trained().token_to_id("Ċ")}),  # not an added token
        ({"eos_token": "<missing>"}, {2}),
    ],
)
def test_a_model_stops_at_its_tokenizers_end_token(config, expected, tmp_path, monkeypatch):
    write_folder(tiny("llama").write_folder(tmp_path), **config)
    for package in ("tokenizers", "jinja2"):
        monkeypatch.setitem(sys.modules, package, None)
    assert llm.load(tmp_path).end_tokens == expected
    (tmp_path / "tokenizer_config.json").write_text("version https://git-lfs")
    assert llm.load(tmp_path).end_tokens == {2}
