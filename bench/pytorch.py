"""Rows of the peers suite: `fastq4.torch` beside PyTorch in float32, as a layer and in a model."""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from models import DEFAULT_MODEL, GENERATED_TOKENS, PROMPT_TOKENS, check_logits
from plan import Plan
from report import Row
from timing import Contestant, copies_to_stream, in_turn, race, under

ROWS, COLS = 10240, 2560
PEER = "PyTorch float32"
_LAYOUTS = {"": False, "packed ": True}
_LINEAR = f"Linear {ROWS} x {COLS}, 1 vector"
_PROMPT = f"transformers, prompt of {PROMPT_TOKENS}"
_GENERATING = f"transformers, generating {GENERATED_TOKENS}"
_SPINS_FOR = 0.03


def _add_rows(plan: Plan, case: str, machine: Row, contestants: dict[str, Contestant]) -> None:
    times = race(contestants)
    for name, (seconds, spread) in times.items():
        row: Row = {"case": case, "peer": name if name == PEER else f"fastq4 {name}".strip()}
        row |= machine | {"ms": seconds * 1e3, "spread": spread}
        for layout in _LAYOUTS:
            row[f"{layout}speed-up"] = seconds / times[layout].seconds if name == PEER else None
        plan.report.add(row)


def _linear_rows(plan: Plan) -> None:
    import torch

    from fastq4.torch import Linear

    rng = np.random.default_rng(0)
    w = fastq4.quantize(rng.standard_normal((ROWS, COLS), dtype=np.float32) / COLS**0.5)
    x = torch.from_numpy(rng.standard_normal((1, COLS), dtype=np.float32))
    plain = torch.nn.Linear(COLS, ROWS)
    plain.weight.data = torch.from_numpy(fastq4.dequantize(w))
    expected = torch.nn.functional.linear(x.double(), plain.weight.double(), plain.bias.double())

    def streaming(layer: Any, size: int) -> Contestant:
        copies = (copy.deepcopy(layer) for _ in range(copies_to_stream(size)))
        return in_turn([functools.partial(each, x) for each in copies], _SPINS_FOR)

    layers = {
        layout: Linear(w.pack() if pack else w, plain.bias) for layout, pack in _LAYOUTS.items()
    }
    ours = {layout: streaming(layer, w.nbytes) for layout, layer in layers.items()}
    theirs = streaming(plain, plain.weight.nbytes)
    for machine in plan.machines():
        torch.set_num_threads(machine["threads"])
        with fastq4.options(**machine):
            for layer in (*layers.values(), plain):  # results are about 1, and x is rounded to int8
                torch.testing.assert_close(layer(x).double(), expected, atol=0.05, rtol=0)
        contestants = {layout: under(contestant, **machine) for layout, contestant in ours.items()}
        _add_rows(plan, _LINEAR, machine, contestants | {PEER: theirs})


def _read_prompt(model: Any, tokens: Any) -> tuple[Any, Any]:
    """Like `_generate`, it returns the tokens that it read and the last logits."""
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


def _model_rows(plan: Plan, cases: dict[str, Callable[..., tuple[Any, Any]]]) -> None:
    import torch

    from fastq4.torch import Linear, quantize_

    source = plan.model or DEFAULT_MODEL
    try:
        loader = importlib.import_module("transformers").AutoModelForCausalLM
        plain = loader.from_pretrained(source, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        reason = "pip install transformers" if isinstance(error, ImportError) else error
        plan.report.note(f"{source} is left out: {reason}.")
        return
    models = {layout: copy.deepcopy(plain) for layout in _LAYOUTS}
    for layout, model in models.items():
        left = quantize_(model, pack=_LAYOUTS[layout])
    plan.report.note(f"{source}: quantize_ left {', '.join(left) or 'no layer'} in float32.")
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):  # the same values, so that one check serves all three
            plain.get_submodule(name).weight.data = layer.weight.clone()
    models[PEER] = plain

    tokens = torch.from_numpy(
        np.random.default_rng(0).integers(plain.config.vocab_size, size=(1, PROMPT_TOKENS))
    )
    for case, run in cases.items():
        for machine in plan.machines():
            torch.set_num_threads(machine["threads"])
            contestants = {}
            for name, model in models.items():
                call = fastq4.options(**machine)(functools.partial(run, model, tokens))
                read, logits = call()
                check_logits(logits.numpy(), _read_prompt(plain, read)[1].numpy())
                contestants[name] = Contestant(call, spins_for=_SPINS_FOR)
            _add_rows(plan, case, machine, contestants)


def pytorch_rows(plan: Plan) -> None:
    chosen = [case for case in (_LINEAR, _PROMPT, _GENERATING) if plan.wants(case)]
    if not chosen:
        return
    try:
        importlib.import_module("fastq4.torch")
    except ImportError as remedy:
        plan.report.note(f"{PEER} is left out: {remedy}.")
        return
    import torch

    plan.report.reserve("case", chosen)
    runs = {_PROMPT: _read_prompt, _GENERATING: _generate}
    with torch.no_grad():
        if plan.wants(_LINEAR):
            _linear_rows(plan)
        if wanted := {case: run for case, run in runs.items() if plan.wants(case)}:
            _model_rows(plan, wanted)
