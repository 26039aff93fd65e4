"""Checks what a model folder holds besides its settings: tensors and custom code."""

import re
from collections.abc import Collection
from pathlib import Path

from ..._files.transforms import TRANSFORM_WORDS
from .._metadata import MetadataReader
from .architectures import GPT_OSS, MATRICES, Architecture
from .config import Names
from .expert_layouts import GPT_OSS_IN_FOLDERS, IN_FOLDERS

# The prefix of the decoder's tensors: in a text model, in the three layouts of a multimodal one,
# and in a model that was saved without its output head.
_BODIES = ("model.", "language_model.model.", "model.language_model.", "language_model.", "")
# Buffers that older versions of transformers saved. It computes them from the settings.
_BUFFER = re.compile(r"(^|\.)(rotary_emb(_local)?\.\w+|position_ids)$")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# For a folder with its own code only: keys that transformers and the usual training tools write.
_STANDARD_KEYS = re.compile(
    r"""_.* | .*_token_ids? | .*version | .*dropout.* | unsloth.* | transformers.* | architectures
    | auto_map | is_llama_config | is_decoder | vocab_size | id2label | label2id | num_labels
    | initializer_range | pretraining_tp | gradient_checkpointing | use_cache | (use_)?flash_att.*
    | output_.* | return_dict.* | task_specific_params | max_window_layers | do_sample | temperature
    | top_[kp] | typical_p | num_beam.* | num_return_sequences | max_new_tokens | .*_penalty
    | (max|min|seq|model_max|max_sequence)_length | chunk_size_.* | .*_pdrop | quantization_config
    | original_max_position_embeddings | full_attn_mod | interpolate_factor""",
    re.VERBOSE,
)


def tensor_names(
    architecture: Architecture, tensors: Collection[str], layers: int, has_own_code: bool
) -> Names:
    body = next((body for body in _BODIES if f"{body}norm.weight" in tensors), _BODIES[0])
    head = "language_model.lm_head" if "language_model.lm_head.weight" in tensors else "lm_head"
    embedding, norm = f"{body}embed_tokens", f"{body}norm"
    numbers = {str(index) for index in range(layers)}

    def is_ignored(name: str) -> bool:
        """transformers skips every tensor that it has no place for, such as a value head.

        One inside the decoder's own modules is refused all the same. It is a scale, a bias or a
        norm that the weights were trained with, and the logits would be wrong without it.
        """
        if _BUFFER.search(name) or _VISION.match(name):
            return True
        if has_own_code or TRANSFORM_WORDS.search(name):
            return False
        if name.startswith(f"{body}layers."):
            return name.removeprefix(f"{body}layers.").partition(".")[0] not in numbers
        return not name.startswith((f"{embedding}.", f"{norm}.", f"{head}."))

    return Names(
        embedding=embedding,
        norm=norm,
        head=head,
        layers=f"{body}layers",
        modules={field: name for field, (name, _) in {**MATRICES, **architecture.norms}.items()},
        is_ignored=is_ignored,
        fused={name: fields for name, _, fields in architecture.fused},
        expert_layouts=GPT_OSS_IN_FOLDERS if architecture is GPT_OSS else IN_FOLDERS,
        sinks="self_attn.sinks",
    )


def has_own_code(folder: Path, settings: MetadataReader) -> bool:
    """Whether `auto_map` names a model class that exists, here or in another repository.

    BitNet's official folders name one that they do not have, so only transformers' class can run.
    """
    classes = settings.get("auto_map")
    name = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    if not isinstance(name, str):
        return False
    return "--" in name or name.partition(".")[0] in {file.stem for file in folder.glob("*.py")}


def refuse_keys_for_own_code(settings: MetadataReader, architecture: Architecture) -> None:
    """The folder's code may read any key, so an unknown number or switch may change the logits."""
    for key in settings.unread():
        value = settings.get(key)
        if value and not isinstance(value, str) and not _STANDARD_KEYS.fullmatch(key):
            raise settings.error(
                key,
                "may be read by the folder's own code, which fastq4 does not run; "
                f"remove 'auto_map' to run this as a standard {architecture.name} model",
            )
