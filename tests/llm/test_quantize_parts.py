"""The staged forward pass, its gradients, and the spending of a budget."""

import dataclasses
import itertools

import numpy as np
import pytest

import fastq4
from fastq4.llm._quantize import stages
from fastq4.llm._quantize.budget import allocate
from fastq4.llm._quantize.gradients import Recorded, through_layer

SHAPES = {"q": (64, 32), "k": (32, 32), "v": (32, 32), "o": (32, 64)}
SHAPES |= {"gate": (96, 32), "up": (96, 32), "down": (32, 96)}
VARIANTS = [
    {"q_bias": 64, "o_bias": 32, "rope_style": "interleaved"},
    {"q_norm": 16, "k_norm": 16, "post_attn_norm": 32, "post_ffn_norm": 32, "window": 5}
    | {"activation": "gelu_tanh", "attn_scale": 0.4, "rope_dim": 12, "rope_amplitude": 1.2},
]


EXPERTS = [
    {"normalize": False},
    {"activation": "clamped_swiglu", "router_bias": (4,), "up_bias": (4, 96), "down_bias": (4, 32)},
]


@pytest.mark.parametrize(
    ("variant", "experts"),
    [*((each, None) for each in VARIANTS), *(({"attn_sinks": 4}, each) for each in EXPERTS)],
)
def test_the_stages_are_full_layer_and_the_gradients_are_its_slopes(variant, experts):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    fields = {name: normal(*shape) / shape[1] ** 0.5 for name, shape in SHAPES.items()}
    for name, value in (variant | {"attn_norm": 32, "ffn_norm": 32}).items():
        fields[name] = 1 + normal(value) / 3 if name.endswith(("norm", "bias", "sinks")) else value
    if experts:
        parts = {k: 3 * normal(*v) if k.endswith("bias") else v for k, v in experts.items()}
        parts |= {k: normal(4, *fields.pop(k).shape) / 8 for k in ("gate", "up", "down")}
        fields["experts"] = fastq4.Experts(router=normal(4, 32) / 3, top_k=2, **parts)
    layer, x, slope = (
        fastq4.Layer(**fields, heads=4, kv_heads=2),
        normal(2, 9, 32),
        normal(2, 9, 32),
    )

    def run(layer, x):
        return np.stack([fastq4.full_layer(layer, each, precision="float32") for each in x])

    state, recorded = stages.enter(layer, x), []
    for stage in stages.STAGES:
        recorded.append(Recorded(state, stages.project(layer, stage, state, "float32")))
        state = stages.finish(layer, stage, state, recorded[-1].outputs)
    np.testing.assert_allclose(state.x, run(layer, x), atol=1e-4)

    found, of_x = through_layer(layer, recorded, slope)
    step = normal(*x.shape) / 1000
    change = (run(layer, x + step) - run(layer, x - step)) / 2
    assert (of_x * step).sum() == pytest.approx((change * slope).sum(), rel=0.02)
    for stage, (inputs, _) in zip(stages.STAGES, recorded, strict=True):
        for name in filter(fields.__contains__, stage):
            step = normal(*SHAPES[name]) / 3000
            above, below = (
                dataclasses.replace(layer, **{name: fields[name] + s}) for s in (step, -step)
            )
            expected = ((run(above, x) - run(below, x)) * slope).sum() / 2
            assert (inputs.h @ step.T * found[name]).sum() == pytest.approx(expected, rel=0.02), (
                name
            )


@pytest.mark.parametrize("spare", [0, 7, 40, 1000])
def test_a_budget_is_spent_as_well_as_by_trying_everything(spare):
    rng = np.random.default_rng(spare)
    options = {
        item: {c: (int(rng.integers(5, 30)), rng.random()) for c in "abc"} for item in range(5)
    }
    budget = sum(min(each.values())[0] for each in options.values()) + spare
    totals = (
        np.sum(row, axis=0) for row in itertools.product(*(o.values() for o in options.values()))
    )
    size, cost = np.sum([options[i][c] for i, c in allocate(options, budget).items()], axis=0)
    assert size <= budget and cost == pytest.approx(min(c for s, c in totals if s <= budget))
