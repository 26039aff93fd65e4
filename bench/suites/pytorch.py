"""The last rows of the peers suite: `fastq4.torch` beside float32, as a layer and in a model."""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from harness.report import Row
from harness.request import Request
from harness.timing import PEER_PAUSE, Timing, Workload, in_sequence, time_interleaved, with_options
from harness.weights import COLS, ROWS, copies_to_overflow_cache, random_matrix
from suites.model import DEFAULT_MODEL, GENERATED_TOKENS, PROMPT_TOKENS, check_logits

IN_PLACE, PACKED = "fastq4", "fastq4 packed"
PEER = "PyTorch float32"
_LAYOUTS = {IN_PLACE: False, PACKED: True}
_LINEAR = f"Linear {ROWS} x {COLS}, 1 vector"
_PROMPT = f"transformers, prompt of {PROMPT_TOKENS}"
_GENERATING = f"transformers, generating {GENERATED_TOKENS}"


def add_comparison(request: Request, case: str, options: Row, times: dict[str, Timing]) -> None:
    """Adds a row for each timing. A peer's row also has fastq4's speed-up in each layout."""
    for name, (seconds, spread) in times.items():
        row: Row = {"case": case, "peer": name, **options, "ms": seconds * 1e3, "spread": spread}
        for column, ours in (("speed-up", IN_PLACE), ("packed speed-up", PACKED)):
            is_compared = ours in times and name not in _LAYOUTS
            row[column] = seconds / times[ours].seconds if is_compared else None
        request.report.add(row)


def _linear_rows(request: Request) -> None:
    import torch

    from fastq4.torch import Linear

    w = fastq4.quantize(random_matrix())
    x = torch.from_numpy(np.random.default_rng(1).standard_normal((1, COLS), dtype=np.float32))
    float32 = torch.nn.Linear(COLS, ROWS)
    float32.weight.data = torch.from_numpy(fastq4.dequantize(w))
    expected = torch.nn.functional.linear(
        x.double(), float32.weight.double(), float32.bias.double()
    )

    def from_memory(layer: Any, size: int) -> Workload:
        copies = (copy.deepcopy(layer) for _ in range(copies_to_overflow_cache(size)))
        return in_sequence([functools.partial(each, x) for each in copies], PEER_PAUSE)

    layers = {
        layout: Linear(w.pack() if pack else w, float32.bias) for layout, pack in _LAYOUTS.items()
    }
    ours = {layout: from_memory(layer, w.nbytes) for layout, layer in layers.items()}
    theirs = from_memory(float32, float32.weight.nbytes)
    for options in request.options():
        torch.set_num_threads(options["threads"])
        with fastq4.options(**options):
            for layer in (*layers.values(), float32):  # Results are about 1; x is rounded to int8.
                torch.testing.assert_close(layer(x).double(), expected, atol=0.05, rtol=0)
        workloads = {layout: with_options(workload, **options) for layout, workload in ours.items()}
        add_comparison(request, _LINEAR, options, time_interleaved(workloads | {PEER: theirs}))


def _read_prompt(model: Any, tokens: Any) -> tuple[Any, Any]:
    """Returns the tokens that the model read and the last logits, as `_generate` does."""
    return tokens, model(tokens, logits_to_keep=1).logits[0, -1]


def _generate(model: Any, tokens: Any) -> tuple[Any, Any]:
    output = model.generate(
        tokens[:, :1],
        attention_mask=tokens.new_ones(1, 1),
        min_new_tokens=GENERATED_TOKENS,
        max_new_tokens=GENERATED_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, :-1], output.logits[-1][0]


def _model_rows(request: Request, cases: dict[str, Callable[..., tuple[Any, Any]]]) -> None:
    import torch

    from fastq4.torch import Linear, quantize_

    source = request.model or DEFAULT_MODEL
    try:
        loader = importlib.import_module("transformers").AutoModelForCausalLM
        float32 = loader.from_pretrained(source, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        reason = "pip install transformers" if isinstance(error, ImportError) else error
        request.report.note(f"{source} is left out: {reason}.")
        return
    models = {layout: copy.deepcopy(float32) for layout in _LAYOUTS}
    for layout, model in models.items():
        left = quantize_(model, pack=_LAYOUTS[layout])
    request.report.note(f"{source}: quantize_ left {', '.join(left) or 'no layer'} in float32.")
    # The float32 model gets the quantized values, so that all three must give the same logits.
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            float32.get_submodule(name).weight.data = layer.weight.clone()
    models[PEER] = float32

    tokens = torch.from_numpy(
        np.random.default_rng(0).integers(float32.config.vocab_size, size=(1, PROMPT_TOKENS))
    )
    for case, run in cases.items():
        for options in request.options():
            torch.set_num_threads(options["threads"])
            workloads = {}
            for name, model in models.items():
                call = fastq4.options(**options)(functools.partial(run, model, tokens))
                read, logits = call()
                check_logits(logits.numpy(), _read_prompt(float32, read)[1].numpy())
                workloads[name] = Workload(call, pause=PEER_PAUSE)
            add_comparison(request, case, options, time_interleaved(workloads))


def add_pytorch_rows(request: Request) -> None:
    chosen = [case for case in (_LINEAR, _PROMPT, _GENERATING) if request.wants(case)]
    if not chosen:
        return
    try:
        importlib.import_module("fastq4.torch")
    except ImportError as remedy:
        request.report.note(f"{PEER} is left out: {remedy}.")
        return
    import torch

    request.report.reserve("case", chosen)
    runs = {_PROMPT: _read_prompt, _GENERATING: _generate}
    with torch.no_grad():
        if request.wants(_LINEAR):
            _linear_rows(request)
        if wanted := {case: run for case, run in runs.items() if request.wants(case)}:
            _model_rows(request, wanted)
