"""`torch.func` and the compilers use the weights that a float model would, or raise."""

import copy
import io

import pytest
import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fastq4.torch import quantize_

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script.*:DeprecationWarning", "ignore:.*get_attr"
)

X = torch.linspace(-1, 1, 96).reshape(3, 32)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 4, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh()) + x @ self.up.weight[:4].T


def quantized(format="q4_0"):
    model = Model()
    quantize_(model, format, precision="float32")
    return model


def as_floats(model):
    floats = Model()
    weights = {f"{name}.weight": layer.weight.clone() for name, layer in model.named_children()}
    floats.load_state_dict(weights | {"up.bias": model.up.bias})
    return floats


@pytest.fixture
def members():
    torch.manual_seed(0)
    torch.compiler.reset()
    return [quantized(format) for format in ("q4_0", "q4_0", "iq4_nl")]


def state_of(model):
    return dict(model.named_parameters()), dict(model.named_buffers())


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def exported(model, strict=False):
    return torch.export.export(model, (X,), strict=strict).module()


def outputs(call, state, wrap):
    return wrap(torch.vmap(call, (0, None)))(state, X)


def own_inputs(call, state, wrap):
    return wrap(torch.vmap(call))(state, X)


def nested(call, state, wrap):
    return wrap(torch.vmap(torch.vmap(call, (0, None)), (None, 0)))(state, X)


def backward(call, state, wrap):
    return torch.autograd.grad(outputs(call, state, wrap).square().sum(), state[0]["up.bias"])


def gradients(call, state, wrap):
    return outputs(func.grad(lambda state, x: call(state, x).square().sum(), 1), state, wrap)


def tangents(call, state, wrap):
    return outputs(lambda state, x: func.jvp(lambda x: call(state, x), (x,), (x,)), state, wrap)


def hessians(call, state, wrap):
    return own_inputs(func.hessian(lambda state, x: call(state, x).square().sum(), 1), state, wrap)


@pytest.mark.parametrize(
    ("transform", "wrap"),
    [
        (t, lambda f: f)
        for t in (outputs, own_inputs, nested, backward, gradients, tangents, hessians)
    ]
    + [pytest.param(t, compiled, marks=pytest.mark.slow) for t in (backward, gradients)],
)
def test_each_member_of_an_ensemble_uses_its_own_weights(transform, wrap, members):
    def result(models):
        base = copy.deepcopy(models[0]).to("meta")
        state = func.stack_module_state(models)
        return transform(lambda state, x: func.functional_call(base, state, x), state, wrap)

    assert_close(result(members), result([*map(as_floats, members)]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(compiled, marks=pytest.mark.slow)])
def test_functional_call_swaps_the_weights_on_each_call(wrap, members):
    expected = [member(X) for member in members]
    call = wrap(lambda state: func.functional_call(members[0], state, X))
    for index in (0, 1, 2, 0, 1):
        assert_close(call(state_of(members[index])), expected[index])
    assert torch.equal(members[0](X), expected[0])


def test_captured_buffers_follow_load_state_dict_but_a_pending_gradient_does_not(members):
    state, expected = state_of(members[0]), func.vjp(as_floats(members[0]).down, X.repeat(1, 2))[1]
    down_state = state_of(members[0].down)
    pending = func.vjp(
        lambda x: func.functional_call(members[2].down, down_state, x), X.repeat(1, 2)
    )
    old = members[0].down._weights  # keeps their id valid
    members[0].load_state_dict(members[1].state_dict())
    assert torch.equal(func.functional_call(members[2], state, X), members[1](X))
    assert_close(pending[1](X[:, :4]), expected(X[:, :4]))
    del old


def test_ids_that_name_no_suitable_weights_are_refused(members):
    layer, y = members[0].up, members[0](X)
    for weight_id, message in [
        (quantized().up.weight_id, "names no weights in this process"),
        (members[1].down.weight_id, r"names \(4, 64\) weights, but the layer has \(64, 32\)"),
        (members[1].up.weight_id.float(), "must be an int64 scalar"),
        (members[1].up.weight_id.to("meta"), "on the meta device"),
    ]:
        call = lambda weight_id: func.functional_call(layer, {"weight_id": weight_id}, X)  # noqa: E731
        for function, argument in ((call, weight_id), (torch.vmap(call), weight_id[None])):
            with pytest.raises(ValueError, match=message):
                function(argument)
    assert torch.equal(members[0](X), y)


def test_a_shallow_copy_and_a_converted_layer_have_valid_ids(members):
    layer, y = members[0].down, members[0].down(X.repeat(1, 2))
    copy.copy(layer).load_state_dict(members[1].down.state_dict())
    layer.type(torch.float64).float().share_memory()
    assert torch.equal(func.functional_call(members[1].down, state_of(layer), X.repeat(1, 2)), y)


@pytest.mark.parametrize(
    "trace",
    [
        exported,
        pytest.param(lambda model: exported(model, strict=True), marks=pytest.mark.slow),
        lambda model: make_fx(model)(X),
        lambda model: torch.no_grad()(make_fx(model, pre_dispatch=True))(X),
    ],
)
def test_a_graph_of_constants_raises_once_the_layer_has_other_weights(trace, members):
    graph = trace(members[0])
    assert_close(graph(X + 1), members[0](X + 1))
    members[0].load_state_dict(members[1].state_dict())
    with pytest.raises(RuntimeError, match="not those that were traced; export it again"):
        graph(X)


def test_a_layer_can_be_exported_twice_and_a_saved_program_is_independent(members):
    y, file = members[0](X), io.BytesIO()
    exported(members[0])
    torch.export.save(torch.export.export(members[0], (X,), strict=False), file)
    members[0].load_state_dict(members[1].state_dict())
    file.seek(0)
    assert_close(torch.export.load(file).module()(X), y)


@pytest.mark.slow
def test_a_compiled_model_follows_quantize_(members):
    model = Model()
    function = compiled(model)
    before = function(X)
    quantize_(model, precision="float32")
    assert_close(function(X), model(X))
    assert not torch.allclose(function(X), before)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.grad(lambda x: f(x).square().sum()),
        lambda f: lambda x: func.jvp(f, (x,), (x,)),
        lambda f: lambda x: torch.vmap(lambda x: f(x))(torch.stack([x, x.square()])),
    ],
    ids=["grad", "jvp", "vmap"],
)
@pytest.mark.parametrize("graph", ["export", pytest.param("compile", marks=pytest.mark.slow)])
def test_transforms_work_inside_graphs(graph, transform, members):
    model = members[0]
    function = transform(exported(model)) if graph == "export" else compiled(transform(model))
    assert_close(function(X), transform(as_floats(model))(X), atol=1e-4, rtol=1e-4)
