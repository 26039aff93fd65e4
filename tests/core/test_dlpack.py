"""Other libraries' tensors, through DLPack, as weights and activations."""

import ctypes
import pickle

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fastq4
from fastq4 import QTensor
from fastq4._core.arrays import as_array
from fastq4.torch import Linear


class Minimal:
    """The oldest kind of producer: it takes no options, and does not report its device."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class ReadOnly(Minimal):
    """Only the versioned protocol can say read-only, so such a producer refuses the other."""

    def __dlpack__(self, **options):
        if not options.get("max_version"):
            raise BufferError("read-only")
        capsule = self.tensor.__dlpack__(**options)
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))
        ctypes.c_uint64.from_address(address(capsule, b"dltensor_versioned") + 24).value |= 1
        return capsule


def from_mlx(tensor):
    mx = pytest.importorskip("mlx.core")
    return mx.array(tensor.float().numpy()).astype(getattr(mx, str(tensor.dtype).split(".")[1]))


PRODUCERS = {
    "tensor": lambda tensor: tensor,
    "parameter": torch.nn.Parameter,
    "result with a gradient": lambda tensor: tensor.requires_grad_() * 1,
    "lazily negated": lambda tensor: torch._neg_view(-tensor),
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "minimal": Minimal,
    "mlx": from_mlx,
}
if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
    PRODUCERS["read-only"] = ReadOnly
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("producer", PRODUCERS.values(), ids=PRODUCERS)
def test_a_tensor_gives_what_an_array_gives(producer, dtype, rng):
    values, x = (rng.integers(-8, 8, shape).astype("f4") / 4 for shape in ((64, 64), (3, 64)))
    if producer is PRODUCERS["transposed"]:
        values = np.asfortranarray(values)  # such weights are summed in another order
    w = fastq4.quantize(values)
    compiled = fastq4.compile(lambda w, x: fastq4.add(fastq4.q4_matvec(w, x), x))
    for operation in (
        fastq4.q4_matvec,
        compiled,
        lambda values, x: fastq4.compile(lambda: fastq4.q4_matvec(values, x))(),
        lambda values, x: fastq4.q4_vecmat(x, values),
        lambda values, x: fastq4.matmul_transb(x, values),
        lambda values, x: fastq4.q4_matvec_pair(w, values, x),
        lambda values, x: fastq4.multi_layer_ffn([(values, w, values)], x),
        lambda values, x: fastq4.causal_attention(x, values, values),
        lambda values, x: fastq4.quantize(values).data,
        lambda values, x: fastq4.quantize_q8(x),
        lambda values, x: fastq4.dequantize(values, [5, 1]),
        lambda values, x: w @ values,
    ):
        tensors = (producer(torch.tensor(array, dtype=dtype)) for array in (values, x))
        np.testing.assert_equal(operation(*tensors), operation(values, x))


def test_a_tensor_on_the_left_of_at(normal):
    w, x = fastq4.quantize(normal(32, 64)), torch.from_numpy(normal(3, 64)).bfloat16()
    np.testing.assert_array_equal(x @ w.T, x.float().numpy() @ w.T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["minimal", *PRODUCERS.keys() & {"read-only"}])
def test_weights_are_viewed_and_kept_alive(name, dtype):
    tensor = torch.full((64, 1024), 2, dtype=dtype)
    format = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}[dtype]
    w = QTensor.from_buffer(PRODUCERS[name](tensor), format, tensor.shape)
    assert w.data.ctypes.data == tensor.data_ptr()
    assert name != "read-only" or not w.data.flags.writeable
    memory = StorageWeakRef(tensor.untyped_storage())
    del tensor
    assert not memory.expired() and (w @ np.ones(1024) == 2048).all()
    del w
    assert memory.expired()


def unpickled_over(tensor):
    w = fastq4.quantize(tensor, "f32")
    header = pickle.dumps(w, protocol=5, buffer_callback=lambda buffer: None)
    return pickle.loads(header, buffers=[tensor])


@pytest.mark.parametrize(
    "keep",
    [
        lambda tensor: QTensor.from_buffer(tensor, "f32", tensor.shape),
        lambda tensor: Linear(torch.nn.Parameter(tensor)).qtensor,
        unpickled_over,
    ],
)
def test_weights_are_copied_from_a_tensor_whose_memory_may_move(keep):
    tensor = torch.ones(32, 32)
    w = keep(tensor)
    assert not np.shares_memory(w.data, as_array("test", "tensor", tensor))
    tensor.share_memory_().zero_()
    assert (fastq4.dequantize(w) == 1).all()


def layer_of(w, norm):
    matrices = dict.fromkeys(("q", "k", "v", "o", "gate", "up", "down"), w)
    return fastq4.Layer(**matrices, attn_norm=norm, heads=1, kv_heads=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "view", [lambda t: t[:32, :32].contiguous(), lambda t: t[1:, 1:], lambda t: t[1:, 1:].T]
)
def test_captured_tensors_and_a_layers_are_viewed_afresh(view, dtype, normal):
    w, norm = (torch.from_numpy(normal(*shape)).to(dtype) for shape in ((33, 33), (32,)))
    w, x, ids = view(w), normal(2, 32), torch.tensor([3, 1])
    layer = layer_of(w, norm)

    def product(x):
        return fastq4.q4_matvec(w, fastq4.rms_norm(x, norm)) + fastq4.dequantize(w, ids)

    compiled = fastq4.compile(lambda x: (product(x), fastq4.full_layer(layer, x)))
    compiled(x)
    for tensor in (w, norm, ids):
        tensor.share_memory_().mul_(2)
    expected = fastq4.full_layer(layer_of(w, norm), x)
    np.testing.assert_equal(compiled(x), (product(x), expected))
    np.testing.assert_equal(fastq4.full_layer(layer, x), expected)
    norm.data = torch.ones(64)
    with pytest.raises(ValueError, match="captured tensor whose shape, type or strides have"):
        compiled(x)


def test_an_out_that_overlaps_a_layers_tensor_is_seen():
    w = torch.ones(32, 32)
    with pytest.raises(ValueError, match="out overlaps"):
        fastq4.full_layer(layer_of(w, None), np.ones(32), out=w.numpy()[0])


def test_a_list_of_tensors_that_numpy_cannot_join_says_what_to_do():
    with pytest.raises(TypeError, match=r"x cannot be read.*join its tensors with torch\.stack"):
        fastq4.q4_matvec(np.ones((2, 32)), list(torch.ones(3, 32).bfloat16()))


def test_affine_arrays_and_indices_from_tensors(normal):
    w = fastq4.quantize(torch.from_numpy(normal(8, 128)).bfloat16(), "affine4")
    scales, biases = (torch.from_numpy(a).view(torch.bfloat16) for a in (w.scales, w.biases))
    view = QTensor.from_affine(torch.from_numpy(w.data).view(torch.uint32), scales, biases)
    for plane in ("data", "scales", "biases"):
        assert not np.shares_memory(getattr(view, plane), getattr(w, plane))
    rows = fastq4.dequantize(view, torch.tensor([7, 0]))
    np.testing.assert_array_equal(rows, fastq4.dequantize(w)[[7, 0]])


def test_empty_and_zero_dimensional_tensors(normal):
    w = fastq4.quantize(normal(5, 32))
    assert fastq4.q4_matvec(w, torch.empty(0, 32, dtype=torch.bfloat16)).shape == (0, 5)
    assert fastq4.add(torch.tensor(2, dtype=torch.bfloat16), [1.0]) == [3]


class Unified(bytearray):
    """A double of an MLX array on a Mac: it says Metal, has a buffer, and can export to the CPU."""

    def __dlpack_device__(self):
        return 8, 0

    def __dlpack__(self, **options):
        assert options["dl_device"] == (1, 0)
        return np.frombuffer(self, "f4").__dlpack__()


def test_unified_memory_is_read_in_place():
    tensor = Unified(np.arange(4, dtype="f4").tobytes())
    assert np.shares_memory(as_array("test", "x", tensor), np.frombuffer(tensor, "f4"))


def test_unified_memory_that_is_not_exported_says_what_to_call():
    class Refusing(Unified):
        def __dlpack__(self, **options):
            raise BufferError("only to Metal")

    with pytest.raises(TypeError, match=r"scale: x .*only to Metal.*pass numpy\.array\("):
        fastq4.scale(Refusing(4), 2)


class Elsewhere(Minimal):
    def __dlpack_device__(self):
        return self.tensor, 0


class NoCapsule:
    def __dlpack__(self, **_):
        return 1


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(32, 32, device="meta"), r"another device \(meta\); move it to the CPU"),
        (Elsewhere(2), r"another device \(DLPack type 2\)"),
        (Elsewhere(8), "another device"),
        (torch.ones(32, 32).to_sparse(), "layout"),
        (torch.ones(32, 32).to(torch.float8_e4m3fn), "(dtype|float8)"),
        (torch._efficientzerotensor((32, 32)), "no memory of its own"),
        (NoCapsule(), "returned a int"),
    ],
    ids=["meta", "cuda", "mps", "sparse", "float8", "no memory", "no capsule"],
)
def test_what_cannot_be_read_is_refused_by_name(tensor, message):
    w = fastq4.quantize(np.ones((32, 32)))
    for name, call in (
        ("q4_matvec: x", lambda: fastq4.q4_matvec(w, tensor)),
        ("q4_matvec: w", lambda: fastq4.q4_matvec(tensor, np.ones(32))),
        ("quantize: w", lambda: fastq4.quantize(tensor)),
        ("from_buffer: data", lambda: QTensor.from_buffer(tensor, "f32", (32, 32))),
        ("an argument", lambda: fastq4.compile(lambda x: w @ x)(tensor)),
    ):
        with pytest.raises(TypeError, match=f"{name} cannot be read as an array.*{message}"):
            call()


def test_a_tensor_is_written_through_its_view_and_overlaps_are_seen(normal):
    w, x, out = fastq4.quantize(normal(32, 32)), torch.ones(32), torch.zeros(32)
    with pytest.raises(TypeError, match=r"not Tensor; pass a view of it, such as out.numpy\(\)"):
        fastq4.q4_matvec(w, x, out=out)
    fastq4.q4_matvec(w, x, out=out.numpy())
    np.testing.assert_array_equal(out.numpy(), w @ x)
    with pytest.raises(ValueError, match="out overlaps x"):
        fastq4.q4_matvec(w, x, out=x.numpy())
