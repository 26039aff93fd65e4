"""Renders a chat template. A template is downloaded code, so it runs in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from ._sources import require

# transformers adds a `generation` block to Jinja. It only marks the replies for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Replaces Jinja's `tojson`, which would escape the characters that are special in HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def render(template: str, messages: list[dict[str, str]], special: Mapping[str, str]) -> str:
    sandbox = require("jinja2.sandbox", "a chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)
    template = _GENERATION_TAG.sub(r"\1\2with\3", template)
    try:
        return environment.from_string(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **special
        )
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the chat template failed: {error}; --raw goes without it") from None
