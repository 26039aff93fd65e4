"""Quantizes a real layer of SmolLM2, multiplies by it, and prints the error and the speed-up.

pip install . huggingface_hub
python examples/quantize_layer.py [a Llama-style model.safetensors]
"""

import sys
import time
import timeit
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import fastq4

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = "model.layers.0."


def download() -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise SystemExit("downloading the model needs: pip install huggingface_hub") from None
    print(f"Fetching {MODEL} (270 MB, once)")
    return str(hf_hub_download(MODEL, "model.safetensors"))


def microseconds(function: Callable[[], object]) -> float:
    time.sleep(0.2)  # let the previous library's worker threads stop spinning
    return float(np.median(timeit.repeat(function, number=20, repeat=15))) / 20 * 1e6


def relative_error(values: NDArray[np.float32], exact: NDArray[np.float32]) -> float:
    return float(np.linalg.norm(values - exact) / np.linalg.norm(exact))


def main() -> None:
    checkpoint = fastq4.load(sys.argv[1] if len(sys.argv) > 1 else download())
    dense = fastq4.dequantize(checkpoint[LAYER + "mlp.up_proj.weight"])
    norm = checkpoint[LAYER + "post_attention_layernorm.weight"]
    embeddings = checkpoint["model.embed_tokens.weight"]

    w = fastq4.quantize(dense).pack()
    print(f"{w}: {w.nbytes / 1e6:.2f} MB instead of {dense.nbytes / 1e6:.2f} MB")
    print(f"error of the weights: {relative_error(fastq4.dequantize(w), dense):.1%}")

    for tokens in (1, 64):
        x = fastq4.rms_norm(fastq4.dequantize(embeddings[-tokens:]), norm)
        error = relative_error(x @ w.T, x @ dense.T)
        ours = microseconds(lambda x=x: x @ w.T)  # type: ignore[misc]
        numpy = microseconds(lambda x=x: x @ dense.T)  # type: ignore[misc]
        print(
            f"batch of {tokens:2}: error {error:.1%}, {ours:.0f} us against NumPy's "
            f"{numpy:.0f} us, a speed-up of {numpy / ours:.1f}x"
        )


if __name__ == "__main__":
    main()
