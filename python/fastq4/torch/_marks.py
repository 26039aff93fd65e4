"""Marks a transformers model's config, so that what it saves never loads with random weights.

transformers only warns of a `quant_method` that it does not know, and then of missing weights. But
it refuses an `experts_implementation` that it does not know, in any model, and quotes it. So the
config names one that only `fastq4.torch` registers, and the name tells the user what to do.
"""

import copy
import sys
from typing import Any

from torch import nn

METHOD = "fastq4"
GUARD = "fastq4 (this model is quantized: import fastq4.torch before loading it)"
STATE_DICT_LAYOUT = {"quant_method": METHOD, "layout": "state_dict"}


def add_guard(config: Any) -> None:
    config.experts_implementation = GUARD  # it takes effect only when config.json is read


def remove_guard(config: Any) -> None:
    vars(config).pop("experts_implementation", None)
    if config._experts_implementation == GUARD:
        config._experts_implementation = None


def mark_state_dict_layout(model: nn.Module) -> None:
    """For a model that `quantize_` changed, whose `save_pretrained` writes its state dict."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not isinstance(model, base) or hasattr(model, "hf_quantizer"):
        return
    # A float model may share the config. The submodules keep sharing it with this one.
    original, config = model.config, copy.copy(model.config)
    config.quantization_config = dict(STATE_DICT_LAYOUT)
    add_guard(config)
    model._weight_conversions = []  # save under the model's own names, with experts fused
    for module in model.modules():
        if vars(module).get("config") is original:
            module.config = config
