"""The transformers suite: a whole model on fastq4's layers, beside float32 and other quantizers."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from harness.plot import Chart
from harness.report import Row, Summary, format_number
from harness.request import Request, Suite
from harness.timing import PEER_PAUSE, Workload, time_interleaved
from suites.model import check_logits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT_TOKENS, GENERATED_TOKENS, TRAINING_TOKENS = 512, 16, 128
OURS, FLOAT32 = "fastq4 q4_0", "float32"

_ROUNDS = 3  # one float32 run takes seconds
_CHECKED_TOKENS = 16
_ROUNDING_TOLERANCE = 0.75  # for 4-bit weights against float32; unrelated logits give 1.4


def _load(source: str, **options: Any) -> Any:
    import torch
    import transformers

    options.setdefault("dtype", torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def _load_ours(source: str) -> Any:
    from fastq4.torch import Fastq4Config

    return _load(source, quantization_config=Fastq4Config())


def _load_bitsandbytes(source: str) -> Any:
    from transformers import BitsAndBytesConfig

    kind: Any = BitsAndBytesConfig
    settings = kind(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return _load(source, quantization_config=settings, device_map="cpu")


def _load_torchao(source: str, module: str, config: str, **options: Any) -> Any:
    settings = getattr(importlib.import_module(f"torchao.{module}"), config)(**options)
    model = _load(source)
    importlib.import_module("torchao.quantization").quantize_(model.model, settings)
    return model


def _load_torchao_int4(source: str) -> Any:
    """This prototype has torchao's 4-bit kernel for CPUs."""
    module = "prototype.quantization.int4.inference_workflow"
    return _load_torchao(source, module, "PrototypeInt4WeightOnlyConfig", group_size=32)


def _load_torchao_int8(source: str) -> Any:
    return _load_torchao(source, "quantization", "Int8WeightOnlyConfig")


# By name, the package that each needs and how it is loaded.
_LOADERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "bitsandbytes nf4": ("bitsandbytes", _load_bitsandbytes),
    "torchao int4": ("torchao", _load_torchao_int4),
    "torchao int8": ("torchao", _load_torchao_int8),
}


def _read_prompt(model: Any, tokens: Any) -> Any:
    import torch

    with torch.no_grad():
        return model(input_ids=tokens, logits_to_keep=1).logits[0, -1].float().numpy()


def _generate(model: Any, tokens: Any) -> None:
    lengths = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS}
    model.generate(tokens[:, :1], attention_mask=tokens.new_ones(1, 1), do_sample=False, **lengths)


def _prepare_training(model: Any, tokens: Any) -> Callable[[], None]:
    import peft
    import torch

    model = peft.get_peft_model(model, peft.LoraConfig()).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    batch = tokens[:, :TRAINING_TOKENS]

    def step() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


_LORA = f"LoRA step of {TRAINING_TOKENS} tokens"
# Training is last, since it adds adapters to the models.
_CASES: dict[str, Callable[[Any, Any], Callable[[], object]]] = {
    f"generating {GENERATED_TOKENS}": lambda *both: functools.partial(_generate, *both),
    f"prompt of {PROMPT_TOKENS}": lambda *both: functools.partial(_read_prompt, *both),
    _LORA: _prepare_training,
}


def _is_installed(request: Request, package: str, what: str) -> bool:
    if importlib.util.find_spec(package) is None:
        request.report.note(f"{what} is left out: pip install {package}.")
        return False
    return True


def run(request: Request) -> None:
    if not all(
        _is_installed(request, package, "The suite") for package in ("torch", "transformers")
    ):
        return
    import torch

    source, loaders = request.model or DEFAULT_MODEL, {FLOAT32: _load} | _LOADERS
    cases = [c for c in _CASES if any(request.wants(f"{c} {peer}") for peer in loaders)]
    if _LORA in cases and not _is_installed(request, "peft", _LORA):
        cases.remove(_LORA)
    if not cases:
        return
    models = {OURS: _load_ours(source), FLOAT32: _load(source)}
    for peer, (package, load) in _LOADERS.items():
        is_wanted = any(request.wants(f"{case} {peer}") for case in cases)
        if is_wanted and _is_installed(request, package, peer):
            models[peer] = load(source)

    vocabulary = models[FLOAT32].config.vocab_size
    tokens = torch.from_numpy(
        np.random.default_rng(0).integers(vocabulary, size=(1, PROMPT_TOKENS))
    )
    expected = _read_prompt(models[FLOAT32], tokens[:, :_CHECKED_TOKENS])
    for model in models.values():
        check_logits(
            _read_prompt(model, tokens[:, :_CHECKED_TOKENS]), expected, _ROUNDING_TOLERANCE
        )

    request.report.reserve("case", cases)
    request.report.reserve("model", list(models))
    for case in cases:
        # torchao's inference kernels are not made for training.
        chosen = [name for name in models if case != _LORA or not name.startswith("torchao")]
        calls = {name: _CASES[case](models[name], tokens) for name in chosen}
        for options in request.options():
            torch.set_num_threads(options["threads"])
            workloads = {name: Workload(call, pause=PEER_PAUSE) for name, call in calls.items()}
            with fastq4.options(**options):
                times = time_interleaved(workloads, _ROUNDS)
            for name, (seconds, spread) in times.items():
                speed_up = None if name == OURS else seconds / times[OURS].seconds
                row: Row = {"case": case, "model": name, **options, "ms": seconds * 1e3}
                request.report.add(row | {"spread": spread, "speed-up": speed_up})


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            "A whole transformers model with float32 activations, without torch.compile. The LoRA "
            "step has PEFT's default adapters and AdamW. Each figure is fastq4's speed-up."
        )
    }
    for case in dict.fromkeys(row["case"] for row in rows):
        peers = (row for row in rows if row["case"] == case and row["speed-up"])
        figures = (f"{format_number(row['speed-up'])} x {row['model']}" for row in peers)
        summary[case[0].upper() + case[1:]] = ", ".join(figures)
    return summary


SUITE = Suite(
    "a transformers model beside float32, bitsandbytes and torchao",
    run,
    summarize,
    Chart("ms", "ms", ("case", "model")),
    takes_model=True,
)
