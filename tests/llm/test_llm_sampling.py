"""`Sampler`, beside transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from fastq4.llm import Sampler


def transformers_probabilities(logits, prompt, options):
    kinds = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for name, kind in kinds.items():  # in the order of transformers' `generate`
        if name in options:
            scores = kind(options[name])(torch.tensor([prompt]), scores)
    return scores.softmax(-1)[0].numpy()


def probabilities(logits, prompt, options):
    sampler, result = Sampler(prompt, **options), np.zeros(len(logits))
    ids, weights = sampler._candidates(sampler._read_logits(logits))
    result[slice(None) if ids is None else ids] = weights / weights.sum(dtype=np.float64)
    return result


@pytest.mark.parametrize("vocab", [7, 2048, 9001])
def test_the_probabilities_are_transformers(vocab):
    random = np.random.default_rng(vocab)
    choices = {
        "top_k": [1, 5, 40, 3000, 10**6],
        "top_p": [0.1, 0.9, 0.99],
        "min_p": [0.001, 0.1, 1.0],
        "repetition_penalty": [0.5, 1.1, 3.0],
    }
    for _ in range(100):
        options = {"temperature": random.choice([0.3, 1.0, 2.0])}
        options |= {k: random.choice(v).item() for k, v in choices.items() if random.random() < 0.6}
        logits = (3 * random.standard_normal(vocab) + random.choice([-30, -10, 0, 9])).astype("f4")
        logits[-1] += 6  # the likeliest tokens are also among the last, which fill no row
        logits[0] = -np.inf
        prompt = [*logits.argsort()[-6::2].tolist(), *random.integers(vocab, size=vocab // 4)]
        expected, given = transformers_probabilities(logits, prompt, options), logits.copy()
        found = probabilities(given, prompt, options)
        assert np.array_equal(given, logits)
        assert np.array_equal(found > 1e-30, expected > 1e-30), options
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-30)
        greedy = Sampler(prompt, **options | {"temperature": 0})
        assert greedy.choose(logits) == expected.argmax()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"top_p": 0.7}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "min_p": 0.4}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 3e38}, [0.25] * 4),
    ],
)
def test_the_distribution_of_samples(options, expected):
    ids, logits = [0, 255, 512, 699], np.full(700, -np.inf, "f4")
    logits[ids] = np.log([2, 10, 3, 5]) + 1000
    sampler = Sampler(seed=0, **{"temperature": 1.0} | options)
    shares = np.bincount([ids.index(sampler.choose(logits)) for _ in range(600)], minlength=4) / 600
    assert np.allclose(shares, expected, atol=0.05) and not shares[np.equal(expected, 0)].any()


def test_a_seed_draws_by_the_running_sum_in_the_order_of_the_ids(normal):
    logits, sampler = normal(1000), Sampler(temperature=1.0, seed=5)
    sums = np.exp(logits.astype("f8")).cumsum()
    expected = sums.searchsorted(np.random.default_rng(5).random(50) * sums[-1])
    assert [sampler.choose(logits) for _ in expected] == expected.tolist()


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}])
def test_ties_are_kept(options):
    found = probabilities(np.float32([1, 0, 2, 1]), [], options | {"temperature": 2.0})
    assert (found > 0).tolist() == [True, False, True, True]


def test_the_penalty_applies_to_the_tokens_that_were_chosen():
    sampler = Sampler([0], repetition_penalty=2.0)
    assert [sampler.choose([5, 4, 3, -1]) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize(("penalty", "expected"), [(1e-300, 0), (3e38, 1)])
@pytest.mark.parametrize("options", [{}, {"temperature": 1e-3}, {"temperature": 1e-3, "top_k": 2}])
def test_extreme_penalties(penalty, expected, options):
    sampler = Sampler([0, 2, 3], repetition_penalty=penalty, **options)
    assert sampler.choose([90, 80, -70, 0, 1]) == expected


@pytest.mark.parametrize("logits", [[], [1, 2], [[1, 2, 3]], 4.0])
def test_logits_of_the_wrong_shape(logits):
    with pytest.raises(ValueError, match="one value for each id"):
        Sampler([2], repetition_penalty=2).choose(logits)
