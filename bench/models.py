"""The model suite: a whole model's prompt and generation speed, beside llama.cpp."""

import functools
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastq4
from fastq4 import llm
from llama_cpp_peer import LlamaCpp, as_gguf
from plan import Plan
from report import Row
from timing import Contestant, race

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, GENERATED_TOKENS = 128, 32
_LOGIT_TOLERANCE = 0.15  # of the logits' spread; a wrong weight or position is far beyond it
_PEER_SPINS_FOR = 0.03


def _read_prompt(model: llm.Model | LlamaCpp, tokens: list[int]) -> Any:
    model.reset()
    return model.forward(tokens)


def _generate(model: llm.Model | LlamaCpp, tokens: list[int]) -> Any:
    """Fixed tokens, one at a time, so that every contestant does the same work."""
    model.reset()
    for token in tokens[: GENERATED_TOKENS - 1]:
        model.forward([token])
    return model.forward([tokens[GENERATED_TOKENS - 1]])


class CheckedModel:
    """A model, a prompt, and its logits from float32 activations and unpacked weights."""

    def __init__(self, source: str) -> None:
        is_gguf = Path(source).is_file()
        load = functools.partial(
            llm.load, source, format=None if is_gguf else "q4_0", context=PROMPT_TOKENS
        )
        try:
            exact = load(pack=False, precision="float32", backend="cpu")
        except (ValueError, OSError, ImportError) as error:
            raise SystemExit(f"cannot load {source}: {error}") from None
        self.tokens = (
            np.random.default_rng(0).integers(exact.vocab_size, size=PROMPT_TOKENS).tolist()
        )
        self._after_generating = exact.forward(self.tokens[:GENERATED_TOKENS])
        self._after_prompt = exact.forward(self.tokens[GENERATED_TOKENS:])
        del exact
        self.model = load()
        formats = Counter(
            w.format
            for layer in self.model._decoder.layers
            for w in vars(layer).values()
            if isinstance(w, fastq4.QTensor)
        )
        self.format = "+".join(name for name, _ in formats.most_common())

    def read_prompt(self) -> Any:
        return _read_prompt(self.model, self.tokens)

    def check_prompt(self, logits: Any) -> None:
        check_logits(logits, self._after_prompt)

    def check_generating(self, logits: Any) -> None:
        check_logits(logits, self._after_generating)


def check_logits(logits: Any, expected: Any) -> None:
    error = np.std(logits - expected) / np.std(expected)
    if not error < _LOGIT_TOLERANCE:
        raise AssertionError(f"the logits are off by {error:.2g} of their spread")


def model_suite(plan: Plan) -> None:
    source = plan.model or DEFAULT_MODEL
    checked = CheckedModel(source)
    plan.report.note(f"{source}: {checked.model}, with layers in {checked.format}.")
    tests: dict[str, tuple[Callable[..., Any], Callable[[Any], None], int]] = {
        f"prompt of {PROMPT_TOKENS}": (_read_prompt, checked.check_prompt, PROMPT_TOKENS),
        f"generating {GENERATED_TOKENS}": (_generate, checked.check_generating, GENERATED_TOKENS),
    }
    plan.report.reserve("case", list(tests))
    plan.report.reserve("run by", ["llama.cpp"])
    with tempfile.TemporaryDirectory() as folder:
        for machine in plan.machines():
            peer = None
            try:
                peer = LlamaCpp(
                    lambda: as_gguf(source, checked.model, Path(folder)), machine["threads"]
                )
            except (ImportError, ValueError) as reason:
                plan.report.note(f"llama.cpp is left out: {reason}.")
            for name, (run, check, tokens) in tests.items():
                if not plan.wants(name):
                    continue
                ours = functools.partial(run, checked.model, checked.tokens)
                contestants = {"fastq4": Contestant(fastq4.options(**machine)(ours))}
                if peer:
                    theirs = functools.partial(run, peer, checked.tokens)
                    contestants["llama.cpp"] = Contestant(theirs, spins_for=_PEER_SPINS_FOR)
                for contestant in contestants.values():
                    check(contestant.run())
                times = race(contestants)
                for runner, (seconds, spread) in times.items():
                    row: Row = {"case": name, "run by": runner, **machine}
                    row |= {"tokens/s": tokens / seconds, "spread": spread}
                    gain = seconds / times["fastq4"].seconds if runner != "fastq4" else None
                    plan.report.add(row | {"speed-up": gain})
