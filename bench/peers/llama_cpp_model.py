"""Runs a whole model in llama.cpp, through llama-cpp-python."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastq4
from fastq4 import llm
from fastq4.llm._config.architectures import LLAMA, MATRICES


class LlamaCpp:
    """A llama.cpp model with the methods of `fastq4.llm.Model` that the benchmarks use."""

    def __init__(self, make_file: Callable[[], Path], threads: int) -> None:
        try:
            self._library = importlib.import_module("llama_cpp")
        except ImportError:
            raise ImportError("pip install llama-cpp-python") from None
        self._model = self._library.Llama(
            str(make_file()),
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
        settings.n_seq_max, settings.n_ctx = count, count * (self._length + spare + 256)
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
    head_dim = first.q.shape[0] // first.heads
    sizes = {
        "vocab_size": model.vocab_size,
        "context_length": 1024,
        "block_count": len(decoder.layers),
        "embedding_length": first.q.shape[1],
        "feed_forward_length": first.up.shape[0],
        "attention.head_count": first.heads,
        "attention.head_count_kv": first.kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
    }
    metadata: dict[str, Any] = {f"llama.{key}": np.uint32(size) for key, size in sizes.items()}
    metadata["llama.attention.layer_norm_rms_epsilon"] = np.float32(decoder.eps)
    metadata["llama.rope.freq_base"] = np.float32(first.rope_base)
    metadata |= {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    path = folder / "model.gguf"
    fastq4.save(path, {f"{name}.weight": w for name, w in tensors.items()}, metadata)
    return path
