"""Converts text to token ids and back, with a tokenizer.json or a GGUF file's vocabulary."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import FileFormatError, load
from . import _gguf, _vocabulary
from ._architectures import BY_GGUF_NAME
from ._chat import render
from ._config import Settings, read_json
from ._sources import Source, locate, require

_HINT = "give --tokenizer a tokenizer.json, its folder or the model's Hugging Face name"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Tokenizer:
    native: Any  # a `tokenizers.Tokenizer`
    template: str | None
    special: dict[str, str]  # the template's variables bos_token and eos_token
    prefix: Sequence[int] = ()  # the start token of plain text, if `native` does not add it

    @property
    def end_tokens(self) -> set[int]:
        token = self.native.token_to_id(self.special.get("eos_token", ""))
        return set() if token is None else {token}

    def encode(self, text: str) -> list[int]:
        return [*self.prefix, *self.native.encode(text).ids]

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Returns the ids of a conversation, up to where the model's reply begins."""
        assert self.template is not None
        text = render(self.template, messages, self.special)
        return self.native.encode(text, add_special_tokens=False).ids

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of `tokens`, which follow the ids `after`, in whole characters."""
        # A token's text depends on the tokens before it, so those are decoded along with it.
        shown, waiting, piece = list(after), [], ""
        for token in tokens:
            waiting.append(token)
            piece = self.native.decode(shown + waiting)[len(self.native.decode(shown)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                shown, waiting, piece = waiting, [], ""
        if piece:
            yield piece


def load_tokenizer(source: Source) -> Tokenizer:
    """Loads the tokenizer of a GGUF file, a tokenizer.json, a folder or a Hugging Face name."""
    library = require("tokenizers", "turning text into tokens")
    path = locate(source, weights=False)
    if path.is_dir():
        return _from_json(library, path / "tokenizer.json")
    return _from_json(library, path) if path.suffix == ".json" else _from_gguf(library, path)


def _from_json(library: Any, path: Path) -> Tokenizer:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}; {_HINT}")
    try:
        native = library.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises plain `Exception`
        raise FileFormatError(f"{path}: not a tokenizer: {error}") from None
    native.no_truncation()
    native.no_padding()

    config = read_json(path.with_name("tokenizer_config.json"), optional=True)
    special = {}
    for name in ("bos_token", "eos_token"):
        token = config.get(name)
        if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
            special[name] = text
    return Tokenizer(native, _find_template(path.parent, config), special)


def _find_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig")
    template = config.get("chat_template")
    template = template or read_json(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(template, list):  # a list of named templates
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def _from_gguf(library: Any, path: Path) -> Tokenizer:
    metadata = load(path).metadata
    architecture = BY_GGUF_NAME.get(str(metadata.get("general.architecture")))
    vocabulary = _gguf.section(path, metadata, "tokenizer.ggml")
    try:
        splitter = architecture.gguf_splitter if architecture else None
        native, adds_bos = _vocabulary.build(library, vocabulary, splitter)
        special, prefix = _read_special_tokens(vocabulary, adds_bos)
    except ValueError as error:
        raise ValueError(f"{error}; {_HINT}") from None
    template = metadata.get("tokenizer.chat_template")
    return Tokenizer(native, template if isinstance(template, str) else None, special, prefix)


def _read_special_tokens(vocabulary: Settings, adds_bos: bool) -> tuple[dict[str, str], list[int]]:
    texts = vocabulary.array("tokens", str)
    ids = {
        name: vocabulary.integer(f"{name}_id", least=0, most=len(texts) - 1)
        for name in ("bos_token", "eos_token")
        if vocabulary.get(f"{name}_id") is not None
    }
    prefix = [ids["bos_token"]] if adds_bos and "bos_token" in ids else []
    return {name: texts[token] for name, token in ids.items()}, prefix
