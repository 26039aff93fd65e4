"""`Model.generate_batch`."""

import copy
import tracemalloc

import numpy as np
import pytest

from fastq4 import llm
from fastq4.llm import _batch
from fastq4.llm._sequence import CachedSequence
from support.tiny_models import TOKENS, tiny

PROMPTS = [TOKENS[:70], TOKENS[9:10], TOKENS[:5], TOKENS[:70], TOKENS[20:50], TOKENS[:3]]


def alone(model, prompt, count, **sampling):
    model.reset()
    return list(model.generate(prompt, count, **sampling))


@pytest.mark.parametrize("name", ["llama", "gemma3-pattern"])
def test_each_sequence_gets_the_logits_that_it_would_get_alone(name, tmp_path, monkeypatch):
    model = llm.load(tiny(name).write_folder(tmp_path), format="q4_0")
    sampling = {"temperature": 2.0, "top_k": 50, "repetition_penalty": 1.3, "seed": 3}
    model.end_tokens = set(range(0, model.vocab_size, 8))
    seen, choose = [], llm.Sampler.choose
    monkeypatch.setattr(
        llm.Sampler, "choose", lambda self, row: seen.append(row.tobytes()) or choose(self, row)
    )
    expected = [alone(model, prompt, 12, **sampling) for prompt in PROMPTS]
    logits = sorted(seen)
    assert len(set(map(len, expected))) > 2
    seen.clear()
    monkeypatch.setattr(_batch, "MAX_RUNNING", 3)  # so the others start as these end
    assert model.generate_batch(PROMPTS, 12, **sampling) == expected and sorted(seen) == logits


def test_the_models_own_cache_is_untouched(model):
    expected = model.forward(TOKENS[:9])
    model.truncate(7)
    replies = model.generate_batch(iter(np.array([[5, 6], [7, 8]])), 4)
    assert model.position == 7 and np.array_equal(model.forward(TOKENS[7:9]), expected)
    assert replies == [alone(model, [5, 6], 4), alone(model, [7, 8], 4)]


def test_a_step_runs_all_sequences_and_few_hold_a_cache(model, monkeypatch):
    batches, forward_batch = [], _batch.forward_batch
    monkeypatch.setattr(_batch, "MAX_RUNNING", 3)
    monkeypatch.setattr(
        _batch, "forward_batch", lambda each, ids: batches.append(each) or forward_batch(each, ids)
    )
    model.end_tokens.clear()
    model.generate_batch([[token] for token in range(6)], 3)
    assert list(map(len, batches)) == [3] * 4 and len(set().union(*batches)) == 3


def test_a_common_start_is_computed_once(model, monkeypatch):
    model.end_tokens.clear()
    prompts = [TOKENS[:50], TOKENS[:40] + TOKENS[:3], TOKENS[:50], TOKENS[:2] + TOKENS[:7]]
    expected = [alone(model, prompt, 4) for prompt in prompts]
    lengths, forward = [], CachedSequence.forward
    monkeypatch.setattr(
        CachedSequence, "forward", lambda s, ids: lengths.append(len(ids)) or forward(s, ids)
    )
    assert model.generate_batch(prompts, 4) == expected and lengths == [50, 3, 1, 9]


def test_a_copy_does_not_copy_the_unused_rows(folder):
    model = llm.load(folder, context=10**5)
    model.forward(TOKENS[:5])
    tracemalloc.start()
    twin, (kept, peak) = copy.copy(model), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - kept < 10**6  # what is kept is the new cache, whose pages are untouched
    assert np.array_equal(twin.forward([1]), model.forward([1]))


def test_a_seed_for_each_prompt(model):
    replies = model.generate_batch([[5]] * 2, 6, temperature=2, seed=range(2))
    assert replies == [alone(model, [5], 6, temperature=2, seed=seed) for seed in range(2)]
    assert replies[0] != replies[1]


def test_a_sequence_ends_with_the_context(folder):
    model = llm.load(folder, context=6)
    model.end_tokens.clear()
    replies = model.generate_batch([TOKENS[:6], TOKENS[:4], TOKENS[:1]], 10**12)
    assert replies == [[], alone(model, TOKENS[:4], 2), alone(model, TOKENS[:1], 5)]
    assert model.generate_batch([], 5) == [] and model.generate_batch([[1]], 0) == [[]]


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([1, 2], {}, TypeError, "prompt 0: tokens must be a sequence of token ids, not int"),
        ("Hi", {}, TypeError, "lists of ids, not str"),
        ([[1], []], {}, ValueError, "prompt 1: tokens is empty"),
        ([[1], [999]], {}, ValueError, "prompt 1: each token id must be at most 319"),
        ([[1] * 513], {}, ValueError, "prompt 0: .*context of 512"),
        ([[1]], {"seed": [1, 2]}, ValueError, "2 seeds for 1 prompts"),
        ([[1]], {"top_q": 1}, TypeError, "top_q"),
    ],
)
def test_bad_arguments(prompts, options, error, message, model):
    with pytest.raises(error, match=message):
        model.generate_batch(prompts, 1, **options)
