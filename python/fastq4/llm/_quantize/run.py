"""`llm.quantize`: checks its arguments, and runs the steps in order."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import QTensor, options
from ..._calibration.statistics import Importance, Statistics
from ..._core.arrays import Array
from ..._core.checks import integer, number
from ..._core.fallbacks import FLOAT_FORMATS
from ..._files.reader import as_path
from .._decoder import Ids
from .._load import load
from .._sources import TOKENIZER_FILES, Source, locate
from .._text.tokenizer import Tokenizer
from .._tokenizer_source import load_tokenizer
from .._weights.convert import Encoding
from . import samples, survey
from .budget import allocate
from .formats import AFFINE, possible_encodings, read_format, usual_encoding
from .gguf_output import GgufOutput
from .imatrix import read_imatrix
from .inputs import Inputs
from .matrices import quantize_without_text
from .mlx_output import MlxOutput
from .progress import Progress
from .sequential import quantize_in_order
from .source import FloatModel, Slot
from .spill import Spill

_MOST_TOKENS = 1 << 20
_MOST_WEIGHTS_FOR_Q8 = 2e9  # a larger model writes its text in q4_0, to take less memory

# The time that each step takes for a token, relative to calibrating on it.
_WRITING_COST, _SURVEY_COST, _HEAD_COST = 0.45, 1.7, 0.4


def quantize(
    source: Source,
    out: Source,
    *,
    format: str = "q4_0",
    bits: float | None = None,
    calibration: Source | None = "auto",
    imatrix: Source | None = None,
    tokens: int = 16384,
    seed: int = 0,
    progress: Callable[[str, float], None] | None = None,
) -> None:
    """Quantizes a float model to a GGUF file, or for an affine format to a folder for mlx-lm.

    `source` is a Hugging Face name, a folder or a GGUF file. If anything fails, `out` is unchanged.
    `bits` is the most that the whole file may take for each weight. The matrices then get the
    formats that measurably lose least, and `format` only chooses between GGUF and MLX.
    `calibration` is "auto" for text that the model writes itself, a text file, or `None` for plain
    rounding. Up to `tokens` tokens of it are used. `imatrix` is llama.cpp's importance matrix, and
    takes the place of text. The same `seed` gives the same bytes.
    `progress(what, share done)` is called often.
    """
    format = read_format(format)
    bits = None if bits is None else number("quantize", "bits", bits, least=1)
    if bits is not None and format in FLOAT_FORMATS:
        raise ValueError(f"quantize: bits chooses quantized formats, so format cannot be {format}")
    tokens = integer("quantize", "tokens", tokens, samples.LEAST_TOKENS, _MOST_TOKENS)
    seed = integer("quantize", "seed", seed, 0)
    text = None if calibration in ("auto", None) else _existing_file("calibration", calibration)
    importances = None if imatrix is None else _existing_file("imatrix", imatrix)
    if text and importances:
        raise ValueError("quantize: give a text file or an importance matrix, not both")
    target = _output_path(out, format)

    with contextlib.ExitStack() as stack:
        spill = Spill(target.parent, stack.enter_context(tempfile.TemporaryFile(dir=target.parent)))
        stack.enter_context(options(backend="cpu"))
        stack.enter_context(np.errstate(all="ignore"))  # values that are not finite are reported
        path = locate(source)
        _refuse_to_replace(target, path, text or importances)
        model = FloatModel(path, samples.LENGTH)
        uses_text = calibration is not None and not importances and format not in FLOAT_FORMATS
        tokenizer = load_tokenizer(path) if text else _find_tokenizer(path, uses_text or bool(bits))
        if tokenizer:
            stack.callback(tokenizer.close)
        output = (
            MlxOutput(target, model) if format in AFFINE else GgufOutput(target, model, tokenizer)
        )
        job = _Job(
            model,
            tokenizer,
            text,
            read_imatrix(importances, model) if importances else {},
            uses_text,
            seed,
            Progress(progress),
        )
        budget = None if bits is None else _budget(model, format, bits, output.other_bytes())
        for slot, w in job.run(format, budget, tokens):
            spill.put(slot, output.arrange(slot, w))
        output.write(spill.tensors())
    job.progress.finish()


@dataclass(frozen=True)
class _Job:
    model: FloatModel
    tokenizer: Tokenizer | None
    text: Path | None
    importances: Mapping[Slot, Array]
    uses_text: bool  # to round the weights; a budget needs some text in any case
    seed: int
    progress: Progress

    def run(self, format: str, budget: int | None, tokens: int) -> Iterator[tuple[Slot, QTensor]]:
        model, progress, layers = self.model, self.progress, len(self.model.layers)
        count = -(-tokens // model.decoder.context)  # of samples; the first ones also serve below
        surveyed = min(count, survey.SAMPLES) if budget is not None else 0
        if not self.uses_text:
            count = surveyed
        for_head = min(count, survey.TIED_SAMPLES) if model.is_tied and not surveyed else 0
        ids = self._read_samples(count) if self.text else None
        count = count if ids is None else len(ids)
        writing = progress.step(_WRITING_COST * count * (ids is None))
        measuring = progress.step(_SURVEY_COST * surveyed + _HEAD_COST * for_head)
        rounding = progress.step(count if self.uses_text else 1)

        if ids is None and count:
            ids = self._write_samples(count, lambda done: writing("Writing calibration text", done))
        encodings = {slot: usual_encoding(model, slot, format) for slot in model.slots}
        head: Inputs | None = None
        if ids is not None and budget is not None:
            encodings, head = self._spend(
                format, budget, ids[:surveyed], lambda done: measuring("Measuring formats", done)
            )
        elif ids is not None and for_head:
            head = survey.head_inputs(
                model, ids[:for_head], lambda done: measuring("Running the float model", done)
            )

        if ids is not None and self.uses_text:

            def report(layer: int, done: float) -> None:
                rounding(f"Quantizing layer {layer + 1} of {layers}", done / layers)

            yield from quantize_in_order(
                model, encodings, ids, head if model.is_tied else None, report
            )
            return
        for slot in model.slots:
            squares = self.importances.get(slot)
            yield slot, quantize_without_text(model, slot, encodings[slot], squares)
            rounding(f"Quantizing {slot.name}", slot.rows * slot.cols / model.matrix_weights)

    def _read_samples(self, count: int) -> Ids:
        assert self.text and self.tokenizer
        length, vocab = self.model.decoder.context, self.model.head.rows
        return samples.read_samples(self.text, self.tokenizer, count, length, vocab)

    def _write_samples(self, count: int, report: Callable[[float], None]) -> Ids:
        format = "q8_0" if self.model.matrix_weights <= _MOST_WEIGHTS_FOR_Q8 else "q4_0"
        writer = load(self.model.path, format=format, context=self.model.decoder.context)
        total = count * writer.context
        return samples.write_samples(
            writer, self.tokenizer, count, self.seed, lambda tokens: report(tokens / total)
        )

    def _spend(
        self, format: str, budget: int, ids: Ids, report: Callable[[float], None]
    ) -> tuple[dict[Slot, Encoding], Inputs]:
        def statistics(slot: Slot, inputs: Inputs) -> Statistics | None:
            if self.uses_text:
                return inputs.hessian
            squares = self.importances.get(slot)
            return None if squares is None else Importance(squares.mean(axis=0))

        model, rng = self.model, np.random.default_rng(self.seed)
        choices = {slot: possible_encodings(model, slot, format) for slot in model.slots}
        costs, head = survey.Survey(model, choices, statistics, rng).run(ids, report)
        if not all(math.isfinite(cost) for each in costs.values() for cost in each.values()):
            raise ValueError(f"{model.path}: its gradients hold NaN or overflow float32")
        sized = {
            slot: {
                encoding: (model.nbytes(slot, encoding), cost) for encoding, cost in each.items()
            }
            for slot, each in costs.items()
        }
        return allocate(sized, budget), head


def _budget(model: FloatModel, format: str, bits: float, other_bytes: int) -> int:
    """The bytes that the matrices may take."""
    least = other_bytes + sum(
        min(model.nbytes(slot, each) for each in possible_encodings(model, slot, format))
        for slot in model.slots
    )
    if (total := int(bits * model.weights / 8)) < least:
        raise ValueError(
            f"quantize: bits is {bits:g}, but the smallest file of this model takes "
            f"{math.ceil(800 * least / model.weights) / 100} bits for each weight"
        )
    return total - other_bytes


def _existing_file(name: str, value: Source | None) -> Path:
    path = as_path(f"quantize: {name}", value or "").expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"quantize: {name} is {str(value)!r}, which is not a file")
    return path


def _output_path(out: Source, format: str) -> Path:
    path = as_path("quantize", out).expanduser()
    if path.suffix == ".safetensors" or (format in AFFINE and path.suffix == ".gguf"):
        kind = "a folder for mlx-lm" if format in AFFINE else "a GGUF file"
        raise ValueError(f"quantize: {format} is written as {kind}, but the output is {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"quantize: there is no folder {path.parent} for {path.name}")
    return path


def _refuse_to_replace(target: Path, model: Path, calibration: Path | None) -> None:
    """The output may replace an older one, but nothing that it is made from."""
    if not target.exists():
        return
    if target.samefile(model):
        raise ValueError(f"quantize: {target} is the float model itself; give another output")
    inputs = [model / name for name in (*TOKENIZER_FILES, "config.json")] if model.is_dir() else []
    if any(each and each.exists() and target.samefile(each) for each in (calibration, *inputs)):
        raise ValueError(f"quantize: {target} is one of the inputs; give another output")


def _find_tokenizer(path: Path, writes_text: bool) -> Tokenizer | None:
    """A model can write its own tokens without one, but a folder's must reach the output."""
    if path.is_dir():
        has_one = any((path / name).is_file() for name in (*TOKENIZER_FILES, "tekken.json"))
        return load_tokenizer(path) if has_one else None
    try:
        return load_tokenizer(path) if writes_text else None
    except ValueError:  # the file has none that fastq4 knows; its keys are copied all the same
        return None
