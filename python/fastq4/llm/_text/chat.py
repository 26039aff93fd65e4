"""A model's chat template: from a list of messages to the text that the model continues."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..._files.errors import printable
from . import limits
from .conversation import Message
from .sandbox import Sandbox, SandboxError

# The formats for GGUF files whose own template is missing or is only a name or a placeholder.
CHATML = """\
{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}\
{% endfor %}{{ '<|im_start|>assistant\n' }}"""
BITNET = """\
{{ bos_token }}\
{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}<|eot_id|>{% endfor %}\
Assistant: """
GEMMA3 = """\
{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}\
{{ bos_token }}{% for m in messages[1 if system else 0:] %}\
{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}\
{{ (system if loop.first else '') + m.content | trim + '<end_of_turn>\n' }}\
{% endfor %}{{ '<start_of_turn>model\n' }}"""


class TemplateError(ValueError):
    """A chat template is damaged, refused the messages or went past a limit."""

    __module__ = "fastq4.llm"


def _failure(cause: str) -> TemplateError:
    return TemplateError(f"the chat template failed: {printable(cause)}")


class ChatTemplate:
    """`variables` are the special tokens' texts. `llama_cpp` is true for a GGUF file's template.

    Some models have a second template, `tool_source`, for conversations with tools.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        *,
        llama_cpp: bool,
        tool_source: str | None = None,
    ) -> None:
        self.source, self._for_tools = source, None
        if tool_source:
            self._for_tools = ChatTemplate(tool_source, variables, llama_cpp=llama_cpp)
        arguments = {
            "source": source,
            "variables": dict(variables),
            "llama_cpp": llama_cpp,
            "max_characters": limits.TEXT_CHARACTERS,
        }
        self._sandbox = Sandbox(
            "template",
            "Template",
            arguments,
            seconds=limits.TEMPLATE_SECONDS,
            memory=limits.TEMPLATE_MEMORY,
        )

    def for_tools(self) -> ChatTemplate:
        return self._for_tools or self

    def render(
        self,
        messages: Sequence[Message],
        markers: Sequence[str] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The conversation's text, up to where the reply begins, as a list of parts.

        The text is cut in the middle of each of the `markers` that came from the arguments.
        """
        if len(self.source.encode(errors="replace")) > limits.TEMPLATE_BYTES:
            raise _failure(f"it is longer than its limit of {limits.TEMPLATE_BYTES} bytes")
        request = messages, markers, variables or {}
        seconds = limits.TEMPLATE_SECONDS + len(messages) * limits.TEMPLATE_SECONDS_PER_MESSAGE
        try:
            return self._sandbox.call("render", *request, seconds=seconds)
        except SandboxError as error:
            raise _failure(str(error)) from None

    def close(self) -> None:
        self._sandbox.close()
        if self._for_tools is not None:
            self._for_tools.close()
