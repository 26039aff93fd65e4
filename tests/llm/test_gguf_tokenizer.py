"""A GGUF file's vocabulary gives llama.cpp's tokens."""

import itertools
import random

import numpy as np
import pytest
import tokenizers

from fastq4 import load
from fastq4.llm import load_tokenizer
from fastq4.llm._config.gguf import section
from fastq4.llm._text.pre_tokenizers import PRE_TOKENIZERS
from fastq4.llm._text.vocabulary import read_end_tokens
from support.vocabularies import (
    CONTROL,
    NORMAL,
    TEXT,
    USER_DEFINED,
    VOCAB,
    byte_level,
    chat,
    sentencepiece,
    trained,
    write_gguf,
)

CONTENT = "{{ messages[0].content }}"


@pytest.fixture
def from_gguf(tmp_path):
    return lambda *args, **kwargs: load_tokenizer(write_gguf(tmp_path, *args, **kwargs))


def spelled(vocabulary, ids):
    return "|".join(vocabulary["tokens"][token] for token in ids)


def test_a_byte_level_vocabulary(from_gguf):
    tokenizer, text = from_gguf(byte_level({"\u00e9\u00e8": USER_DEFINED})), f"<s>{TEXT}</s>"
    assert tokenizer.encode(text) == trained().encode(text).ids
    assert tokenizer.decode([*tokenizer.encode(text), VOCAB, 9999]) == TEXT + "\u00e9\u00e8"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| 1234| (|aB|)./|\n\n| x"),
        ("default", "I|'|M| |123|4| |(|aB|)./|\n\n| x"),
        ("smollm", "I|'|M| |1|2|3|4| (|aB|)./|\n\n| x"),
        ("llama-bpe", "I|'M| |123|4| (|aB|)./\n\n| x"),
        ("qwen2", "I|'M| |1|2|3|4| (|aB|)./\n\n| x"),
        ("tekken", "I|'M| |1|2|3|4| (|a|B|)./\n\n| x"),
        ("gpt-4o", "I'M| |123|4| (|a|B|)./\n\n| x"),
    ],
)
def test_pre_tokenizers(pre, words):
    steps = tokenizers.pre_tokenizers
    splits = [
        steps.Split(tokenizers.Regex(each), "isolated") for each in PRE_TOKENIZERS[pre].patterns
    ]
    found = steps.Sequence(splits).pre_tokenize_str("I'M 1234 (aB)./\n\n x")
    assert "|".join(word for word, _ in found) == words


def test_text_is_not_normalized(from_gguf):
    tokenizer = from_gguf(byte_level(pre="qwen2"))
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "e\u0301"


def test_symbols_that_are_no_token(from_gguf):
    tokens = ["a", "b", "aa", "\udc80"]  # "c" is missing, and so is the result of "a b"
    vocabulary = {"model": "gpt2", "tokens": tokens, "merges": ["a b", "a a", "a b"]}
    tokenizer = from_gguf(vocabulary)
    assert spelled(vocabulary, tokenizer.encode("aca")) == "a|a"
    assert spelled(vocabulary, tokenizer.encode("aabaa")) == "a|a|b|aa"


def test_a_sentencepiece_vocabulary(from_gguf):
    scores = {"ab": -2.0, "bc": -1.0, "▁a": -3.0, "yz": -5.0, "xy": -5.0, "q▁": 0.0}
    vocabulary = sentencepiece(scores, {"[1": USER_DEFINED, "1]]": USER_DEFINED})
    tokenizer = from_gguf(vocabulary)
    ids = tokenizer.encode("abc ab\u00e9 a")
    assert spelled(vocabulary, ids) == "<s>|▁a|bc|▁|ab|<0xC3>|<0xA9>|▁a"
    assert list(tokenizer.stream(ids)) == ["a", "bc", " ", "ab", "\u00e9", " a"]
    assert list(tokenizer.stream(ids[-1:], after=ids[:2])) == [" a"]
    # Of equal scores the leftmost wins, and every special token is followed by a space prefix.
    assert spelled(vocabulary, tokenizer.encode("xyz</s>a")) == "<s>|▁|xy|z|</s>|▁a"
    assert spelled(vocabulary, tokenizer.encode("[1]]")) == "<s>|▁|[|1]]"  # the longest wins
    assert spelled(vocabulary, tokenizer.encode("q a")) == "<s>|▁|q▁|a"  # a merge across a space
    bare = from_gguf(vocabulary | {"add_space_prefix": False, "add_bos_token": False})
    assert spelled(vocabulary, bare.encode("abc")) == "a|bc"
    phi3 = from_gguf(vocabulary, more={"general.name": "Phi-3 mini"})
    assert spelled(vocabulary, phi3.encode("</s>\n a")) == "<s>|</s>|▁a"


@pytest.mark.parametrize(
    ("vocabulary", "template", "expected"),
    [
        (byte_level(), CONTENT, "x"),
        (byte_level(), "{{ bos_token }}" + CONTENT, "<s>|x"),
        (byte_level(add_bos_token=True), CONTENT, "<s>|x"),
        (byte_level(pre="llama-bpe"), "{{ bos_token }}" + CONTENT, "<s>|x"),
        (byte_level(pre="tekken", add_bos_token=False), CONTENT, "x"),
        (byte_level(add_eos_token=True), CONTENT + "{{ eos_token }}", "x|</s>"),
        (sentencepiece(), CONTENT + "{{ eos_token }}", "<s>|▁|x|</s>"),
        (sentencepiece(bos_token_id=9999, token_type=None), "{{ bos_token }}" + CONTENT, "<s>|▁|x"),
    ],
)
def test_start_and_end_tokens_of_a_chat(vocabulary, template, expected, from_gguf):
    assert spelled(vocabulary, from_gguf(vocabulary, template).encode_chat(chat("x"))) == expected


END_CASES = [
    ({"<|im_end|>": NORMAL, "<|im_start|>": CONTROL}, {}, "</s> <|im_end|>"),
    ({"<|file_sep|>": USER_DEFINED, "<|fim_prefix|>": NORMAL}, {}, "</s> <|file_sep|>"),
    ({"<|fim_pad|>": CONTROL}, {"fim_pad_token_id": 0}, "</s> <unk>"),
    ({}, {"eos_token_id": 0, "eot_token_id": 9999, "eom_token_id": 1}, "</s> <s> <unk>"),
    ({"<|end|>": CONTROL}, {}, "</s> <|end|>"),
    (dict.fromkeys(["<|end|>", "<|call|>", "<|return|>"], CONTROL), {}, "</s> <|call|> <|return|>"),
    ({"<|tool_response>": CONTROL}, {"eos_token_id": 0}, "<unk> <|tool_response>"),
]


@pytest.mark.parametrize(("added", "keys", "expected"), END_CASES)
def test_end_tokens(added, keys, expected, tmp_path):
    vocabulary = sentencepiece(added=added, **keys)
    path = write_gguf(tmp_path, vocabulary)
    ends = read_end_tokens(section(path, load(path).metadata, "tokenizer.ggml"))
    assert {vocabulary["tokens"][token] for token in ends} == set(expected.split())


def test_bitnets_placeholder_template_is_replaced(from_gguf):
    vocabulary = byte_level({"<|eot_id|>": CONTROL}, pre=None)
    placeholder = "Human: {{ messages[-1].content }}\n\nBITNETAssistant: {{ eos_token }}"
    tokenizer = from_gguf(vocabulary, placeholder, "bitnet-b1.58")
    expected = "System: Be<|eot_id|>User: 1234<|eot_id|>Assistant: "
    ids = tokenizer.encode_chat(chat(" 1234\n", system="Be"))
    assert ids == from_gguf(vocabulary | {"pre": "llama-bpe"}).encode(expected)
    assert ids[0] == 1 and tokenizer.end_tokens == {2, VOCAB}


def test_gemma3_as_google_and_ollama_publish_it(from_gguf):
    added = {"<start_of_turn>": NORMAL, "<end_of_turn>": NORMAL, "<image_soft_token>": USER_DEFINED}
    vocabulary = sentencepiece(added=added, eos_token_ids=[2, 7])
    rows = len(vocabulary["tokens"]) - 1
    tensors = {"token_embd.weight": np.zeros((rows, 2), np.float32)}
    tokenizer = from_gguf(vocabulary, architecture="gemma3", tensors=tensors)
    assert spelled(vocabulary, tokenizer.encode_chat(chat(" a ", "b", system="S"))) == (
        "<s>|<start_of_turn>|u|s|e|r|\n|S|\n|\n|a|<end_of_turn>|\n|"
        "<start_of_turn>|m|o|d|e|l|\n|b|<end_of_turn>|\n|<start_of_turn>|m|o|d|e|l|\n"
    )
    assert tokenizer.end_tokens == {2, 7, rows - 1}
    assert max(tokenizer.encode("<image_soft_token>")) < rows
    base_model = from_gguf(vocabulary | {"add_space_prefix": False}, architecture="gemma3")
    assert base_model._template is None


def test_templates_that_llama_cpp_knows_by_name(from_gguf):
    text = from_gguf(byte_level(), "chatml")._template.render(chat("x"))
    assert text == ["<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n"]
    tokenizer = from_gguf(byte_level(), more={"tokenizer.chat_template.tool_use": "T"})
    assert tokenizer._template.source == "T"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "'t5'"),
        ({"model": None}, "model' is missing"),
        ({"pre": "kimi-k2"}, "'kimi-k2'"),
        ({"token_type": [1]}, "token_type"),
        ({"tokens": [1, 2]}, "tokens"),
        ({"merges": None}, "merges"),
        ({"bos_token_id": "1"}, "bos_token_id"),
    ],
)
def test_a_vocabulary_that_cannot_be_used(changes, message, from_gguf):
    with pytest.raises(ValueError, match=message):
        from_gguf(byte_level(**changes))


PIECES = [
    *"aBé日ß12٣ \n\r\t'./(|`\u00a0\u0301\u3002",
    "'ll",
    "'S",
    "  ",
    "</s>",
    "<u>",
    "<|im_end|>",
]


def random_texts(count=150):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randrange(16))) for _ in range(count)]


def every_pair():
    """A byte-level vocabulary that merges any two bytes, so that its tokens show the words."""
    symbols = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    used = sorted(set(symbols.pre_tokenize_str("".join(PIECES))[0][0]))
    pairs = list(itertools.product(used, repeat=2))
    random.Random(0).shuffle(pairs)
    vocabulary = byte_level({"<u>": USER_DEFINED, "<|im_end|>": NORMAL})
    new = sorted({a + b for a, b in pairs} - set(vocabulary["tokens"]))
    return vocabulary | {
        "tokens": vocabulary["tokens"] + new,
        "token_type": vocabulary["token_type"] + [NORMAL] * len(new),
        "merges": [f"{a} {b}" for a, b in pairs],
    }


def assert_as_llama_cpp(path):
    llama_cpp = pytest.importorskip("llama_cpp")
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    tokenizer = load_tokenizer(path)
    for text in random_texts():
        assert tokenizer.encode(text) == peer.tokenize(text.encode(), True, True), text
    ends = {t for t in range(peer.n_vocab()) if llama_cpp.llama_vocab_is_eog(peer.vocab, t)}
    assert tokenizer.end_tokens == ends
    peer.close()


@pytest.mark.llama_cpp
@pytest.mark.parametrize("pre", [None, *PRE_TOKENIZERS])
def test_llama_cpp_splits_words_as_we_do(pre, tmp_path):
    assert_as_llama_cpp(write_gguf(tmp_path, every_pair() | {"pre": pre}))


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("added", "keys"), [case[:2] for case in END_CASES])
def test_llama_cpp_reads_sentencepiece_as_we_do(added, keys, tmp_path):
    rng = random.Random(0)
    words = {"".join(rng.choices("aB12▁'./", k=rng.randint(2, 3))) for _ in range(300)}
    scores = {word: float(rng.randrange(4)) for word in sorted(words)}  # with many ties
    assert_as_llama_cpp(write_gguf(tmp_path, sentencepiece(scores, added | {"<u>": 4}, **keys)))
