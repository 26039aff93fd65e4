"""Checks a chat's messages, tools and template variables, and copies them as plain JSON values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import limits

Message = Mapping[str, Any]  # with the keys "role" and "content"
Tool = Mapping[str, Any]  # a function's JSON schema

_MESSAGES = '[{"role": "user", "content": "Hello"}]'
_TOOLS = '[{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}]'
_MOST_NESTING = 64


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any]  # for the template, with "tools" if there are any
    characters: int  # in all of their strings


def read_conversation(
    messages: Sequence[Message],
    tools: Sequence[Tool] | None,
    variables: Mapping[str, Any] | None,
) -> Conversation:
    _check_messages(messages)
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, not {type(variables).__name__}")
    strings: list[str] = []
    plain_messages = _plain(messages, "messages", strings)
    plain_variables = _plain(variables or {}, "chat_template_kwargs", strings)
    for name in ("messages", "tools"):
        if name in plain_variables:
            raise ValueError(f"{name} must be an argument of its own, not in chat_template_kwargs")
    if tools is not None:
        if not (_is_list(tools) and all(isinstance(tool, Mapping) for tool in tools)):
            raise TypeError(f"tools must be a list of dicts, such as {_TOOLS}")
        if tools:
            plain_variables["tools"] = _plain(tools, "tools", strings)
    # The contents go first, so that the position in an error counts from the first message.
    contents = [each["content"] for each in plain_messages if isinstance(each.get("content"), str)]
    check_prompt("".join(contents))
    check_prompt(text := "".join(strings))
    return Conversation(plain_messages, plain_variables, len(text))


def check_prompt(text: str) -> None:
    """Refuses text that is past the limit, or that holds bytes which were not UTF-8."""
    if len(text) > limits.TEXT_CHARACTERS:
        raise ValueError(
            f"the prompt is longer than the limit of {limits.TEXT_CHARACTERS} characters, "
            "whatever the context"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid UTF-8, at character {error.start + 1}") from None


def _check_messages(messages: Sequence[Message]) -> None:
    if not _is_list(messages):
        kind = type(messages).__name__
        raise TypeError(f"messages must be a list such as {_MESSAGES}, not {kind}")
    if not messages or not all(map(_is_message, messages)):
        raise ValueError(
            f"a chat needs messages, each with a string as its role and content: {_MESSAGES}"
        )
    for index, message in enumerate(messages):
        if _is_list(parts := message.get("content")) and not all(map(_is_text_part, parts or ())):
            raise ValueError(
                f"the content of messages[{index}] may hold only text, as "
                '[{"type": "text", "text": "Hello"}]; fastq4 reads no images or sound'
            )


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_message(message: object) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    if (content := message.get("content")) is None:
        return bool(message.get("tool_calls"))
    return isinstance(content, str) or _is_list(content)


def _is_text_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def _plain(value: Any, name: str, strings: list[str], depth: int = 0) -> Any:
    """Copies `value`, and adds its strings to `strings`."""
    if depth > _MOST_NESTING:
        raise ValueError(f"{name} is nested more than {_MOST_NESTING} levels deep")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        strings.append(value)
    if isinstance(value, str | int | float | None):
        return value
    if _is_list(value):
        return [_plain(item, name, strings, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, name, strings, depth + 1) for key, item in value.items()}
    raise TypeError(
        f"{name} may hold only strings, numbers, lists and dicts with string keys, "
        f"but holds a {type(value).__name__}"
    )
