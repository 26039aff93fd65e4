"""Renders a chat template with Jinja, and finds the markers that came from the messages.

A marker is the text of a control token, such as "<|im_end|>". To learn which markers the template
wrote, it is rendered a second time on disguised messages, in which a stand-in character replaces
each character that a marker starts or ends with. Stand-ins keep their place through `trim`,
`split`, slices and the like, so any marker in the second text is the template's own.
"""

import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

Messages = list[dict[str, Any]]
Variables = dict[str, Any]

# transformers adds a `generation` block to Jinja. It only marks the replies for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_FINAL_PART = "<|channel|>final<|message|>"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "Probe0123"
_FIRST_STAND_IN = 0x2800  # Braille patterns are printable, and are neither letters nor spaces
_SEARCH_METHODS = re.compile(
    r"r?(split|partition|find|index)|(starts|ends)with|remove(pre|suf)fix|count|replace"
)


class _Disguise:
    """A one-to-one replacement of `characters` by others that do not occur in `used`."""

    def __init__(self, characters: set[str], used: set[str]) -> None:
        candidates = map(chr, range(_FIRST_STAND_IN, 0x110000))
        unused = (each for each in candidates if each.isprintable() and each not in used)
        stand_ins = "".join(itertools.islice(unused, len(characters)))
        self._hide = str.maketrans("".join(sorted(characters)), stand_ins)
        self._reveal = {stand_in: real for real, stand_in in self._hide.items()}

    def hide(self, value: Any) -> Any:
        return _translate(value, self._hide)

    def reveal(self, value: Any) -> Any:
        return _translate(value, self._reveal)

    def search_term(self, text: object, term: Any) -> Any:
        """What the template must look for in `text`, to find `term` although it is disguised."""
        if isinstance(term, tuple):
            return tuple(self.search_term(text, each) for each in term)
        is_hidden = isinstance(text, str) and isinstance(term, str) and self.hide(term) in text
        return self.hide(term) if is_hidden else term


def _translate(value: Any, table: dict[int, int]) -> Any:
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, dict):
        return {_translate(key, table): _translate(item, table) for key, item in value.items()}
    return [_translate(item, table) for item in value] if isinstance(value, list) else value


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _LlamaCppEnvironment(SandboxedEnvironment):
    """llama.cpp's Jinja lets a template change lists, and takes a missing value as empty text."""

    intercepted_binops = frozenset("+")

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, undefined=jinja2.ChainableUndefined, finalize=self._text)
        self.filters["default"] = self.filters["d"] = self._default
        for name in ("items", "map", "reject", "rejectattr", "select", "selectattr", "unique"):
            self.filters[name] = self._listing(self.filters[name])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            return f"{self._text(left)}{self._text(right)}"
        return left + right

    @staticmethod
    def _text(value: Any) -> Any:
        return "" if value is None else value

    @staticmethod
    def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
        is_missing = value is None or jinja2.is_undefined(value) or (boolean and not value)
        return default_value if is_missing else value

    @staticmethod
    def _listing(lazy_filter: Callable[..., Any]) -> Callable[..., list[Any]]:
        """Makes a filter return a list, which has a length, instead of a generator."""
        return functools.wraps(lazy_filter)(
            lambda *args, **kwargs: list(lazy_filter(*args, **kwargs))
        )


class Template:
    """A compiled template. `llama_cpp` chooses llama.cpp's dialect instead of transformers'."""

    def __init__(
        self, source: str, variables: Variables, llama_cpp: bool, max_characters: int
    ) -> None:
        self._source, self._variables = source, variables
        self._llama_cpp, self._max_characters = llama_cpp, max_characters
        self._disguise, self._now = _Disguise(set(), set()), datetime.now()
        self._template = self._compile()

    def render(self, messages: Messages, markers: list[str], variables: Variables) -> list[str]:
        """The conversation's text, cut in the middle of every marker that was in an argument."""
        self._disguise, self._now = _Disguise(set(), set()), datetime.now()
        messages, variables = self._adapt(messages), self._adapt_variables(variables)
        text = self._render(messages, variables)
        if "tools" in variables:
            others = {name: value for name, value in variables.items() if name != "tools"}
            if self._try_render(messages, others) == text:
                raise ValueError("it has no place for tools, so the model would not see them")
        used = set(json.dumps([messages, variables], ensure_ascii=False))
        edges = {edge for marker in markers for edge in _edges(marker)} & used
        if not edges:
            return [text]
        self._disguise = disguise = _Disguise(edges, used | set(text) | set(self._source))
        disguised = self._render(
            [
                # Templates compare roles, and some build markers from them.
                {
                    key: value if key == "role" and value.isalpha() else disguise.hide(value)
                    for key, value in message.items()
                }
                for message in messages
            ],
            {name: disguise.hide(value) for name, value in variables.items()},
        )
        own = list(_find_markers(disguised, markers))
        if disguise.reveal(disguised) != text:
            # The template treated a stand-in differently, as the `escape` filter does.
            if [marker for _, marker in own] == [m for _, m in _find_markers(text, markers)]:
                return [text]
            text = disguise.reveal(disguised)
        cuts = sorted({start + 1 for start, _ in set(_find_markers(text, markers)) - set(own)})
        return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]

    def _compile(self) -> jinja2.Template:
        kind = _LlamaCppEnvironment if self._llama_cpp else ImmutableSandboxedEnvironment
        environment = kind(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda format: self._now.strftime(format)
        )
        environment.filters["tojson"] = self._to_json
        # The block has a scope of its own in transformers, and none in llama.cpp.
        block = (
            {None: "if true", "end": "endif"}
            if self._llama_cpp
            else {None: "with", "end": "endwith"}
        )
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + block[tag[2]] + tag[3], self._source)
        tree = environment.parse(source)
        self._see_through_disguise(environment, tree)
        return environment.from_string(tree)

    def _see_through_disguise(
        self, environment: SandboxedEnvironment, tree: nodes.Template
    ) -> None:
        """Makes comparisons and searches give the same results on disguised messages.

        Qwen3's template, for example, removes earlier reasoning by splitting at "</think>".
        """
        plain_call, plain_replace = environment.call, environment.filters["replace"]

        def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            text = getattr(function, "__self__", None)
            if args and isinstance(text, str) and _SEARCH_METHODS.fullmatch(function.__name__):
                args = (self._disguise.search_term(text, args[0]), *args[1:])
            return plain_call(context, function, *args, **kwargs)

        @jinja2.pass_eval_context
        def replace(context: Any, text: Any, old: Any, *args: Any, **kwargs: Any) -> Any:
            old = self._disguise.search_term(text, old)
            return plain_replace(context, text, old, *args, **kwargs)

        def reveal(value: Any) -> Any:
            return self._disguise.reveal(value) if isinstance(value, str) else value

        def revealed(operand: nodes.Expr) -> nodes.Expr:
            return nodes.Filter(operand, "(reveal)", [], [], None, None, lineno=operand.lineno)

        environment.call = call  # type: ignore[method-assign]
        environment.filters |= {"replace": replace, "(reveal)": reveal}  # no template can spell it
        for comparison in list(tree.find_all(nodes.Compare)):
            comparison.expr = revealed(comparison.expr)
            for operand in comparison.ops:
                operand.expr = revealed(operand.expr)
        tree.set_environment(environment)

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Replaces Jinja's `tojson`, which would escape the characters that are special in HTML."""
        text = json.dumps(
            value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
        )

        def escape(match: re.Match[str]) -> str:
            real = self._disguise.reveal(match[0])
            return match[0] if real < "\x7f" else json.dumps(real)[1:-1]

        return re.sub(r"[^\0-~]", escape, text) if ensure_ascii else text

    def _render(self, messages: Messages, given: Variables) -> str:
        variables = self._variables | {"add_generation_prompt": True}
        given = given | {"messages": messages}
        if self._llama_cpp:
            given = copy.deepcopy(given)  # the template may change them
            variables["enable_thinking"] = True
            variables["datetime"] = self._now.strftime("%b %d %Y")
            variables["date_string"] = self._now.strftime("%d %b %Y")
        else:
            variables |= {"tools": None, "documents": None}
        pieces, length = [], 0
        for piece in self._template.generate(variables | given):
            length += len(piece)
            if length > self._max_characters:
                raise ValueError(
                    f"it wrote more than its limit of {self._max_characters} characters"
                )
            pieces.append(piece)
        return "".join(pieces)

    def _try_render(self, messages: Messages, variables: Variables) -> str:
        try:
            return self._render(messages, variables)
        except Exception:  # a template can raise anything
            return ""

    def _shows(self, role: str, content: Callable[[str], Any]) -> bool:
        """Whether the template's output depends on the content of a first message with `role`."""
        question = [{"role": "user", "content": content("?")}] if role == "system" else []
        first, second = (
            self._try_render([{"role": role, "content": content(text)}, *question], {})
            for text in ("a", "b")
        )
        return first != second

    def _understands(self, messages: Messages) -> bool:
        """Whether it shows the `_PROBE` in the messages, and not as Python would print a dict."""
        text = self._try_render(messages, {})
        return _PROBE in text and f"'{_PROBE}'" not in text

    @functools.cached_property
    def _takes_parts(self) -> bool:
        return self._understands([{"role": "user", "content": _as_parts(_PROBE)}])

    @functools.cached_property
    def _needs_parts(self) -> bool:
        return not self._shows("user", str) and self._shows("user", _as_parts)

    @functools.cached_property
    def _lacks_system(self) -> bool:
        return not self._shows("system", _as_parts if self._needs_parts else str)

    @functools.cached_property
    def _takes_argument_dicts(self) -> bool:
        """Other templates take the arguments of a tool call as JSON text."""
        content = _as_parts if self._needs_parts else str
        function = {"name": "f", "arguments": {"x": _PROBE}}
        calls = [{"type": "function", "function": function, "id": "call00001"}]
        return self._understands(
            [
                {"role": "user", "content": content("?")},
                {"role": "assistant", "content": content(""), "tool_calls": calls},
                {"role": "tool", "content": content("!"), "name": "f", "tool_call_id": "call00001"},
            ]
        )

    def _adapt(self, messages: Messages) -> Messages:
        """Changes the messages as the engine does before it renders them."""
        messages = [
            {key: value for key, value in message.items() if value is not None or key == "content"}
            for message in messages
        ]
        for message in messages:
            content: Any = message.get("content")
            if isinstance(content, list) and not self._takes_parts:
                content = message["content"] = _as_text(content)
            is_reply = message["role"] == "assistant" and isinstance(content, str)
            # gpt-oss's template takes back only the final part of a reply.
            if is_reply and "<|channel|>" in self._source and content.startswith("<|channel|>"):
                message["content"] = content.partition(_FINAL_PART)[2]
        if self._llama_cpp:
            return self._adapt_as_llama_cpp(messages)
        for index, message in enumerate(messages):  # templates read it under different names
            if texts := [message[key] for key in _REASONING_KEYS if key in message]:
                messages[index] = {"thinking": texts[0], **message, "reasoning_content": texts[0]}
        return messages

    def _adapt_as_llama_cpp(self, messages: Messages) -> Messages:
        for message in messages:
            message["content"] = message.get("content") or ""
            if message["role"] == "developer" and "<|channel|>" not in self._source:
                message["role"] = "system"
            if "tool_calls" in message:
                message["tool_calls"] = [self._adapt_call(call) for call in message["tool_calls"]]
        if messages[0]["role"] == "system" and len(messages) > 1 and self._lacks_system:
            texts = [_as_text(message["content"]) for message in messages[:2]]
            messages = [messages[1] | {"content": "\n".join(texts)}, *messages[2:]]
        if "[source_lang_code]" in self._source:  # TranslateGemma, with llama.cpp's defaults
            languages = {"source_lang_code": "en-GB", "target_lang_code": "en-GB"}
            for message in messages:
                if message["role"] == "user":
                    message["content"] = [languages | _as_parts(message["content"])[0]]
        elif self._needs_parts:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        return messages

    def _adapt_call(self, call: Any) -> dict[str, Any]:
        function = _function_of(call, "tool call")
        arguments = function.get("arguments", {})
        if isinstance(arguments, str) and self._takes_argument_dicts:
            try:
                arguments = json.loads(arguments)
            except ValueError as error:
                raise ValueError(f"the arguments of a tool call are not JSON: {error}") from None
        elif not (isinstance(arguments, str) or self._takes_argument_dicts):
            arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
        function = {"name": function["name"], "arguments": arguments}
        identity = {"id": call["id"]} if call.get("id") else {}
        return {"type": "function", "function": function} | identity

    def _adapt_variables(self, variables: Variables) -> Variables:
        """llama.cpp rebuilds each tool from three of its fields."""
        if not (self._llama_cpp and "tools" in variables):
            return variables
        defaults = {"name": "", "description": "", "parameters": {}}
        tools = [
            {"type": "function", "function": {k: each.get(k, v) for k, v in defaults.items()}}
            for each in (_function_of(tool, "tool") for tool in variables["tools"])
        ]
        return variables | {"tools": tools}


def _function_of(item: Any, kind: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'each {kind} needs a "function" with a "name"')
    return function


def _as_text(content: str | list[dict[str, str]]) -> str:
    return "\n".join(part["text"] for part in _as_parts(content))


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    """A message's content in the form that the templates of multimodal models take."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _edges(marker: str) -> set[str]:
    """A marker's first and last punctuation, or its first character if it has none."""
    punctuation = [each for each in marker if not (each.isalnum() or each.isspace())] or marker[:1]
    return {punctuation[0], punctuation[-1]}


def _find_markers(text: str, markers: list[str]) -> Iterator[tuple[int, str]]:
    """Yields each marker in `text` with its position, also where they overlap."""
    known, lengths = set(markers), sorted({len(marker) for marker in markers})
    starts = "|".join(re.escape(start) for start in {marker[:2] for marker in markers})
    for match in re.finditer(f"(?={starts})", text):
        for length in lengths:
            if (candidate := text[match.start() : match.start() + length]) in known:
                yield match.start(), candidate
