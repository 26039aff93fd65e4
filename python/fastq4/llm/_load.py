"""`load`: from a file, a folder or a name to a model."""

from .. import load as load_tensors
from .._backends.dispatch import device_for
from .._core.checks import choice, integer
from .._core.formats import find_format
from .._core.settings import for_call
from .._ops.products import ROUNDS
from . import _gguf, _transformers
from ._config import Config
from ._model import Model
from ._sources import Source, locate
from ._weights import Checkpoint, Progress

_DEFAULT_CONTEXT = 4096


def load(
    source: Source,
    *,
    format: str | None = None,
    pack: bool = True,
    context: int | None = None,
    precision: str = "fast",
    backend: str | None = None,
) -> Model:
    """A model from a GGUF file, a Hugging Face or MLX folder, or a Hugging Face name.

    `format` quantizes the weights that are floats. `pack` copies quantized weights into the CPU's
    fastest layout. `context` is how many tokens the cache holds: by default the trained length, up
    to 4096. `precision="float32"` rounds neither the activations nor the cache.
    """
    return load_with_progress(source, format, pack, context, precision, backend, lambda *_: None)


def _layer_weights(config: Config) -> int:
    widths = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate
    return len(config.layers) * config.hidden * widths


def load_with_progress(
    source: Source,
    format: str | None,
    pack: bool,
    context: int | None,
    precision: str,
    backend: str | None,
    progress: Progress,
) -> Model:
    if format is not None:
        format = find_format("load", format).name
    if context is not None:
        context = integer("load", "context", context, 1, 2**31)
    choice("load", "precision", precision, ROUNDS)
    runs_on = for_call("load", backend).backend
    device_for("load", runs_on, 0)

    path = locate(source)
    if path.is_dir():
        _transformers.read_config(path)  # an unknown model is a better reason than its tensors
        tensors = load_tensors(path)
        config = _transformers.read_config(path, tensors)
    elif path.suffix in (".safetensors", ".json"):
        raise ValueError(f"{path} is only part of a model; give its folder, {path.parent}")
    else:
        tensors = load_tensors(path)
        config = _gguf.read_config(path, tensors, tensors.metadata)

    if runs_on == "auto" and not device_for("load", runs_on, _layer_weights(config)):
        backend = runs_on = "cpu"  # for prompts too, or the GPU would unpack a second copy
    pack = pack and runs_on == "cpu"
    context = context or min(config.trained_context, _DEFAULT_CONTEXT)
    checkpoint = Checkpoint(path, tensors, config, format, pack)
    decoder = checkpoint.decoder(context, precision, backend, progress)
    return Model(decoder, config.architecture.name, config.end_tokens)
