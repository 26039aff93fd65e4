"""Translates the settings in Ollama's GGUF files of Gemma 3 to the ones that llama.cpp reads.

Ollama's converter renames some keys and leaves out others. Its engine then fills in the gaps from
the number of layers, and so does this file.
"""

from collections.abc import Mapping
from typing import Any

_RENAMED = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_EPS = "attention.layer_norm_rms_epsilon"
_LAYERS_1B = 26
_LAYERS_4B_12B_27B = (34, 48, 62)


def is_ollama_gemma3(values: Mapping[str, Any]) -> bool:
    """llama.cpp's converter always writes the epsilon, and writes none of these other keys."""
    return _EPS not in values or any(
        key in _RENAMED or key.startswith(("vision.", "mm.")) for key in values
    )


def translate_gemma3(values: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """`values` are the file's keys that start with "gemma3.", without that prefix."""
    translated: dict[str, Any] = {_EPS: 1e-6}
    translated |= {new: values[old] for old, new in _RENAMED.items() if old in values}
    if layers in _LAYERS_4B_12B_27B:  # these were trained with linear scaling
        translated["rope.scaling.factor"] = 8.0
    translated |= values
    if layers == _LAYERS_1B:  # the file has Gemma 2's cap of 30, which Ollama does not apply
        translated.pop("final_logit_softcapping", None)
    return translated
