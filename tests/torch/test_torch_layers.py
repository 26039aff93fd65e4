"""`Embedding` and `Experts`, and the options of `quantize_` that reach beyond linear layers."""

import copy
import os
import pickle
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastq4
from fastq4.torch import Embedding, Experts, Linear, quantize_


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def values_of(w):
    return torch.from_numpy(fastq4.dequantize(w))


class Scaled(nn.Embedding):
    def forward(self, input):
        return 3 * super().forward(input)


def test_an_embedding_looks_up_exactly_the_stored_values(layout):
    w, ids = layout(fastq4.quantize(torch.randn(37, 64))), torch.tensor([[36, 0], [5, 5]])
    table = Embedding(w)
    assert table.qtensor is w and (table.num_embeddings, table.embedding_dim) == (37, 64)
    assert torch.equal(table(ids), values_of(w)[ids]) and table(ids[:0]).shape == (0, 2, 64)
    assert torch.equal(torch.vmap(table)(ids.int()), table(ids))
    assert torch.equal(table.weight[7, 2:9], values_of(w)[7, 2:9])
    assert table.half()(ids).dtype == torch.float16
    with pytest.raises(IndexError, match="Embedding: the input holds 37"):
        table(torch.tensor([37]))
    with pytest.raises(TypeError, match="int64 or int32"):
        table(torch.ones(2))
    with pytest.raises(TypeError, match="frozen"):
        table.weight[7].zero_()


def test_a_tied_head_shares_its_table_and_a_subclass_keeps_its_forward():
    def make():
        model = nn.Sequential(Scaled(50, 64), nn.Linear(64, 64), nn.Linear(64, 50, bias=False))
        model[2].weight = model[0].weight
        return model

    model, ids = make(), torch.tensor([1, 49])
    assert quantize_(model, include=["linear", "embedding"]) == {}
    assert [layer.qtensor.format for layer in model] == ["q8_0", "q4_0", "q8_0"]
    assert model[2].qtensor is model[0].qtensor and isinstance(model[0], Embedding)
    assert torch.equal(model[0](ids), 3 * values_of(model[0].qtensor)[ids])
    with torch.device("meta"):
        empty = make()
    quantize_(empty, include="all")
    empty.load_state_dict(model.state_dict(), assign=True)
    for same in (empty, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(same(ids), model(ids))

    only = quantize_(model := make(), include="embedding", embedding_format="q4_0")
    assert only["0"] == "its weight is tied to 2.weight" and type(model[1]) is nn.Linear
    assert quantize_(nn.Embedding(4, 32, max_norm=1), include="all") == {
        "": "its max_norm changes its weight"
    }


@pytest.mark.parametrize(
    ("format", "fallback"), [("q4_k", ("q5_0", 32)), ("affine4", ("affine4", 32))]
)
def test_a_width_that_does_not_fit_gets_the_fallback(format, fallback):
    model = nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 40), nn.Linear(40, 8))
    assert list(quantize_(copy.deepcopy(model), format)) == ["1", "2"]
    reason = f"it has 40 input features, but {fallback[0]} needs a multiple of 32"
    assert quantize_(model, format, fallback=True) == {"2": reason}
    assert model[0].qtensor.format == format and type(model[1]) is Linear
    assert (model[1].qtensor.format, model[1].qtensor.group_size) == fallback
    with pytest.raises(ValueError, match="quantize_: include must be"):
        quantize_(model, include="norms")


def test_experts_match_a_loop_over_their_values(layout):
    gate_up = layout(fastq4.quantize(torch.randn(5, 64, 96) / 10))
    down = layout(fastq4.quantize(torch.randn(5, 96, 32) / 6))
    experts = Experts(gate_up, down, precision="float32")
    x, ids = torch.randn(7, 96, requires_grad=True), torch.randint(5, (7, 2))
    shares = torch.rand(7, 2, requires_grad=True)
    gate, up = torch.einsum("tkrc,tc->tkr", values_of(gate_up)[ids], x).chunk(2, -1)
    hidden = nn.functional.silu(gate) * up
    expected = torch.einsum("tkrc,tkc,tk->tr", values_of(down)[ids], hidden, shares)
    y, grad = experts(x, ids, shares), torch.randn(7, 96)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each, (x, shares), grad) for each in (y, expected)))

    other = Experts(fastq4.quantize(torch.zeros(5, 64, 96)), down, precision="float32")
    other.load_state_dict(experts.state_dict())
    assert torch.equal(other(x, ids, shares), y) and torch.equal(other.down_proj, values_of(down))
    assert experts(x[:0], ids[:0], shares[:0]).shape == (0, 96)
    with pytest.raises(ValueError, match="5"):
        experts(x, torch.full((7, 2), 5), shares)
    with pytest.raises(ValueError, match="the arguments have shapes"):
        experts(x, ids, shares[:, :1])
    with pytest.raises(ValueError, match="gate_up has shape"):
        Experts(down, down)


@pytest.mark.skipif(sys.platform != "linux", reason="OpenMP is paused only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pytorchs_threads_work_after_a_long_product_and_a_forked_child_does_not_wait_for_them():
    layer, x = Linear(fastq4.quantize(torch.randn(512, 512))), torch.randn(256, 512)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        y = layer(x.clone())
        assert torch.equal(layer(x.clone()), y) and torch.get_num_threads() == 2
        expected = y.clone().numpy()  # a parallel copy, which leaves PyTorch's threads idle
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(int((layer(x).numpy() != expected).any()))
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(threads)
