"""Sets up the tokenizer and the chat template of a GGUF file from its metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import load
from .._metadata import section
from . import chat, limits
from .chat import ChatTemplate
from .pre_tokenizers import PRE_TOKENIZERS
from .sandbox import Sandbox
from .vocabulary import CONTROL, UNKNOWN, USER_DEFINED, Vocabulary

_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_TOOL_TEMPLATE = "tokenizer.chat_template.tool_use"


def read_tokenizer(path: Path) -> tuple[Sandbox, ChatTemplate | None, set[int]]:
    """The tokenizer, the chat template if there is one, and the ids that end a reply."""
    file = load(path)
    metadata, architecture = file.metadata, str(file.metadata.get("general.architecture"))
    settings = section(path, metadata, "tokenizer.ggml")
    name = settings.choice("model", {"gpt2": "ByteLevelBpe", "llama": "SentencePiece"})
    vocabulary = Vocabulary(settings)
    texts = list(vocabulary.texts)
    if architecture == "gemma3":
        # Google's QAT files mark this as a normal token, which a prompt could never contain.
        vocabulary.set_type("<start_of_turn>", CONTROL)
        if "token_embd.weight" in file:  # Ollama's files list an image token that has no embedding
            del texts[file["token_embd.weight"].shape[0] :]

    read_model = _read_bpe if name == "ByteLevelBpe" else _read_sentencepiece
    arguments, adds_bos = read_model(vocabulary, architecture)
    if sum(map(len, [*texts, *arguments.get("merges", ())])) > limits.TOKENIZER_BYTES:
        limit = f"its limit of {limits.TOKENIZER_BYTES} characters"
        raise settings.error("tokens", f"and the merges are longer than {limit}")
    ids = {kind: token for kind in ("bos", "eos") if (token := vocabulary.find(kind)) is not None}
    types = vocabulary.types[: len(texts)]
    arguments |= {
        "texts": texts,
        "types": types,
        "strip_after": _find_stripping_tokens(metadata, texts, types),
        "start": [ids["bos"]] if settings.flag("add_bos_token", adds_bos) and "bos" in ids else [],
        "end": [ids["eos"]] if settings.flag("add_eos_token") and "eos" in ids else [],
    }
    sandbox = Sandbox(
        "gguf_tokenizer",
        name,
        arguments,
        seconds=limits.TOKENIZER_LOAD_SECONDS,
        memory=limits.TOKENIZER_MEMORY,
    )
    source = _choose_template(metadata, architecture)
    variables = {f"{kind}_token": vocabulary.texts[token] for kind, token in ids.items()}
    template, for_tools = None, metadata.get(_TOOL_TEMPLATE)
    if source:
        for_tools = for_tools if isinstance(for_tools, str) else None
        template = ChatTemplate(source, variables, llama_cpp=True, tool_source=for_tools)
    return sandbox, template, vocabulary.end_tokens


def _read_bpe(vocabulary: Vocabulary, architecture: str) -> tuple[dict[str, Any], bool]:
    """The tokenizer's arguments, and whether it adds a start token unless the file says."""
    settings = vocabulary.settings
    if settings.get("pre", "") not in ("", "default"):
        pre = settings.choice("pre", PRE_TOKENIZERS)
    else:  # Microsoft's BitNet file names none, and has Llama 3's vocabulary
        pre = PRE_TOKENIZERS["llama-bpe" if architecture.startswith("bitnet") else "default"]
    merges = list(settings.array("merges", str))
    arguments = {"merges": merges, "patterns": pre.patterns, "ignore_merges": pre.ignore_merges}
    return arguments, pre.adds_bos


def _read_sentencepiece(vocabulary: Vocabulary, architecture: str) -> tuple[dict[str, Any], bool]:
    settings, scores = vocabulary.settings, [0.0] * len(vocabulary.texts)
    if settings.get("scores") is not None:
        scores = vocabulary.read_array("scores", float)
    # Gemma was trained without a space prefix, but Google's and Ollama's files do not say so.
    prefix = settings.flag("add_space_prefix", architecture != "gemma3")
    return {"scores": scores, "add_space_prefix": prefix}, True


def _find_stripping_tokens(
    metadata: Mapping[str, Any], texts: list[str], types: list[int]
) -> list[int]:
    """The tokens that swallow the white space after them. llama.cpp goes by the model's name."""
    name = str(metadata.get("general.name")).lower()
    if "phi-3" not in name and "phi3" not in name:
        return []
    special = (i for i, kind in enumerate(types) if kind in (UNKNOWN, CONTROL, USER_DEFINED))
    return [token for token in special if texts[token] not in _PHI3_KEEPS_SPACE_AFTER]


def _choose_template(metadata: Mapping[str, Any], architecture: str) -> str | None:
    source = metadata.get("tokenizer.chat_template")
    if not isinstance(source, str) or source in ("", "chatml"):
        source = metadata.get(_TOOL_TEMPLATE, source)
    if not isinstance(source, str) or not source:
        # Ollama keeps the template outside the file. llama.cpp's converter leaves it out only
        # for a base model, and always writes add_space_prefix.
        is_ollamas = (
            "tokenizer.ggml.add_space_prefix" not in metadata
            or "tokenizer.ggml.add_padding_token" in metadata
            or "gemma3.mm.tokens_per_image" in metadata
        )
        return chat.GEMMA3 if architecture == "gemma3" and is_ollamas else None
    if "BITNETAssistant" in source:  # the placeholder that Microsoft's converter writes
        return chat.BITNET
    return chat.CHATML if source == "chatml" else source
