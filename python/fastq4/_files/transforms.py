"""Refuses a model whose weights need a transform or an adapter at run time.

Without it the model would load, and give noise or the base model's answers.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

# Words in the name of a key or a tensor that say so.
TRANSFORM_WORDS = re.compile(
    r"hadamard|walsh|fwht|quarot|spinquant|convrot|rotat|permut|transforms?(?![a-z])"
    r"|^adapter\.|\.lora_[ab]\b",
    re.IGNORECASE,
)
_SWITCHED_OFF = ("", "0", "false", "none", "off", "identity")


def refuse_gguf_transforms(path: Path, metadata: Mapping[str, Any]) -> None:
    """Refuses adapters, and weights that were rotated or permuted before they were quantized.

    llama.cpp reads "prism.hadamard.*" and "adapter.*". Its forks choose their own prefixes, so
    the test is on the words in a key's name.
    """
    for key in metadata:
        if key.startswith("tokenizer.") or not TRANSFORM_WORDS.search(key):
            continue
        value = metadata[key]
        is_set = value.size if isinstance(value, np.ndarray) else value
        if is_set and not (isinstance(value, str) and value.lower() in _SWITCHED_OFF):
            raise ValueError(
                f"{path}: {key!r} says that the weights are an adapter or need a transform at "
                "run time, which fastq4 does not support"
            )
    if str(metadata.get("general.type")) == "adapter":
        raise ValueError(f"{path}: 'general.type' is 'adapter', but must be a whole model")


def refuse_adapter(folder: Path) -> None:
    """transformers applies a PEFT adapter that it finds in the folder."""
    if not (folder / "adapter_config.json").exists():
        return
    if any(folder.glob("adapter_model.*")) or not (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter (adapter_config.json), which fastq4 does not apply; "
            "merge it into the model, for example with PEFT's merge_and_unload"
        )
