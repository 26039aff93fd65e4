"""A model's chat template: from a list of messages to the text that the model continues."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._files.errors import printable
from . import limits
from .sandbox import Sandbox, SandboxError

Message = Mapping[str, Any]  # with the keys "role" and "content"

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
    """`variables` are the special tokens' texts. `llama_cpp` is true for a GGUF file's template."""

    def __init__(self, source: str, variables: Mapping[str, str], *, llama_cpp: bool) -> None:
        self.source = source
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

    def render(self, messages: Sequence[Message], markers: Sequence[str] = ()) -> list[str]:
        """The conversation's text, up to where the reply begins, as a list of parts.

        The text is cut in the middle of each of the `markers` that came from a message.
        """
        if len(self.source.encode(errors="replace")) > limits.TEMPLATE_BYTES:
            raise _failure(f"it is longer than its limit of {limits.TEMPLATE_BYTES} bytes")
        request = [dict(message) for message in messages], list(markers)
        seconds = limits.TEMPLATE_SECONDS + len(messages) * limits.TEMPLATE_SECONDS_PER_MESSAGE
        try:
            return self._sandbox.call("render", *request, seconds=seconds)
        except SandboxError as error:
            raise _failure(str(error)) from None

    def close(self) -> None:
        self._sandbox.close()
