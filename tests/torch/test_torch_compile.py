"""The custom operators under `opcheck`, `torch.compile` and `torch.export`."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import fastq4
from fastq4.testing import weights_like
from fastq4.torch import Linear

OPS = torch.ops.fastq4


class Model(nn.Module):
    def __init__(self, normal):
        super().__init__()
        self.up = Linear(fastq4.quantize(normal(140, 64) / 8, "affine4").pack()[5:133], normal(128))
        self.down = Linear(fastq4.quantize(normal(7, 128), "i2_s"))

    def forward(self, x):
        return self.down(self.up(x.to(self.up.weight.dtype)).relu())


@pytest.fixture
def model(normal):
    torch.compiler.reset()
    return Model(normal)


def result_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["up", "down"])
def test_opcheck(name, model):
    layer = getattr(model, name)
    weights = layer._weights.arguments
    x, a = (torch.randn(3, n, requires_grad=True) for n in layer.qtensor.shape[::-1])
    torch.library.opcheck(OPS.matvec.default, (x, *weights, "fast"))
    torch.library.opcheck(OPS.vecmat.default, (a, *weights))
    torch.library.opcheck(OPS.dequantize.default, weights)


def test_copies_of_the_arguments_give_the_same_values(format, layout, normal):
    w = layout(weights_like(normal(40, 256), format))[19:]
    *planes, description = Linear(w)._weights.arguments
    copies = [plane if plane is None else plane.clone() for plane in planes]
    assert OPS.dequantize(*copies, description).tolist() == fastq4.dequantize(w).tolist()
    with pytest.raises(ValueError, match=r"data has \d+ bytes"):
        OPS.dequantize(copies[0][:-1], *copies[1:], description)


def test_one_full_graph_handles_any_batch_size_and_newly_loaded_weights(model, normal):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    result_and_gradient(compiled, torch.randn(3, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(9, 64)
        assert_close(result_and_gradient(compiled, x), result_and_gradient(model, x))
    other = Model(normal)
    model.load_state_dict(other.state_dict())
    assert_close(result_and_gradient(compiled, x), result_and_gradient(other, x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method.*:DeprecationWarning")
@pytest.mark.thorough
def test_inductor(model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for x in (torch.randn(3, 64), torch.randn(9, 64)):
        assert_close(result_and_gradient(compiled, x), result_and_gradient(model, x))


@pytest.mark.filterwarnings("ignore:.*get_attr")  # PyTorch 2.7 warns of any constant tensor
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_program_is_saved_with_the_standard_bytes(strict, model):
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        model, (torch.ones(3, 64),), dynamic_shapes=[batch], strict=strict
    )
    file, x = io.BytesIO(), torch.randn(9, 64)
    torch.export.save(program, file)
    assert file.getvalue().count(model.up.qtensor.data.tobytes()) == 1
    assert b"first_packed_row" not in file.getvalue()
    file.seek(0)
    assert_close(torch.export.load(file).module()(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
def test_jit_tracing_is_refused(model):
    weight = model.up.weight
    for function in (model.up, lambda x: x @ model.up.weight.T, lambda x: F.linear(x, weight)):
        with pytest.raises(RuntimeError, match=r"trace is not supported; use torch\.export"):
            torch.jit.trace(function, torch.ones(3, 64))
