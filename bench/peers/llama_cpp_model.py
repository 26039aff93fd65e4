"""Runs a whole model in llama.cpp, through llama-cpp-python, and writes files for it."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastq4
from fastq4 import llm
from fastq4.llm._config.architectures import LLAMA, MATRICES
from harness.weights import random_matrix


class LlamaCpp:
    """A llama.cpp model with the methods of `fastq4.llm.Model` that the benchmarks use."""

    def __init__(self, make_file: Callable[[], Path], threads: int, on_gpu: bool = False) -> None:
        try:
            self._library = importlib.import_module("llama_cpp")
        except ImportError:
            raise ImportError("pip install llama-cpp-python") from None
        if on_gpu and not self._library.llama_supports_gpu_offload():
            raise ImportError("this build of it finds no GPU")
        self._model = self._library.Llama(
            str(make_file()),
            n_gpu_layers=-1 if on_gpu else 0,
            n_ctx=1024,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            verbose=False,
        )

    def reset(self) -> None:
        self._model.reset()

    def forward(self, tokens: list[int]) -> Any:
        self._model.eval(tokens)
        logits = self._library.llama_get_logits_ith(self._model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self._model.n_vocab(),))


class LlamaCppSequences(LlamaCpp):
    """Several sequences that each take one token in a step, as in llama.cpp's batched benchmark.

    `prompts` is `(sequences, length)`, and each sequence has room for `spare` more tokens.
    """

    _CHUNK = 512  # prompt tokens in one call

    def __init__(
        self, make_file: Callable[[], Path], threads: int, prompts: Any, spare: int
    ) -> None:
        super().__init__(make_file, threads)
        internals = importlib.import_module("llama_cpp._internals")
        settings, (count, self._length) = self._model.context_params, prompts.shape
        settings.n_seq_max, settings.n_ctx = count, count * 256 * -(-(self._length + spare) // 256)
        self._context = internals.LlamaContext(model=self._model._model, params=settings)
        self._batch = internals.LlamaBatch(n_tokens=self._CHUNK, embd=0, n_seq_max=1)
        for sequence, prompt in enumerate(prompts.tolist()):
            entries = [(token, position, sequence) for position, token in enumerate(prompt)]
            for first in range(0, len(entries), self._CHUNK):
                self._decode(entries[first : first + self._CHUNK], wants_logits=False)

    def _decode(self, entries: list[tuple[int, int, int]], wants_logits: bool) -> None:
        batch = self._batch.batch
        batch.n_tokens = len(entries)
        for i, (token, position, sequence) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wants_logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        self._context.decode(self._batch)

    def step(self, tokens: Any) -> Any:
        """Appends a token to each sequence. The logits are valid until the next step."""
        self._decode([(token, self._length, i) for i, token in enumerate(tokens.tolist())], True)
        self._length += 1
        shape = len(tokens), self._model.n_vocab()
        return np.ctypeslib.as_array(self._library.llama_get_logits(self._context.ctx), shape)

    def truncate(self, length: int) -> None:
        self._library.llama_memory_seq_rm(self._context.memory, -1, length, -1)
        self._length = length


def _interleave_halves(w: Any, heads: int) -> fastq4.QTensor:
    """Reorders the rows of Q or K for llama.cpp.

    Its RoPE pairs neighbouring rows of a head, where transformers' pairs the head's two halves.
    """
    rows = w.data.reshape(heads, 2, -1, w.data.shape[-1]).swapaxes(1, 2)
    return fastq4.QTensor.from_buffer(rows.copy(), w.format, w.shape)


def as_gguf(source: str, model: llm.Model, folder: Path) -> Path:
    """A GGUF file from which llama.cpp can run the same weights.

    That is `source` if it is a file. Otherwise it is written in `folder`, with no vocabulary.
    """
    if Path(source).is_file():
        return Path(source)
    decoder = model._decoder
    first: Any = decoder.layers[0]
    is_plain = first.rope_factors is None and first.q_bias is None
    if model._architecture != LLAMA.name or not is_plain or first.q.biases is not None:
        raise ValueError("give this model as a GGUF file to compare with it")

    tensors: dict[str, Any] = {"token_embd": decoder.embedding, "output_norm": decoder.norm}
    if decoder.head is not decoder.embedding:
        tensors["output"] = decoder.head
    for index, layer in enumerate(decoder.layers):
        fields = vars(layer) | {
            "q": _interleave_halves(layer.q, layer.heads),
            "k": _interleave_halves(layer.k, layer.kv_heads),
        }
        for field, (_, name) in {**MATRICES, **LLAMA.norms}.items():
            tensors[f"blk.{index}.{name}"] = fields[field]
    return _save_llama(
        folder, tensors, len(decoder.layers), first.heads, decoder.eps, first.rope_base
    )


def random_gguf(folder: Path, layers: int, hidden: int, intermediate: int) -> Path:
    """A Llama with random Q4_0 weights and heads of 128, which needs no download."""
    heads = hidden // 128
    kv_width = 128 * max(heads // 4, 1)
    rows = {"k": kv_width, "v": kv_width, "gate": intermediate, "up": intermediate}
    ones = np.ones(hidden, np.float32)
    layer: dict[str, Any] = {name: ones for _, name in LLAMA.norms.values()}
    for seed, (field, (_, name)) in enumerate(MATRICES.items(), start=1):
        shape = rows.get(field, hidden), intermediate if field == "down" else hidden
        layer[name] = fastq4.quantize(random_matrix(*shape, seed))
    tensors = {
        "token_embd": fastq4.quantize(random_matrix(intermediate, hidden)),
        "output_norm": ones,
    }
    tensors |= {f"blk.{index}.{name}": w for index in range(layers) for name, w in layer.items()}
    return _save_llama(folder, tensors, layers, heads, 1e-6, 10000)


def _save_llama(
    folder: Path, tensors: dict[str, Any], layers: int, heads: int, eps: float, rope_base: float
) -> Path:
    vocab_size, hidden = tensors["token_embd"].shape
    head_dim = len(tensors["blk.0.attn_q"]) // heads
    sizes = {
        "vocab_size": vocab_size,
        "context_length": 1024,
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": len(tensors["blk.0.ffn_up"]),
        "attention.head_count": heads,
        "attention.head_count_kv": len(tensors["blk.0.attn_k"]) // head_dim,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
    }
    metadata: dict[str, Any] = {f"llama.{key}": np.uint32(size) for key, size in sizes.items()}
    metadata["llama.attention.layer_norm_rms_epsilon"] = np.float32(eps)
    metadata["llama.rope.freq_base"] = np.float32(rope_base)
    metadata |= {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    path = folder / "model.gguf"
    fastq4.save(path, {f"{name}.weight": w for name, w in tensors.items()}, metadata)
    return path
