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
from harness import wording
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import PEER_PAUSE, Workload, time_interleaved
from peers.llama_cpp_model import LlamaCpp, as_gguf

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, GENERATED_TOKENS = 128, 32
# As a share of the logits' standard deviation. A wrong weight or position gives far more.
_LOGIT_TOLERANCE = 0.15


def _read_prompt(model: llm.Model | LlamaCpp, tokens: list[int]) -> Any:
    model.reset()
    return model.forward(tokens)


def _generate(model: llm.Model | LlamaCpp, tokens: list[int]) -> Any:
    """Feeds fixed tokens one at a time, with no sampling, so both engines do the same work."""
    model.reset()
    for token in tokens[: GENERATED_TOKENS - 1]:
        model.forward([token])
    return model.forward([tokens[GENERATED_TOKENS - 1]])


class CheckedModel:
    """A model, a random prompt and the expected logits.

    Those come from a second run of the model, with float32 activations and weights in place.
    """

    def __init__(self, source: str, pack: bool = True) -> None:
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
        self.model = load() if pack else load(pack=False)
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


def check_logits(logits: Any, expected: Any, tolerance: float = _LOGIT_TOLERANCE) -> None:
    error = np.std(logits - expected) / np.std(expected)
    if not error < tolerance:
        raise AssertionError(f"the logits are off by {error:.2g} of their standard deviation")


def run(request: Request) -> None:
    source = request.model or DEFAULT_MODEL
    checked = CheckedModel(source, pack="cpu" in request.backends)  # a GPU reads them in place
    request.report.note(f"{source}: {checked.model}, with layers in {checked.format}.")
    tests: dict[str, tuple[Callable[..., Any], Callable[[Any], None], int]] = {
        f"prompt of {PROMPT_TOKENS}": (_read_prompt, checked.check_prompt, PROMPT_TOKENS),
        f"generating {GENERATED_TOKENS}": (_generate, checked.check_generating, GENERATED_TOKENS),
    }
    request.report.reserve("case", list(tests))
    request.report.reserve("run by", ["llama.cpp"])
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for options in request.options():
            peer = None
            try:
                peer = LlamaCpp(
                    lambda: as_gguf(source, checked.model, Path(folder)),
                    options["threads"],
                    on_gpu=options["backend"] != "cpu",
                )
            except (ImportError, ValueError) as reason:
                request.report.note(f"llama.cpp is left out: {reason}.")
            for name, (function, check, tokens) in tests.items():
                if not request.wants(name):
                    continue
                ours = functools.partial(function, checked.model, checked.tokens)
                workloads = {"fastq4": Workload(fastq4.options(**options)(ours))}
                if peer:
                    theirs = functools.partial(function, peer, checked.tokens)
                    workloads["llama.cpp"] = Workload(theirs, pause=PEER_PAUSE)
                for workload in workloads.values():
                    check(workload.run())
                times = time_interleaved(workloads)
                for runner, (seconds, spread) in times.items():
                    row: Row = {"case": name, "run by": runner, **options}
                    row |= {"tokens/s": tokens / seconds, "spread": spread}
                    gain = seconds / times["fastq4"].seconds if runner != "fastq4" else None
                    request.report.add(row | {"speed-up": gain})


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"Reading a prompt of {PROMPT_TOKENS} tokens, and generating {GENERATED_TOKENS} tokens "
            "one at a time from an empty cache. Loading, tokenizing and sampling are not timed. "
            "The logits were checked first."
        ),
        "Against": "llama.cpp with flash attention, on the same weights, device and thread count.",
    }
    if all(row["run by"] == "fastq4" for row in rows):
        summary["Against"] = (
            f"Nothing. To compare with llama.cpp, give a GGUF file and run:\n"
            f"  {wording.INSTALL_LLAMA_CPP}"
        )
    summary |= wording.speeds_beside_llama_cpp(rows, lambda row: row["backend"])
    return summary | {"Columns": wording.TIMES}


SUITE = Suite(
    "a whole model's prompt and generation speed, beside llama.cpp if it is installed",
    run,
    summarize,
    Chart("tokens/s", "tokens a second", ("case", "run by")),
    takes_model=True,
)
