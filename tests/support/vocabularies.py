"""Tiny tokenizers, written as GGUF files and as Hugging Face folders."""

import functools
import json

import tokenizers

import fastq4

VOCAB = 320  # that of the tiny models
TEXT = "It's 12345 o'clock in the  caf\u00e9,\n\n    the HTTPServer says: 日本語 🦙!"
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
  {%- endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


@functools.cache
def trained():
    """A byte-level BPE tokenizer whose ids 0, 1 and 2 are <pad>, <s> and </s>."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT[:-6], TEMPLATE], trainer)
    return tokenizer


def byte_level(added=None, **changes):
    """The `tokenizer.ggml` keys for `trained`. `added` maps further tokens to their types."""
    model, added = json.loads(trained().to_str())["model"], added or {}
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(model["vocab"], key=model["vocab"].get), *added],
        "token_type": [CONTROL] * 3 + [NORMAL] * (VOCAB - 3) + list(added.values()),
        "merges": [" ".join(merge) for merge in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes


def sentencepiece(scores=None, added=None, **changes):
    """The keys for a vocabulary of the printable ASCII characters and the tokens in `scores`."""
    scores = dict.fromkeys([*map(chr, range(33, 127)), "▁", "\n"], -99.0) | (scores or {})
    added = added or {}
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *BYTES, *scores, *added],
        "token_type": [
            UNKNOWN,
            CONTROL,
            CONTROL,
            *[BYTE] * 256,
            *[NORMAL] * len(scores),
            *added.values(),
        ],
        "scores": [0.0] * 259 + list(scores.values()) + [0.0] * len(added),
    } | changes


def metadata_of(vocabulary, template=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata["tokenizer.chat_template"] = template
    return {key: value for key, value in metadata.items() if value is not None}


def write_gguf(folder, vocabulary, template=None, architecture="llama", tensors=None, more=None):
    metadata = {"general.architecture": architecture} | metadata_of(vocabulary, template)
    fastq4.save(folder / "vocabulary.gguf", tensors or {}, metadata | (more or {}))
    return folder / "vocabulary.gguf"


def write_folder(folder, template=TEMPLATE, tokenizer=None, **config):
    (tokenizer or trained()).save(str(folder / "tokenizer.json"))
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def chat(*contents, system=None):
    """Messages from the user and the assistant in turn."""
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]
