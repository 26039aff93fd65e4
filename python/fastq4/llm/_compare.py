"""`llm.compare`: measures how far models' predictions are from those of a reference."""

from __future__ import annotations

import contextlib
import importlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import formats, info
from .._core.arrays import Array, Floats
from .._core.checks import choice, integer
from ._config.config import MAX_CONTEXT
from ._decoder import Ids
from ._load import load, open_checkpoint
from ._model import Model
from ._sources import Source, locate
from ._text.passages import read_passages
from ._tokenizer_source import load_tokenizer

_ROWS = 64  # positions whose logits are in memory together
_LEAST_RUNS = 8  # the standard error comes from the means of at least so many runs of positions

_Runner = Callable[[Ids], Iterator[Floats]]  # from a passage to its logits, `_ROWS` at a time


class Comparison(NamedTuple):
    """What `compare` found for one model. Divergences are KL(reference || model), in nats."""

    model: str
    bytes: int
    bits: float  # for each of the reference's weights
    kl: float  # the mean over all positions
    kl_error: float  # its standard error
    kl_99: float  # the 99th percentile
    same_top_token: float  # the share of positions
    perplexity: float
    tokens: int


def compare(
    reference: Source,
    models: Iterable[Source],
    *,
    text: Source | None = None,
    passages: int = 8,
    length: int = 512,
    engine: str = "fastq4",
    precision: str = "fast",
    cache_dtype: str | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> list[Comparison]:
    """Compares each model's predictions with the reference's. The first result is the reference.

    Models are what `load` takes, or the name of a format in which to load the reference. They
    predict `passages` of `length` tokens, spread over the file `text` or else Python's help topics.
    The reference runs in float32. The others run with `load`'s `precision` and `cache_dtype`, or
    with `engine="llama.cpp"` in llama-cpp-python. `progress(what, share done)` is called often.
    """
    if isinstance(models, str | Path):
        raise TypeError("compare: models must be a list of files, folders or names")
    count = integer("compare", "passages", passages, 1)
    length = integer("compare", "length", length, _LEAST_RUNS + 1, MAX_CONTEXT)
    choice("compare", "engine", engine, dict.fromkeys(("fastq4", "llama.cpp")))
    path = locate(reference)
    sources = [(str(m), path, m) if m in formats() else (str(m), locate(m), None) for m in models]
    tensors, config = open_checkpoint(path)
    used = (name for name in tensors if not config.names.is_ignored(name))
    weights, vocab = sum(math.prod(tensors[name].shape) for name in used), _vocab_size(path)
    for name, source, format in sources:
        if (size := _vocab_size(source)) != vocab:
            raise ValueError(f"compare: {name} has {size} tokens, but the reference has {vocab}")
        if engine == "llama.cpp" and (format or source.is_dir()):
            raise ValueError(f"compare: llama.cpp runs only GGUF files, and {name} is not one")
    if engine == "llama.cpp":
        _import_llama_cpp()
    ids = _read_text(path, text, count, min(length, config.trained_context), vocab)

    def run(name: str, index: int, runner: _Runner) -> Iterator[Floats]:
        for done, passage in enumerate(ids):
            if progress:
                progress(f"Running {name}", (index + done / len(ids)) / (len(sources) + 1))
            yield from map(_log_softmax, runner(passage[:-1]))

    def result(name: str, size: int, pairs: Iterable[tuple[Floats, Floats]]) -> Comparison:
        return Comparison(
            name, size, 8 * size / weights, *_measure(name, pairs, ids[:, 1:].ravel())
        )

    with tempfile.TemporaryFile() as stored:  # the reference's predictions can take gigabytes

        def save(rows: Floats) -> tuple[Floats, Floats]:
            stored.write(rows.data)
            return rows, rows

        def recall(rows: Floats) -> tuple[Floats, Floats]:
            return np.frombuffer(stored.read(rows.nbytes), np.float32).reshape(rows.shape), rows

        runner = _in_fastq4(load(path, context=ids.shape[1], precision="float32"))
        name = str(reference)
        results = [result(name, _file_bytes(path), map(save, run(name, 0, runner)))]
        for index, (name, source, format) in enumerate(sources, 1):
            del runner  # one model is in memory at a time
            size = _file_bytes(source)
            if engine == "llama.cpp":
                runner = _in_llama_cpp(source, ids.shape[1])
            else:
                options: dict[str, Any] = {"precision": precision, "cache_dtype": cache_dtype}
                model = load(source, format=format, context=ids.shape[1], **options)
                runner, size = _in_fastq4(model), _loaded_bytes(model) if format else size
                del model
            stored.seek(0)
            results.append(result(name, size, map(recall, run(name, index, runner))))
    return results


def _vocab_size(path: Path) -> int:
    tensors, config = open_checkpoint(path)
    names = (f"{module}.weight" for module in (config.names.embedding, config.names.head))
    return next((tensors[name].shape[0] for name in names if name in tensors), 0)


def _read_text(model: Path, text: Source | None, count: int, length: int, vocab: int) -> Ids:
    if text is None:
        content: Path | str = "\n".join(
            importlib.import_module("pydoc_data.topics").topics.values()
        )
    else:
        content = Path(text).expanduser()
    with contextlib.closing(load_tokenizer(model)) as tokenizer:
        ids = read_passages(content, tokenizer, count, length, vocab)
    if ids.shape[1] <= _LEAST_RUNS:
        raise ValueError(f"compare: {text} has {ids.size} tokens, but needs over {_LEAST_RUNS}")
    return ids


def _file_bytes(path: Path) -> int:
    if path.is_dir():
        files = list(path.glob("model*.safetensors")) or list(path.glob("*.safetensors"))
    else:
        stem, shard, count = path.name.rpartition("-00001-of-")
        files = [path]
        if shard:
            files = [
                f for f in path.parent.iterdir() if f.name.startswith(stem) and count in f.name
            ]
    return sum(file.stat().st_size for file in files)


def _loaded_bytes(model: Model) -> int:
    decoder = model._decoder
    records = [decoder, *decoder.layers, *filter(None, (each.experts for each in decoder.layers))]
    tensors = {id(value): value for record in records for value in vars(record).values()}
    return sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())


def _in_fastq4(model: Model) -> _Runner:
    def run(tokens: Ids) -> Iterator[Floats]:
        model.reset()
        for first in range(0, len(tokens), 4 * _ROWS):
            logits = model.forward(tokens[first : first + 4 * _ROWS], all_logits=True)
            yield from np.split(logits, range(_ROWS, len(logits), _ROWS))

    return run


def _import_llama_cpp() -> Any:
    try:
        return importlib.import_module("llama_cpp")
    except ImportError as error:
        raise ImportError("running llama.cpp needs: pip install llama-cpp-python") from error


def _in_llama_cpp(path: Path, length: int) -> _Runner:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), info()["threads"])
    model = _import_llama_cpp().Llama(
        str(path), n_ctx=length, logits_all=True, flash_attn=True, verbose=False, **threads
    )

    def run(tokens: Ids) -> Iterator[Floats]:
        model.reset()
        model.eval(tokens.tolist())
        yield from np.split(model.scores[: len(tokens)], range(_ROWS, len(tokens), _ROWS))

    return run


def _log_softmax(logits: Floats) -> Floats:
    with np.errstate(invalid="ignore"):  # `_measure` reports logits that are not finite
        shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _measure(
    name: str, pairs: Iterable[tuple[Floats, Floats]], following: Ids
) -> tuple[float, float, float, float, float, int]:
    """The rest of a `Comparison`, from the reference's and the model's log probabilities."""
    columns: list[tuple[Array, Array, Array]] = []
    for expected, found in pairs:
        if not np.isfinite(found).all():
            raise ValueError(f"compare: {name} gives logits that are NaN or infinite")
        next_ids, following = following[: len(found)], following[len(found) :]
        divergence = (np.exp(expected) * (expected - found)).sum(axis=1, dtype=np.float64)
        is_same = expected.argmax(axis=1) == found.argmax(axis=1)
        columns.append((divergence, is_same, found[np.arange(len(found)), next_ids]))
    kl, same, likelihood = map(np.concatenate, zip(*columns, strict=True))
    # Neighbouring positions are not independent, so the error is that of the means of long runs.
    means = [run.mean() for run in np.array_split(kl, max(_LEAST_RUNS, len(kl) // 256))]
    return (
        float(kl.mean()),
        float(np.std(means, ddof=1) / math.sqrt(len(means))),
        float(np.quantile(kl, 0.99)),
        float(same.mean()),
        math.exp(min(-likelihood.mean(dtype=np.float64), 700)),
        len(kl),
    )
