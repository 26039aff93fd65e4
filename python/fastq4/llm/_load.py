"""`llm.load`: finds a checkpoint, reads its configuration and builds the model."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from .. import load as load_tensors
from .._backends.dispatch import device_for
from .._core.checks import choice, integer
from .._core.formats import find_writable_format
from .._core.settings import for_call
from .._files.checkpoint import Checkpoint
from .._files.quantized.weights import Weights
from .._ops.kv_cache import check_head_dim, read_cache_dtype
from .._ops.products import ROUNDINGS
from ._config import gguf, transformers
from ._config.config import MAX_CONTEXT, Config
from ._model import Model
from ._sources import Source, locate
from ._text.tokenizer import Tokenizer
from ._tokenizer_source import LazyTokenizer, load_tokenizer
from ._weights.builder import DecoderBuilder, Progress

_DEFAULT_CONTEXT = 4096


def load(
    source: Source,
    *,
    format: str | None = None,
    pack: bool = True,
    context: int | None = None,
    precision: str = "fast",
    cache_dtype: str | None = None,
    backend: str | None = None,
    mmap: bool = True,
    tokenizer: Tokenizer | Source | None = None,
    progress: Progress | None = None,
) -> Model:
    """Loads a model from a GGUF file, a Hugging Face or MLX folder, or a Hugging Face name.

    `format` is the format to quantize float weights to. By default they stay as they are.
    `pack` copies quantized weights into the CPU's fastest layout; `False` uses them in place.
    `context` is the KV cache's capacity in tokens: by default the trained length, up to 4096.
    `precision="float32"` keeps the activations and the cache in float32. By default activations
    are rounded to int8 and the cache is float16.
    `cache_dtype` overrides the cache's type. "q8_0" takes 56% of float16's memory.
    `backend` chooses the device, as it does for any operation.
    `mmap=False` reads the files into memory, so that changing them later cannot affect the model.
    `tokenizer` replaces the model's own. It is a `Tokenizer`, or a source for `load_tokenizer`.
    `progress(done, layers)` is called as the layers' weights are prepared, first with 0.
    """
    if format is not None:
        format = find_writable_format("load", format).name
    if context is not None:
        context = integer("load", "context", context, 1, MAX_CONTEXT)
    choice("load", "precision", precision, ROUNDINGS)
    if cache_dtype is None:
        cache_dtype = "float32" if precision == "float32" else "float16"
    cache_dtype = read_cache_dtype("load", "cache_dtype", cache_dtype)
    runs_on = for_call("load", backend).backend
    device_for("load", runs_on, 0)  # fails before any download if the back end is unavailable

    if not (tokenizer is None or isinstance(tokenizer, Tokenizer)):
        tokenizer = load_tokenizer(tokenizer)
    path = locate(source)
    tensors, config = open_checkpoint(path, mmap)
    check_head_dim("load", cache_dtype, config.head_dim)

    if runs_on == "auto" and not device_for("load", runs_on, config.active_weights):
        # Prompts stay on the CPU too: a GPU would need a second, unpacked copy of the weights.
        backend = runs_on = "cpu"
    pack = pack and runs_on == "cpu"
    context = context or min(config.trained_context, _DEFAULT_CONTEXT)
    if config.has_dynamic_rope and context > config.trained_context:
        raise ValueError(
            f"load: context is {context}, but fastq4 supports this model's 'dynamic' RoPE scaling "
            f"only within its trained length, {config.trained_context}"
        )
    builder = DecoderBuilder(path, tensors, config, format, pack, mmap)
    del tensors  # so that the builder can free each tensor that was read into memory
    decoder = builder.build(context, precision, cache_dtype, backend, progress or (lambda *_: None))
    name, end_tokens = config.architecture.name, config.end_tokens
    if tokenizer is None:
        return Model(decoder, name, end_tokens, LazyTokenizer(path, mmap))
    return Model(decoder, name, end_tokens | tokenizer.end_tokens, tokenizer)


def open_checkpoint(path: Path, mmap: bool = True) -> tuple[Checkpoint, Config]:
    """A model's tensors and configuration, before any weights are prepared."""
    tensors: Checkpoint
    if path.is_dir():
        if not (path / "config.json").exists() and (file := min(path.glob("*.gguf"), default=None)):
            raise FileNotFoundError(f"{path} has no config.json; name a GGUF file, such as {file}")
        # An unsupported model is reported first, since that explains any error in its tensors.
        transformers.read_config(path)
        tensors = Weights(load_tensors(path, mmap=mmap))
        config = transformers.read_config(path, tensors, tensors.metadata.get("format") == "mlx")
        config = _ignoring(config, tensors.leftovers())
    elif path.suffix in (".safetensors", ".json"):
        raise ValueError(f"{path} is only part of a model; give its folder, {path.parent}")
    else:
        tensors = load_tensors(path, mmap=mmap)
        config = gguf.read_config(path, tensors, tensors.metadata)
    return tensors, config


def _ignoring(config: Config, tensors: frozenset[str]) -> Config:
    is_ignored = config.names.is_ignored
    names = config.names._replace(is_ignored=lambda name: name in tensors or is_ignored(name))
    return dataclasses.replace(config, names=names)
