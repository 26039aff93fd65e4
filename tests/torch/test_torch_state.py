"""Saving, loading and copying `fastq4.torch.Linear`."""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fastq4
from fastq4.testing import weights_like
from fastq4.torch import Linear, quantize_
from support import TESTS

STORED = TESTS / "data"
X = torch.linspace(-1, 1, 256)


@pytest.fixture
def make(normal):
    def make(format="q4_0", layout=lambda w: w, rows=21, **options):
        w = (fastq4.quantize if options else weights_like)(normal(rows, 256), format, **options)
        return nn.Sequential(Linear(layout(w), normal(rows)))

    return make


def through_torch_save(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def test_a_state_dict_holds_the_standard_bytes_and_loads_into_any_layout(format, layout, make):
    source = make(format, layout)
    state = source.state_dict()
    np.testing.assert_array_equal(state["0.weight_data"].numpy(), source[0].qtensor.data)
    for target, stored in (
        (make(format), through_torch_save(state)),
        (make(format, fastq4.QTensor.pack), safetensors.torch.load(safetensors.torch.save(state))),
    ):
        was_packed = target[0].qtensor.is_packed
        target.load_state_dict(stored)
        for tensor in stored.values():
            tensor.zero_()
        assert torch.equal(target(X), source(X)) and target[0].qtensor.is_packed == was_packed


def test_nvfp4_weights_with_and_without_a_factor_load_into_each_other(layout, normal):
    scaled, plain = (fastq4.quantize(normal(21, 256) * size, "nvfp4") for size in (0.01, 1))
    assert scaled.scales is not None and plain.scales is None
    layer = Linear(layout(plain))
    for w in (scaled, plain):
        layer.load_state_dict(through_torch_save(Linear(w).state_dict()))
        np.testing.assert_array_equal(layer(X), fastq4.q4_matvec(w, X))


@pytest.mark.parametrize("format", ["q4_0", "affine4", "i2_s"])
def test_copies_and_pickles(format, layout, make):
    model = make(format, layout)
    y = model(X)
    for duplicate in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        through_torch_save(model, weights_only=False),
    ):
        assert repr(duplicate) == repr(model) and torch.equal(duplicate(X), y)
        duplicate.load_state_dict(make(format).state_dict())
        assert not torch.equal(duplicate(X), y) and torch.equal(model(X), y)
    assert b"fastq4.torch._" not in pickle.dumps(model) and b"weight_id" not in pickle.dumps(model)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_a_mapped_file_is_used_in_place_and_never_written(offset, assign, make, tmp_path):
    source, other, path = make(), make(), tmp_path / "model.gguf"
    w = source[0].qtensor
    if offset:
        path.write_bytes(b"\0" + w.data.tobytes())
        mapped = fastq4.QTensor.from_buffer(np.memmap(path, mode="r")[1:], "q4_0", w.shape)
    else:
        fastq4.save(path, {"w": w})
        mapped = fastq4.load(path)["w"]
    before, model = path.read_bytes(), nn.Sequential(Linear(mapped, source[0].bias.data))
    assert model[0]._weights.arguments[0].data_ptr() == mapped.data.ctypes.data
    for tensor in (model.state_dict(keep_vars=True)["0.weight_data"], *model.buffers()):
        tensor.zero_()
    assert torch.equal(model(X.clone().requires_grad_()), source(X))
    model.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(model(X), other(X)) and path.read_bytes() == before


def test_loading_between_forward_and_backward_keeps_the_gradient_right(make):
    model, x = make(), X.clone().requires_grad_()
    y, expected = model(x).sum(), model[0].weight.sum(0)
    model.load_state_dict(make().state_dict())
    y.backward()
    torch.testing.assert_close(x.grad, expected)


def with_header(state, **changes):
    header = json.loads(state["0.weight_header"].numpy().tobytes()) | changes
    return state | {"0.weight_header": torch.tensor(list(json.dumps(header).encode())).byte()}


def without(state, key):
    return {name: value for name, value in state.items() if name != key}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda s: with_header(s, format="iq4_nl"), "has iq4_nl of .* the layer has q4_0"),
        (lambda s: with_header(s, shape=[42, 128]), r"\(42, 128\), but .* \(21, 256\)"),
        (lambda s: with_header(s, version=3), "version 3.*upgrade fastq4"),
        (lambda s: s | {"0.weight_header": s["0.weight_header"][:9]}, "header is missing or dam"),
        (lambda s: without(s, "0.weight_header"), "header is missing"),
        (lambda s: without(s, "0.weight_data"), "q4_0 needs data"),
        (lambda s: s | {"0.weight_data": s["0.weight_data"][1:]}, "2880 bytes.*has 3024"),
        (lambda s: {k: v.half() for k, v in s.items()}, "uint8 tensor, not torch.float16"),
        (lambda s: {k: v.to("meta") for k, v in s.items()}, "on the meta device"),
        (lambda s: s | {"0.bias": torch.ones(3)}, "size mismatch for 0.bias"),
        (lambda s: nn.Sequential(nn.Linear(256, 21)).state_dict(), "before quantize_"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_and_the_layer_kept(
    corrupt, message, strict, make
):
    model = make()
    y = model(X)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(corrupt(make().state_dict()), strict=strict)
    assert torch.equal(model(X), y)


def test_another_group_size_is_refused(make):
    with pytest.raises(RuntimeError, match=r"groups of 32.*groups of 64"):
        make("affine4").load_state_dict(make("affine4", group_size=32).state_dict())


def test_a_partial_state_dict_leaves_the_weights(make):
    model = make()
    w = model[0].qtensor
    keys = model.load_state_dict({"0.bias": torch.ones(21), "0.x": X}, strict=False)
    assert keys == (["0.weight_header", "0.weight_data"], ["0.x"])
    assert model[0].qtensor is w and model[0].bias.eq(1).all()


@pytest.mark.parametrize("format", ["q4_0", "affine4", "i2_s"])
def test_functional_call_takes_parameters_or_a_whole_state_dict(format, make):
    model, other = make(format), make(format)
    y, state = model(X), other.state_dict()
    assert torch.equal(torch.func.functional_call(model, state, X), other(X))
    with pytest.raises(ValueError, match="header is missing"):
        torch.func.functional_call(model, {"0.weight_data": state["0.weight_data"]}, X)
    with pytest.raises(TypeError, match=r"give it named_parameters\(\) and named_buffers"):
        torch.vmap(lambda x: torch.func.functional_call(model, state, x))(X[None])
    shifted = torch.func.functional_call(model, {"0.bias": model[0].bias + 1}, X)
    torch.testing.assert_close(shifted, y + 1)
    assert torch.equal(model(X), y)


@pytest.mark.parametrize(("assign", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_weight_dtype_follows_an_assigned_bias(assign, dtype, make):
    model = make()
    model.load_state_dict(make().bfloat16().state_dict(), assign=assign)
    assert model[0].weight.dtype == model[0].bias.dtype == dtype


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.distributed is", "ignore:TypedStorage")
def test_distributed_checkpoints(make, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    source, target = make(), make()
    checkpoint.save(get_model_state_dict(source), checkpoint_id=tmp_path)
    state = get_model_state_dict(target)
    checkpoint.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(target, state)
    assert torch.equal(target(X), source(X))


def test_version_1_still_opens():
    """The file was written by the first release, and must never be made again."""
    state = safetensors.torch.load_file(STORED / "state-dict-v1.safetensors")
    formats = ("q4_0", "affine4", "i2_s")
    expected = {format: state.pop(f"expected.{format}") for format in formats}
    model = nn.ModuleDict({format: nn.Linear(128, 2, device="meta") for format in formats})
    for format in formats:
        assert quantize_(model[format], format, precision="float32") == {}
    model.load_state_dict(state, assign=True)
    for format in formats:
        torch.testing.assert_close(model[format](torch.eye(128)), expected[format])


def test_a_pickled_layer_of_version_1_still_opens():
    layer, values = pickle.loads((STORED / "linear-v1.pickle").read_bytes())
    assert type(layer) is Linear and layer.precision == "float32" and layer.qtensor.is_packed
    torch.testing.assert_close(layer(torch.eye(32)), torch.tensor(values))


def test_a_pickled_model_of_version_1_still_opens():
    """The first release wrote this file. Never regenerate it."""
    model, weight, function, values = pickle.loads((STORED / "model-v1.pickle").read_bytes())
    assert function is quantize_ and torch.equal(model[0].weight, weight)
    torch.testing.assert_close(model(torch.eye(32)), torch.tensor(values))


def test_the_operators_take_what_programs_exported_by_version_1_pass():
    w, ops = fastq4.quantize(X.reshape(8, 32)), torch.ops.fastq4
    layout = '{"version": 1, "format": "q4_0", "shape": [8, 32]}'
    weights = {"data": torch.tensor(w.data), "scales": None, "biases": None, "layout": layout}
    values = torch.from_numpy(fastq4.dequantize(w))
    assert torch.equal(ops.dequantize(**weights), values)
    torch.testing.assert_close(ops.vecmat(a=torch.eye(8), **weights), values)
    y = ops.matvec(x=torch.eye(32), **weights, precision="float32")
    torch.testing.assert_close(y, values.T)
