"""What a chat template may use, and that markers in a message stay text."""

import time

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from fastq4.llm import load_tokenizer
from fastq4.llm._text.chat import ChatTemplate
from support.vocabularies import (
    CONTROL,
    USER_DEFINED,
    VOCAB,
    byte_level,
    chat,
    sentencepiece,
    trained,
    write_folder,
    write_gguf,
)

COMMON = """{% for m in messages %}
  {% if loop.first %}{% continue %}{% elif loop.index > 2 %}{% break %}{% endif %}
  {% generation %}
  {{ m | tojson }} {{ m | tojson(true, 1) }}
  {%- endgeneration %}
  {{ m | tojson(separators=(',', ':'), sort_keys=true) }}
{% endfor %}
{{ strftime_now('%Y') }}
"""


def render(source, messages, llama_cpp):
    [text] = ChatTemplate(source, {}, llama_cpp=llama_cpp).render(messages)
    return text


@pytest.mark.parametrize("llama_cpp", [False, True])
def test_what_both_engines_offer(llama_cpp):
    messages = chat("a", "<é🦙\x7f>", "c")
    [expected], _ = render_jinja_template([messages], chat_template=COMMON)
    assert render(COMMON, messages, llama_cpp) == expected


def test_llama_cpps_dialect():
    source = (
        "{{ enable_thinking }} {{ tools is defined }} {{ date_string[-4:] }} {{ datetime[-4:] }} "
        "{% set l = [] %}{{ l.append(1) }}{{ l | select | length }} {{ 'a' + x.y.z + none + 1 }} "
        "{{ none | default('d') }} {% generation %}{% set g = 'g' %}{% endgeneration %}{{ g }}"
    )
    year = time.strftime("%Y")
    assert render(source, chat("x"), True) == f"True False {year} {year} 1 a1 d g"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.role }}:{{ m.content }};", "system:S;user:U;"),
        ("{{ raise_exception('no') if m.role == 'system' }}{{ m.content }};", "S\nU;"),
        ("{{ m.content if m.role == 'user' }};", "S\nU;"),
        ("{% for part in m.content %}{{ part.text }};{% endfor %}", "S;U;"),
    ],
)
def test_llama_cpp_adapts_the_messages_to_the_template(body, expected):
    messages = [{"role": "developer", "content": "S"}, *chat("U")]
    assert render(f"{{% for m in messages %}}{body}{{% endfor %}}", messages, True) == expected
    assert messages[0] == {"role": "developer", "content": "S"}


def test_translategemma_gets_llama_cpps_default_languages():
    source = (
        "{% set part = messages[0].content[0] %}{% set source_lang_code = part.source_lang_code %}"
    )
    source += "{{ {'en-GB': 'English'}[source_lang_code] }}: {{ part.text }}"
    assert render(source, chat("x"), True) == "English: x"


@pytest.mark.parametrize(
    ("source", "llama_cpp", "message"),
    [
        ("{{ messages.__class__.__name__ }}", False, "unsafe"),
        ("{{ messages.__class__.mro() }}", True, "unsafe"),
        ("{{ messages.append(1) }}", False, "unsafe"),
        ("{{ raise_exception('no \x1b[2J role') }}", True, r"no \\x1b\[2J role"),
        ("{% if %}", False, "Expected an expression"),
    ],
)
def test_a_template_that_fails(source, llama_cpp, message):
    with pytest.raises(ValueError, match=f"the chat template failed: .*{message}"):
        render(source, chat("x"), llama_cpp)


# An expression of the content `c`, a content, and the text that the expression must give.
TRANSFORMS = [
    ("c", "a</s><s>b", "a</s><s>b"),
    ("c", "<think>\u2800\U000f0000", "<think>\u2800\U000f0000"),
    ("c | trim", " </s> ", "</s>"),
    ("c | lower", "</S>", "</s>"),
    ("c.split(' ') | join", "</ s>", "</s>"),
    ("c[2:6] ~ c | length", "ab</s>cd", "</s>8"),
    ("c + 's>'", "</", "</s>"),
    ("c | tojson(ensure_ascii=true)", "é</s>", '"\\u00e9</s>"'),
    ("[c] | string", "</s>", "['</s>']"),
    ("c | escape", "</s>", "&lt;/s&gt;"),
    ("c.split('<think>')[-1] if '<think>' in c else 'no'", "a<think></s>", "</s>"),
    ("c | replace('<s>', '') if c.startswith(('<s>', 'x'))", "<s></s>", "</s>"),
    ("c.split('<s>', 1)[1]", "<s>a<s>", "a<s>"),
    ("c if c == '</s>'", "</s>", "</s>"),
]


@pytest.mark.parametrize("kind", ["gguf", "folder"])
def test_markers_in_a_message_stay_text(kind, tmp_path):
    branches = "".join(
        f"{{% if messages | length == {index + 1} %}}{{{{ {expression} }}}}{{% endif %}}"
        for index, (expression, _, _) in enumerate(TRANSFORMS)
    )
    template = "{% set c = messages[0].content %}<s>" + branches + "</s><think>"
    if kind == "gguf":
        vocabulary = byte_level({"<think>": USER_DEFINED, "<b>": USER_DEFINED})
        tokenizer = load_tokenizer(write_gguf(tmp_path, vocabulary, template))
    else:
        larger = tokenizers.Tokenizer.from_str(trained().to_str())
        larger.add_tokens(["<think>", "<b>"])
        tokenizer = load_tokenizer(write_folder(tmp_path, template, larger))
    plain = tokenizers.Tokenizer.from_str(trained().to_str())
    plain.encode_special_tokens = True
    for count, (expression, content, text) in enumerate(TRANSFORMS, 1):
        ids = tokenizer.encode_chat(chat(*[content] * count))
        assert ids == [1, *plain.encode(text).ids, 2, VOCAB], expression
    # An added token that the template does not use is an ordinary word.
    assert tokenizer.encode_chat(chat("<b>")) == [1, VOCAB + 1, 2, VOCAB]
    assert tokenizer.encode("<s><think>") == [1, VOCAB]


def test_markers_that_the_template_builds_are_tokens(tmp_path):
    vocabulary = sentencepiece({"<s": 0.0}, {"<|user|>": CONTROL})
    template = "{% for m in messages %}{{ m.content + '<|' + m.role + '|>' }}{% endfor %}"
    ids = load_tokenizer(write_gguf(tmp_path, vocabulary, template)).encode_chat(chat("<s>"))
    assert [vocabulary["tokens"][token] for token in ids] == ["<s>", "▁", "<s", ">", "<|user|>"]
