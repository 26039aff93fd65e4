"""`Fastq4Config`: the `quantization_config` that selects fastq4's quantizer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core.formats import find_writable_format
from .._marks import METHOD, STATE_DICT_LAYOUT
from .._recipe import Recipe


class Fastq4Config(QuantizationConfigMixin):
    """Makes transformers' `from_pretrained` quantize each weight as it is loaded.

    The arguments are those of `quantize_`, but by default every kind of layer is included, with
    fallback formats. `merge_format` is the format of a layer after PEFT merges an adapter into it:
    by default, 8 bits. The loaded model's `left_in_floats` is the report that `quantize_` returns.
    """

    __module__ = "fastq4.torch"
    # The dataclass methods of the base class would see only its one field.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        format: str | None = "q4_0",
        *,
        group_size: int | None = None,
        precision: str = "fast",
        pack: bool = True,
        skip: str | Iterable[str] = (),
        include: str | Iterable[str] = "all",
        fallback: bool = True,
        embedding_format: str | None = None,
        merge_format: str | None = None,
    ) -> None:
        self.quant_method: Any = METHOD
        self.format, self.group_size, self.embedding_format = format, group_size, embedding_format
        self.precision, self.pack, self.fallback = precision, pack, fallback
        self.skip, self.include, self.merge_format = skip, include, merge_format
        if merge_format is not None:
            find_writable_format("Fastq4Config", merge_format)
        recipe = recipe_of(self)
        self.skip, self.include = recipe.skip, recipe.include  # as lists, for JSON

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Reads the `quantization_config` of a config.json."""
        if config_dict == STATE_DICT_LAYOUT:
            raise ValueError(
                "this model was saved after fastq4.torch.quantize_; "
                "load it with fastq4.torch.from_pretrained"
            )
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        base: Any = super()
        return base.from_dict(options, return_unused_kwargs, **kwargs)


def recipe_of(config: Fastq4Config) -> Recipe:
    """With no format, float weights stay as they are. Any width fits f32."""
    return Recipe(
        "Fastq4Config",
        "f32" if config.format is None else config.format,
        group_size=config.group_size,
        embedding_format=config.embedding_format,
        precision=config.precision,
        pack=config.pack,
        skip=config.skip,
        include=config.include,
        fallback=config.fallback,
    )


register_quantization_config(METHOD)(Fastq4Config)
