"""`fastq4.torch.Linear`: its results, gradients, conversions and weight."""

import copy
import operator
import sys

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close

import fastq4
from fastq4.testing import weights_like
from fastq4.torch import Linear, _operands
from support.counting import lines_run


@pytest.fixture
def randn(normal):
    return lambda *shape: torch.from_numpy(normal(*shape))


@pytest.fixture
def layer(normal, randn):
    w = fastq4.quantize(normal(21, 64)).pack()
    return Linear(w, nn.Parameter(randn(21)), precision="float32")


def dense(layer):
    return torch.from_numpy(fastq4.dequantize(layer.qtensor))


def assert_near(ours, expected):
    assert_close(ours, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fast", "float32"])
def test_every_format_forward_and_backward(precision, format, layout, normal, randn):
    w = layout(weights_like(normal(40, 256), format))[3:36]
    layer = Linear(w, precision=precision)
    x, grad = randn(2, 3, 256).requires_grad_(), randn(2, 3, 33)
    expected = torch.from_numpy(fastq4.q4_matvec(w, x, precision=precision))
    y = layer(x)
    assert torch.equal(y, expected) and torch.equal(layer(x.detach()), expected)
    y.backward(grad)
    assert_near(x.grad, grad @ dense(layer))
    assert layer.qtensor is w and not list(layer.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_output_has_the_dtype_of_the_input(dtype, layer, randn):
    x = randn(3, 64).to(dtype).requires_grad_()
    y = layer(x)
    assert_close(y, layer(x.float()).to(dtype), atol=0, rtol=0)
    y.sum().backward()
    assert_close(x.grad, dense(layer).sum(0).expand(3, 64).to(dtype), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, :64],
        lambda x: x[None, :1, :64],
        lambda x: x[:, ::2],
        lambda x: x[:64].T,
        lambda x: x[0, :64].expand(3, 2, 64),
        lambda x: torch._neg_view(x[:, 1:65]),
        lambda x: x[:0, :64],
        lambda x: x[:0, :64].expand(3, 0, 64),
    ],
)
def test_any_shape_and_strides(view, needs_grad, layer, randn):
    x = view(randn(64, 128)).requires_grad_(needs_grad)
    y, expected = layer(x), F.linear(x, dense(layer), layer.bias)
    assert_near(y, expected)
    assert y.is_contiguous()
    sources = (x, layer.bias) if needs_grad else layer.bias
    assert_near(*(torch.autograd.grad(z.relu_().sum(), sources) for z in (y, expected)))


def test_second_derivatives_and_function_transforms(layer, randn):
    x, tangent = randn(3, 64) / 8, randn(3, 64)

    def results(f):
        def loss(x):
            return f(x).sin().sum()

        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        (second,) = torch.autograd.grad(first, leaf, tangent)
        per_sample = torch.vmap(torch.func.grad(loss), in_dims=1)(x.T)
        return first, second, per_sample

    def plain(x):
        return F.linear(x, dense(layer), layer.bias)

    assert_close(results(layer), results(plain), atol=2e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_forward_mode(layer, randn):
    x, tangent = randn(3, 64), randn(3, 64)
    with forward_ad.dual_level(), torch.no_grad():
        y = layer(forward_ad.make_dual(x, tangent))
        assert_near(forward_ad.unpack_dual(y).tangent, tangent @ dense(layer).T)


def test_autocast_gives_the_type_that_a_float_layer_gives(layer, randn):
    x = randn(3, 64).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        assert y.dtype == nn.Linear(64, 1)(x).dtype and layer(x.double()).dtype == torch.float64
    assert torch.equal(y, layer(x).bfloat16())
    y.sum().backward()
    assert_near(x.grad[0], dense(layer).sum(0))


def test_a_layer_made_in_inference_mode_passes_gradients_later(normal, randn):
    x = randn(64)
    with torch.inference_mode():
        layer = Linear(fastq4.quantize(normal(5, 64)), randn(5))
        y = layer(x.clone())
    assert torch.equal(layer(x.requires_grad_()), y)
    layer(x).sum().backward()
    assert_near(x.grad, dense(layer).sum(0))


@pytest.mark.parametrize("format", ["q4_0", "affine4", "i2_s", "f32"])
def test_conversions_leave_the_weights_alone(format, normal, randn):
    w = fastq4.quantize(normal(5, 128), format)
    layer, x = Linear(w, torch.ones(5)), randn(128)
    y = layer(x)
    assert layer.half().weight.dtype == layer.bias.dtype == torch.float16
    layer.to(torch.bfloat16).double().type(torch.float32).cpu().share_memory()
    assert layer.qtensor is w and torch.equal(layer(x), y)


def test_the_meta_device(layer, randn):
    state, x = layer.state_dict(), randn(3, 64)
    y = layer(x)
    empty = copy.deepcopy(layer.to("meta"))
    assert empty(x.to("meta")).shape == (3, 21) and empty.weight.is_meta
    empty.to_empty(device="cpu")
    for use in (lambda: empty(x), lambda: empty.qtensor):
        with pytest.raises(ValueError, match="has no weights; load them"):
            use()
    empty.load_state_dict(state)
    assert torch.equal(empty(x), y) and empty.qtensor.is_packed


def test_another_device_is_refused_and_nothing_moves(layer):
    class OnCuda:
        is_cpu, is_meta, device = False, False, torch.device("cuda:0")

    with pytest.raises(TypeError, match="cannot move to cuda:0"):
        layer._apply(lambda tensor: OnCuda)  # as .cuda() does where there is one
    assert layer(torch.ones(64)).is_cpu


def test_settings_apply_to_forward_and_backward(layer, randn):
    x = randn(64).requires_grad_()
    with fastq4.options(isa="scalar"), fastq4.profile() as measured:
        layer(x).sum().backward()
        layer(x.detach())
    assert sum(kernel.calls for kernel in measured.kernels if "scalar" in kernel.name) == 3


def test_operators_reuse_the_layers_qtensor_so_gpu_uploads_stay_cached(layer):
    assert _operands.qtensor_from(*layer._weights.arguments) is layer.qtensor


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_float_arrays_as_weights(dtype, normal, randn):
    w, x = normal(5, 7).astype(dtype), randn(7)
    w.flags.writeable = False
    layer = Linear(w, w[:, 0])
    assert_near(layer(x), F.linear(x, *(torch.tensor(a).float() for a in (w, w[:, 0]))))
    assert np.shares_memory(layer.qtensor.data, w) == (dtype != "f8")
    assert not layer.bias.requires_grad
    assert Linear(torch.ones(5, 7).bfloat16()).qtensor.format == "bf16"


def test_the_weight_reads_as_a_float_tensor(layer, randn):
    w, values, x = layer.weight, dense(layer), randn(3, 64)
    with fastq4.profile() as measured:
        assert (w.shape, w.dtype, w.device.type) == ((21, 64), torch.float32, "cpu")
        assert torch.equal(F.linear(x, w.data, bias=layer.bias), layer(x))
    assert not [kernel for kernel in measured.kernels if "dequantize" in kernel.name]
    assert torch.equal(x @ w.T, x @ values.T) and torch.equal(torch.cat([w, w])[21:], values)
    assert w.tolist() == values.tolist() and repr(w) == repr(values)
    assert f"{w[1, 2]:.3f}" == f"{values[1, 2]:.3f}"
    for array in (w.numpy(), np.asarray(w), fastq4.dequantize(w), copy.deepcopy(w).numpy()):
        np.testing.assert_array_equal(array, values.numpy())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: setattr(layer.weight, "data", torch.ones(21, 64)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(21, 64))),
        lambda layer: torch.ones(21, 64, out=layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.data[:4].mul_(0),
        lambda layer: layer.weight.T.detach().zero_(),
        lambda layer: layer.weight.reshape(-1).fill_(1),
        lambda layer: layer.weight[0].__setitem__(0, 1),
        lambda layer: layer.weight.chunk(3)[1].copy_(layer.weight[:7]),
        lambda layer: [operator.imul(row, 0) for row in layer.weight],
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_refuses_changes(mode, change, layer):
    with mode(), pytest.raises(TypeError, match="frozen"):
        change(layer)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weights_arrays_are_read_only_and_its_copies_are_not(mode, layer):
    with mode():
        w, values = layer.weight, dense(layer)
        assert not (w.numpy().flags.writeable or np.asarray(w[1]).flags.writeable)
        for take in (
            torch.clone,
            Tensor.double,
            lambda t: t.T.contiguous(),
            lambda t: t.T.flatten(),
        ):
            assert torch.equal(take(w[2:]).neg_(), -take(values[2:]))


def test_a_gradient_passes_through_a_view_of_the_weight(layer, randn):
    x = randn(64).requires_grad_()
    (x @ layer.weight[2:].T).sum().backward()
    assert_near(x.grad, dense(layer)[2:].sum(0))


def jagged():
    return torch.nested.nested_tensor([torch.ones(3, 64), torch.ones(2, 64)], layout=torch.jagged)


W = fastq4.quantize(np.ones((8, 64)))
BAD_CALLS = [
    (lambda: Linear(fastq4.quantize(np.ones((2, 8, 64)))), ValueError, r"stack.*w\[e\]"),
    (lambda: Linear(W.T), TypeError, "w is a transposed QTensor"),
    (lambda: Linear(W.data), TypeError, "from_buffer"),
    (lambda: Linear(np.ones(8)), ValueError, "must be a matrix"),
    (lambda: Linear(W, torch.ones(7)), ValueError, r"bias has shape \(7,\), but w has 8 rows"),
    (lambda: Linear(W, True), ValueError, r"bias has shape \(\)"),
    (lambda: Linear(W, torch.ones(8, device="meta")), TypeError, "bias.*another device"),
    (lambda: Linear(W, precision="slow"), ValueError, "Linear: precision"),
    (lambda: Linear(W)(torch.ones(2, 63)), ValueError, r"\(2, 63\), but .* \(..., 64\)"),
    (lambda: Linear(W)(torch.tensor(1.0)), ValueError, r"shape \(\)"),
    (lambda: Linear(W)(torch.ones(64).long()), TypeError, "float tensor, not torch.int64"),
    (lambda: Linear(W)(jagged()), TypeError, "nested tensor; pad it"),
    (lambda: Linear(W)(np.ones(64)), TypeError, "float tensor, not ndarray"),
    (lambda: Linear(W)(torch.ones(64, device="meta")), TypeError, "on meta, but .* CPU tensors"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_swap_tensors_is_refused(layer):
    other = torch.ones(21, 64)
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(other, layer.weight)
    assert type(other) is Tensor and other.eq(1).all()


def test_freeing_weights_runs_no_python_code_that_could_swallow_ctrl_c(normal):
    tables = (_operands._qtensors._references, _operands.weights_by_id._references)
    weights = [Linear(fastq4.quantize(normal(5, 64)))._weights]
    keys = [next(reversed(table)) for table in tables]
    assert lines_run(weights.clear) == 0
    assert not any(key in table for key, table in zip(keys, tables, strict=True))


def test_without_pytorch_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "fastq4.torch")
    with pytest.raises(ImportError, match=r'pip install "fastq4\[torch\]"'):
        __import__("fastq4.torch")
