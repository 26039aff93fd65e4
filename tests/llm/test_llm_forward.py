"""A model's forward pass and its KV cache."""

import copy
import gc
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest

import fastq4
from fastq4 import llm
from fastq4.llm import _caches, _decoder, _sequence
from support.tiny_models import (
    TOKENS,
    VOCAB,
    Tiny,
    logits_of,
    through_the_cache,
    tiny,
    worst_error,
)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_cache(duplicate, model):
    model.forward([5, 6])
    branch = duplicate(model)
    logits = branch.forward([7])
    assert (branch.position, model.position) == (3, 2)
    np.testing.assert_array_equal(model.forward([7]), logits)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)


def test_any_split_of_a_sequence_gives_the_same_logits(model):
    whole = model.forward(TOKENS, all_logits=True)
    assert (model.position, model.context, model.vocab_size) == (len(TOKENS), 512, VOCAB)
    assert worst_error(through_the_cache(model), whole) < 0.03
    model.reset()
    assert np.array_equal(model.forward(np.array(TOKENS, np.uint16)), whole[-1])
    assert model.forward(iter([5]), all_logits=True).shape == (1, VOCAB)


def test_one_token_runs_as_one_program(model, monkeypatch):
    dispatch, calls = fastq4._backends.dispatch._run_on_cpu, []
    monkeypatch.setattr(
        fastq4._backends.dispatch, "_run_on_cpu", lambda *a: calls.append(dispatch(*a))
    )
    for token in TOKENS[:3]:
        model.forward([token])
    assert len(calls) == 3


def test_a_prompt_runs_in_chunks_and_only_its_last_token_reaches_the_head(model, monkeypatch):
    seen = []

    def spy(function):
        return lambda w, x, *rest, **keywords: (
            seen.append(x.shape) or function(w, x, *rest, **keywords)
        )

    monkeypatch.setattr(_decoder, "full_layer", spy(fastq4.full_layer))
    monkeypatch.setattr(_decoder, "q4_matvec", spy(fastq4.q4_matvec))
    model.forward(TOKENS)
    assert seen == [(256, 128), (256, 128), (44, 128), (44, 128), (128,)]


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([VOCAB], ValueError, "at most 319, not 320"),
        ([*TOKENS, -1], ValueError, "at least 0, not -1"),
        ([2**70], ValueError, "at most 319"),
        ([1] * 510, ValueError, "holds 3 tokens of a context of 512, and 510 more"),
        (itertools.repeat(1), ValueError, "over 512 more"),
        ([], ValueError, "empty"),
        ([1.0], TypeError, "integer, not float"),
        ([[1, 2]], TypeError, "integer, not list"),
        ("hello", TypeError, "token ids, not str"),
        (7, TypeError, "token ids, not int"),
    ],
)
def test_bad_tokens_leave_the_cache_unchanged(model, tokens, error, message):
    model.forward(TOKENS[:3])
    with pytest.raises(error, match=message):
        model.forward(tokens)
    with pytest.raises(error, match=message):
        model.generate(tokens, 1)
    assert model.position == 3


def test_an_interrupted_prompt_leaves_the_cache_unchanged(model, monkeypatch):
    model.forward(TOKENS[:3])
    expected = model.forward(TOKENS[3:5])
    model.reset()
    model.forward(TOKENS[:3])
    turns = iter(range(4))

    def fail_in_the_second_chunk(*arguments, **keywords):
        if next(turns) == 3:
            raise KeyboardInterrupt
        return fastq4.full_layer(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_decoder, "full_layer", fail_in_the_second_chunk)
        model.forward(TOKENS)
    assert model.position == 3 and np.array_equal(model.forward(TOKENS[3:5]), expected)


def test_an_interrupt_at_any_line_leaves_the_model_usable(folder):
    """Covers the interrupts that arrive during `reset`, and during the repair after another one."""
    model = llm.load(folder)
    model.forward([1]), model.reset()
    expected = {n: (model.reset(), model.forward([*TOKENS[:n], 9, 9]))[1] for n in (0, 2, 4, 5)}
    files = (_caches.__file__, _decoder.__file__, _sequence.__file__)

    for stop in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, lines=lines, stop=stop):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename in files else None

        model.reset(), model.forward(TOKENS[:7]), model.reset()
        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            model.forward(TOKENS[:2]), model.forward(TOKENS[2:4]), model.forward(TOKENS[4:5])
            model.reset()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        position = model.position
        assert worst_error(model.forward([9, 9]), expected[position]) < 1e-2
    assert stop > 50


@pytest.mark.parametrize("lengths", [[6], [3, 3], [1] * 6], ids=str)
def test_a_value_too_large_for_float16_widens_the_cache(lengths, tmp_path):
    """The first layer's values are huge for token 7, and only for it."""
    source = Tiny("qwen2")
    embedding = source.weights["model.embed_tokens.weight"]
    embedding[:, 0], embedding[7, 0] = 0, 1
    source.weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e6
    tokens = [3, 4, 5, 6, 7, 8]
    model = llm.load(source.write_folder(tmp_path))
    before = model.forward(tokens[:4])
    model.reset()

    for part in np.split(tokens, np.cumsum(lengths)[:-1]):
        logits = model.forward(part)
    assert worst_error(logits, logits_of(source.model, tokens)[-1]) < 1e-4
    assert np.array_equal(copy.copy(model).forward([9]), model.forward([9])) and model.position == 7
    model.reset()
    assert np.array_equal(model.forward(tokens[:4]), before)


def test_the_default_context_and_a_full_cache(folder, tmp_path):
    assert (
        llm.load(tiny("llama").write_folder(tmp_path, max_position_embeddings=9999)).context == 4096
    )
    model = llm.load(folder, context=4)
    model.end_tokens.clear()
    tokens = model.generate([5, 6], 9)
    next(tokens), next(tokens)
    with pytest.raises(ValueError, match="the cache is full"):
        next(tokens)
    assert model.position == 4


def test_a_dropped_model_is_freed_at_once(folder):
    model = llm.load(folder, format="q4_0")
    model.forward([1]), model.forward([1, 2])
    weights = weakref.ref(model._decoder.head)
    gc.disable()
    try:
        del model
        assert weights() is None
    finally:
        gc.enable()
