"""Measures how far a quantized model's predictions are from the float model's.

usage: python bench/accuracy.py FOLDER MODEL... [--text FILE]

FOLDER holds the float model, which transformers runs in float32. Each MODEL is a GGUF file, a
folder, or the name of a format in which to load FOLDER. llama.cpp also runs each GGUF file, if
llama-cpp-python is installed.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastq4
from fastq4 import llm

Logits = NDArray[np.floating[Any]]
Runner = Callable[[list[int]], Logits]  # from tokens to the logits at every position


def log_softmax(logits: Logits) -> Logits:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergences(reference: Logits, logits: Logits) -> Logits:
    """The KL divergence KL(reference || model) at each position, in nats."""
    expected = log_softmax(reference)
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=-1)


def float_runner(folder: str) -> Runner:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].numpy()


def fastq4_runner(source: str, **options: Any) -> Runner:
    model = llm.load(source, **options)

    def run(tokens: list[int]) -> Logits:
        model.reset()
        return model.forward(tokens, all_logits=True)

    return run


def llama_cpp_runner(path: str, length: int) -> Runner:
    threads = fastq4.info()["threads"]
    model = importlib.import_module("llama_cpp").Llama(
        path,
        n_ctx=length,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=True,
        flash_attn=True,
        verbose=False,
    )

    def run(tokens: list[int]) -> Logits:
        model.reset()
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()

    return run


def runners(folder: str, model: str, length: int, q8_cache: bool) -> Iterator[tuple[str, Runner]]:
    """Yields each engine that can run `model`, with its name."""
    source, format = (folder, model) if model in fastq4.formats() else (model, None)
    yield "fastq4", fastq4_runner(source, format=format, context=length)
    if q8_cache:
        yield (
            "fastq4, q8_0 KV",
            fastq4_runner(source, format=format, context=length, cache_dtype="q8_0"),
        )
    if model.endswith(".gguf"):
        for precision in ("fastest", "float32"):
            yield f"fastq4, {precision}", fastq4_runner(source, context=length, precision=precision)
        if importlib.util.find_spec("llama_cpp"):
            yield "llama.cpp", llama_cpp_runner(model, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the Hugging Face folder of the float model")
    parser.add_argument("models", nargs="+", help="GGUF files, folders or format names")
    parser.add_argument("--text", type=Path, help="the text to predict (default: Python's help)")
    parser.add_argument("--passages", type=int, default=8, help="how many to take from the text")
    parser.add_argument("--length", type=int, default=512, help="the tokens in each passage")
    parser.add_argument("--q8-cache", action="store_true", help="also run with a q8_0 KV cache")
    arguments = parser.parse_args()

    length, count = arguments.length, arguments.passages
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokenizers = importlib.import_module("tokenizers")
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(arguments.folder, "tokenizer.json")))
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    start = tokenizer.encode("").ids
    if min(length, count) < 1 or len(tokens) < count * length:
        parser.error(f"cannot take {count} passages of {length} tokens from {len(tokens)} tokens")
    step = len(tokens) // count
    passages = [(start + tokens[index * step :])[:length] for index in range(count)]
    references = list(map(float_runner(arguments.folder), passages))

    print(f"{'model':16} {'run by':16} {'mean KL':>8} {'99% KL':>8} {'same top token':>15}")
    for model in arguments.models:
        for name, run in runners(arguments.folder, model, length, arguments.q8_cache):
            distances, agreements = [], []
            for reference, logits in zip(references, map(run, passages), strict=True):
                distances.append(divergences(reference, logits))
                agreements.append(reference.argmax(axis=-1) == logits.argmax(axis=-1))
            print(
                f"{Path(model).name:16} {name:16} {np.mean(distances):8.4f} "
                f"{np.quantile(distances, 0.99):8.3f} {np.mean(agreements):15.1%}",
                flush=True,
            )
    print(
        f"\nEach row compares {count * length} predictions with the float model's. KL is the "
        "divergence in nats,\nand lower is better; 99% KL is its 99th percentile."
    )


if __name__ == "__main__":
    main()
