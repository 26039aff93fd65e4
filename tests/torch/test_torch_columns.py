"""`Linear` with weights that have a column order and input scales."""

import io
import pickle

import pytest
import torch

import fastq4
from fastq4.torch import Linear
from support.columns import with_columns


@pytest.fixture
def layers(normal, layout):
    """Two layers of the same shape, with different orders."""
    stored = fastq4.quantize(normal(20, 64), "affine4")
    tensors = (layout(with_columns(stored, 50, seed=seed)) for seed in (1, 2))
    return [Linear(w, precision="float32") for w in tensors]


def test_forward_and_backward(layers):
    layer, x = layers[0], torch.linspace(-1, 1, 100).reshape(2, 50).requires_grad_()
    values = torch.from_numpy(fastq4.dequantize(layer.qtensor))
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight + 0, values)
    torch.testing.assert_close(layer(x), x @ values.T)
    torch.testing.assert_close(x.grad, values.sum(0).expand(2, 50))


def test_the_columns_are_stored_with_the_weights(layers):
    (first, second), x = layers, torch.linspace(-1, 1, 50)
    assert not torch.allclose(first(x), second(x))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [a.clone() if torch.is_tensor(a) else a for a in first._weights.arguments]
    exported = torch.ops.fastq4.matvec(x, *copies, "float32")
    for y in (second(x), pickle.loads(pickle.dumps(first))(x), exported):
        assert torch.equal(y, first(x))
