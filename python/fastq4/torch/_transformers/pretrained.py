"""`from_pretrained`: builds a transformers model from any checkpoint that `fastq4.load` reads."""

from __future__ import annotations

import copy
import glob
import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from ..._files.errors import quoted
from ..._files.quantized.settings import check_settings
from ..._files.reader import load
from ..._files.transforms import refuse_adapter, refuse_gguf_transforms
from .._marks import METHOD, remove_guard
from . import gguf, gguf_config
from .config import Fastq4Config
from .gguf_rope import add_rope_factors
from .source import Source

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_QUANTIZER_OPTIONS = (
    *("group_size", "precision", "pack", "skip", "include", "fallback"),
    *("embedding_format", "merge_format"),
)
_METHODS = (
    *(None, METHOD, "gptq", "awq", "auto-round", "bitsandbytes"),
    *("compressed-tensors", "modelopt", "mxfp4"),
)
_SCALES = (".scales", ".weight_scale", "_scale_inv")  # not those that only serve activations
_HUB_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(/(?P<file>.+\.gguf))?")


def from_pretrained(
    source: str | os.PathLike[str], *, format: str | None = None, **kwargs: Any
) -> Any:
    """Loads a transformers model whose quantized weights stay quantized.

    `source` is a GGUF file, a model folder that `fastq4.load` reads, or a Hugging Face name such as
    "owner/model" or "owner/model/file.gguf". Float weights are quantized to `format`, if it is
    given. The result's `left_in_floats` is `{name: reason}` for the layers that are not quantized.

    `model_class` is a class such as `transformers.AutoModel`; by default the checkpoint names it.
    `mmap`, as in `fastq4.load`, and the arguments of `Fastq4Config` are accepted too. The rest go
    to transformers' `from_pretrained`, where `dtype`, the type of the activations, defaults to
    float32 unless fastq4's layers saved the model.
    """
    if "quantization_config" in kwargs:
        raise TypeError("from_pretrained: pass format and Fastq4Config's other arguments directly")
    options = {key: kwargs.pop(key) for key in _QUANTIZER_OPTIONS if key in kwargs}
    Fastq4Config(format, **options)  # checks them before a long download
    model_class, config = kwargs.pop("model_class", None), kwargs.pop("config", None)
    old_dtype = kwargs.pop("torch_dtype", None)
    dtype = kwargs.pop("dtype", None) or old_dtype
    wants_info = kwargs.pop("output_loading_info", False)
    path = _locate(source, kwargs)
    if path.is_dir():
        refuse_adapter(path)
    checkpoint = load(path, mmap=kwargs.pop("mmap", True))

    tensors: Source
    if "general.architecture" in checkpoint.metadata or path.suffix == ".gguf":
        folder, tensors = None, gguf.GgufSource(checkpoint)
        refuse_gguf_transforms(path, checkpoint.metadata)
        if config is None:
            config, kwargs = gguf_config.read_config(checkpoint, kwargs)
    else:
        folder = path if path.is_dir() else path.parent
        if config is None:
            read = transformers.AutoConfig.from_pretrained
            config, kwargs = read(folder, return_unused_kwargs=True, **kwargs)
    config, stored = _without_quantization(config)
    if (method := stored.get("quant_method")) not in _METHODS:
        raise ValueError(
            f"from_pretrained: fastq4 cannot run a model quantized as {quoted(method)}"
        )
    if folder is None:
        add_rope_factors(config, gguf_config.read_settings(checkpoint), checkpoint)
    elif method not in (None, METHOD):
        check_settings(folder)
    keeps_floats = format is None and "embedding_format" not in options
    is_saved = any(name.endswith(".weight_header") for name in checkpoint)
    if method == METHOD:
        is_saved = True
        kept = {key: stored[key] for key in _QUANTIZER_OPTIONS if key in stored}
        if format is not None:
            kept.pop("group_size", None)
        options, format = kept | options, format or stored.get("format")
    if folder is not None:
        tensors = Source(checkpoint, is_saved=is_saved, keeps_floats=is_saved and keeps_floats)
        if (folder / "generation_config.json").exists() and "generation_config" not in kwargs:
            kwargs["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)

    if dtype == "auto" or (dtype is None and is_saved):
        dtype = config.dtype
    settings = Fastq4Config(format, **options)
    vars(settings)["source"] = tensors
    kwargs.pop("name_or_path", None)
    model, info = _class_for(config, model_class).from_pretrained(
        None,
        config=config,
        state_dict=tensors.state_dict,
        quantization_config=settings,
        dtype=dtype or torch.float32,
        output_loading_info=True,
        **kwargs,
    )
    _check_complete(path, model, info, may_add_head=model_class is not None)
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return (model, info) if wants_info else model


def _locate(source: Any, kwargs: dict[str, Any]) -> Path:
    """Returns the local file or folder, and takes the options for finding it out of `kwargs`."""
    if not isinstance(source, str | os.PathLike):
        found = type(source).__name__
        raise TypeError(f"from_pretrained: source must be a path or a name, not {found}")
    options = {key: kwargs.pop(key) for key in _HUB_OPTIONS if key in kwargs}
    inner = Path(kwargs.pop("subfolder", None) or "", kwargs.pop("gguf_file", None) or "")
    path = Path(source).expanduser()
    if source and path.exists():
        return path / inner
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or name["repo"].endswith((".gguf", ".safetensors")):
        raise FileNotFoundError(
            f"from_pretrained: {os.fspath(source)!r} is no file or folder, nor a Hugging Face name"
        )
    from huggingface_hub import snapshot_download

    inner /= name["file"] or ""
    if inner.suffix == ".gguf":  # with the other shards of a split file
        patterns = [re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(inner.as_posix()))]
    else:
        patterns = [(inner / files).as_posix() for files in ("*.json", "model*.safetensors")]
    return Path(snapshot_download(name["repo"], allow_patterns=patterns, **options), inner)


def _without_quantization(config: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a copy for which transformers chooses no other quantizer, and what it dropped."""
    config = copy.deepcopy(config)
    stored: dict[str, Any] = {}
    for part in (config.get_text_config(decoder=True), config):
        stored = dict(vars(part).pop("quantization_config", None) or stored)
        if vars(part).pop("quantization", None) and stored.get("quant_method") != METHOD:
            stored = {}  # an MLX folder may keep the settings of its source
    remove_guard(config)
    return config, stored


def _class_for(config: Any, wanted: Any) -> Any:
    if wanted is not None and not hasattr(wanted, "_model_mapping"):
        return wanted
    if wanted is None:
        for name in config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
    default = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    auto = wanted or getattr(transformers, default)
    if type(config) not in auto._model_mapping:
        raise ValueError(
            f"from_pretrained: {auto.__name__} has no class for {quoted(config.model_type)} "
            "models; pass one as model_class"
        )
    found = auto._model_mapping[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _check_complete(path: Path, model: Any, info: dict[str, Any], *, may_add_head: bool) -> None:
    """transformers would only log these, and run with random weights or without the scales."""
    missing = sorted(info["missing_keys"])
    if may_add_head:  # a class for another task has new layers, outside its base model
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = [name for name in missing if name.startswith(prefix) and "pooler" not in name]
    if missing:
        raise ValueError(f"from_pretrained: {path} has no weights for {quoted(missing)}")
    if unused := sorted(name for name in info["unexpected_keys"] if name.endswith(_SCALES)):
        raise ValueError(
            f"from_pretrained: {path} has scales that fastq4 cannot apply: {quoted(unused)}"
        )
