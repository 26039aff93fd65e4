"""A model's caches: sliding windows, truncation, and several sequences in one pass."""

import dataclasses

import numpy as np
import pytest

from fastq4 import KVCache, llm
from fastq4.llm._sequence import CachedSequence, _BatchStep, forward_batch
from support.tiny_models import VOCAB, Tiny, tiny

IDS = np.random.default_rng(0).integers(VOCAB, size=1400)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Its first layer sees every key, and its second only 40."""
    folder = tiny("qwen2-window").write_folder(tmp_path_factory.mktemp("windowed"))
    return llm.load(folder, context=len(IDS))._sequence


@pytest.fixture(scope="module")
def unslid_logits(windowed):
    decoder = windowed.decoder
    caches = [KVCache(len(IDS), c.kv_heads, c.head_dim) for c in decoder.caches]
    return CachedSequence(dataclasses.replace(decoder, caches=caches)).forward(IDS, True)


def test_a_window_keeps_few_rows_and_changes_no_bits(windowed, unslid_logits):
    sequence = windowed.empty(len(IDS))
    assert [cache.capacity for cache in sequence.decoder.caches] == [1400, 680]
    for ids in np.split(np.arange(len(IDS)), [*range(675, 685), 1000]):
        np.testing.assert_array_equal(sequence.forward(IDS[ids], True), unslid_logits[ids])
    np.testing.assert_array_equal(sequence.decoder.caches[1].position, len(IDS))


@pytest.mark.parametrize(("n", "recomputes"), [(1290, 0), (679, 0), (678, 1), (1, 1), (0, 0)])
def test_truncating_a_window(n, recomputes, windowed, unslid_logits, monkeypatch):
    sequence = windowed.empty(len(IDS))
    sequence.forward(IDS[:1300])
    sequence.truncate(n)
    sequence, run, calls = sequence.copy(), CachedSequence._run, []
    monkeypatch.setattr(CachedSequence, "_run", lambda *a: calls.append(a) or run(*a))
    np.testing.assert_array_equal(sequence.forward(IDS[n : n + 1]), unslid_logits[n])
    assert len(calls) == 1 + recomputes


@pytest.mark.parametrize("uncompiled_steps", [1, 9])
def test_a_batch_gives_each_sequence_its_own_bits(
    uncompiled_steps, windowed, unslid_logits, monkeypatch
):
    monkeypatch.setattr(_BatchStep, "STEPS_BEFORE_COMPILING", uncompiled_steps)
    lengths = np.array([0, 678, 130])
    sequences = [windowed.empty(len(IDS)) for _ in lengths]
    for sequence, length in zip(sequences[1:], lengths[1:], strict=True):
        sequence.forward(IDS[:length])
    for step in range(4):  # the second sequence's window slides
        logits = forward_batch(sequences, IDS[lengths + step])
        np.testing.assert_array_equal(logits, unslid_logits[lengths + step])
    assert sequences[0].tokens == IDS[:4].tolist()


def test_only_the_sequence_that_overflows_is_widened(tmp_path):
    source = Tiny("qwen2")  # its first layer's values are huge for token 7, and only for it
    embedding = source.weights["model.embed_tokens.weight"]
    embedding[:, 0], embedding[7, 0] = 0, 1
    source.weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e6
    first = llm.load(source.write_folder(tmp_path))._sequence
    prompts, sequences = np.array([[3, 7, 5], [3, 4, 5]]), [first.empty(9), first.empty(9)]
    for ids in prompts.T:
        logits = forward_batch(sequences, ids)
    np.testing.assert_array_equal(logits, [first.empty(9).forward(ids) for ids in prompts])
    assert [s.decoder.caches[0].dtype for s in sequences] == ["float32", "float16"]
    sequences[0].truncate(1)
    np.testing.assert_array_equal(sequences[0].forward(prompts[1, 1:]), logits[1])


def test_a_q8_0_cache_slides_and_stays_close_to_float16(tmp_path):
    folder = tiny("qwen2-window").write_folder(tmp_path)
    model = llm.load(folder, context=800, cache_dtype="q8_0")
    caches = model._sequence.empty(800).decoder.caches
    assert [(cache.dtype, cache.capacity) for cache in caches] == [("q8_0", 800), ("q8_0", 680)]
    logits = model.forward(IDS[:800], all_logits=True)
    expected = llm.load(folder, context=800).forward(IDS[:800], all_logits=True)
    assert 0 < np.std(logits - expected) < 0.03 * np.std(expected)
    model.truncate(799)
    np.testing.assert_array_equal(model.forward(IDS[799:800]), logits[-1])
    with pytest.raises(ValueError, match="cache_dtype must be 'float16', 'float32' or 'q8_0'"):
        llm.load(folder, cache_dtype="int8")
