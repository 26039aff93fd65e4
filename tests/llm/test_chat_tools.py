"""Tools, tool calls and variables in a chat template."""

import json

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from fastq4.llm import TemplateError, load_tokenizer
from fastq4.llm._text.chat import ChatTemplate
from support.vocabularies import byte_level, chat, trained, write_folder, write_gguf

TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "now"}}
CALLS = """{% for m in messages %}{{ m.content }};
{%- for call in m.tool_calls %}{{ ARGUMENTS }}{% endfor %}{% endfor %}"""


def calling(arguments):
    call = {"type": "function", "function": {"name": "now", "arguments": arguments}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "hm"}
    return [*chat("When?"), reply, {"role": "tool", "content": "noon"}]


def test_a_folder_gives_the_template_what_transformers_does(tmp_path):
    source = "{{ [messages, tools, documents, enable_thinking] | tojson }}"
    messages, variables = calling({"zone": "é"}), {"enable_thinking": False}
    [text], _ = render_jinja_template([messages], [TOOL], chat_template=source, **variables)
    tokenizer = load_tokenizer(write_folder(tmp_path, source))
    ids = tokenizer.encode_chat(messages, tools=[TOOL], chat_template_kwargs=variables)
    assert ids == trained().encode(text).ids


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("call.function.arguments | tojson", '{"a": 1}'), ("call.function.arguments", '{"a":1}')],
)
def test_llama_cpp_gives_arguments_in_the_form_that_the_template_takes(arguments, expected):
    template = ChatTemplate(CALLS.replace("ARGUMENTS", arguments), {}, llama_cpp=True)
    for given in ({"a": 1}, '{"a":1}'):
        assert template.render(calling(given)) == [f"When?;;{expected}noon;"]


def test_llama_cpp_rebuilds_each_tool():
    template = ChatTemplate("{{ tools[0] | tojson }} {{ enable_thinking }}", {}, llama_cpp=True)
    function = {"name": "now", "description": "", "parameters": {"type": "object"}}
    [text] = template.render(chat("x"), (), {"tools": [TOOL], "enable_thinking": False})
    assert text == json.dumps({"type": "function", "function": function}) + " False"
    with pytest.raises(TemplateError, match='each tool needs a "function" with a "name"'):
        template.render(chat("x"), (), {"tools": [{}]})


@pytest.mark.parametrize(
    ("source", "expected"),
    [("{{ messages[0].content }}", "a\nb"), ("{{ messages[0].content[-1].text }}", "b")],
)
def test_text_parts_are_joined_unless_the_template_reads_them(source, expected):
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert ChatTemplate(source, {}, llama_cpp=False).render(chat(parts)) == [expected]


@pytest.mark.parametrize("kind", ["gguf", "folder"])
def test_the_template_for_tools_keeps_their_markers_as_text(kind, tmp_path):
    source = "<s>{{ tools[0].function.name }}{{ note }}</s>"
    if kind == "gguf":
        more = {"tokenizer.chat_template.tool_use": source}
        tokenizer = load_tokenizer(write_gguf(tmp_path, byte_level(), "<s></s>", more=more))
    else:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(source, "utf-8")
        tokenizer = load_tokenizer(write_folder(tmp_path, "<s></s>"))
    plain = tokenizers.Tokenizer.from_str(trained().to_str())
    plain.encode_special_tokens = True
    tools = [{"type": "function", "function": {"name": "</s>"}}]
    ids = tokenizer.encode_chat(chat("x"), tools=tools, chat_template_kwargs={"note": "<s>"})
    assert ids == [1, *plain.encode("</s><s>").ids, 2]
    assert tokenizer.encode_chat(chat("x"), tools=[]) == [1, 2]
