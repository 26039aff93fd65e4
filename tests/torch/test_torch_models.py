"""`quantize_` on whole models, and the examples."""

import copy
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import fastq4
from fastq4.torch import Linear, quantize_
from support import ROOT
from support.counting import lines_run


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def quantize_with_reference(model, **options):
    """Quantizes `model`. Returns the report, and a float copy with the same rounded weights."""
    reference = copy.deepcopy(model)
    left = quantize_(model, precision="float32", **options)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            reference.get_submodule(name).weight.data = layer.weight.clone()
    return left, reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_single_layer_is_quantized_in_place_and_keeps_its_hooks(dtype, writable_format):
    layer, seen = nn.Linear(256, 5, dtype=dtype).eval(), []
    layer.register_forward_hook(lambda module, inputs, y: seen.append(y))
    w, bias = fastq4.quantize(layer.weight, writable_format), layer.bias
    assert quantize_(layer, writable_format.upper()) == {}
    assert type(layer) is Linear and not layer.training and layer.weight.dtype == dtype
    assert layer.qtensor.is_packed and layer.qtensor.data.tobytes() == w.data.tobytes()
    assert [id(parameter) for parameter in layer.parameters()] == [id(bias)]
    assert layer(torch.ones(256, dtype=dtype)) is seen[0]


def test_it_reports_each_unquantized_layer_with_the_reason():
    class Scaled(nn.Linear):
        pass

    model = nn.ModuleDict({name: nn.Linear(64, 8) for name in ("plain", "head", "patched", "tied")})
    model.update(
        {
            "narrow": nn.Linear(40, 8),
            "complex": nn.Linear(64, 8, dtype=torch.complex64),
            "subclass": Scaled(64, 8),
            "pruned": prune.identity(nn.Linear(64, 8), "weight"),
            "normed": parametrizations.weight_norm(nn.Linear(64, 8)),
            "attention": nn.MultiheadAttention(64, 2),
            "embedding": nn.Embedding(8, 64),
            "convolution": nn.Conv1d(8, 8, 3),
            "lazy": nn.LazyBatchNorm1d(),
            "experts": nn.ParameterDict({"up": torch.ones(2, 8, 64), "token": torch.ones(1, 1, 8)}),
            "done": Linear(fastq4.quantize(torch.ones(8, 64))),
            "block": nn.ModuleDict({"adapter_a": nn.Sequential(nn.Linear(64, 8))}),
        }
    )
    model.patched.forward = model.patched.forward
    model.tied.weight = model.embedding.weight
    assert quantize_(model, skip=["head", "adapter_*"]) == {
        "head": "skip names it",
        "patched": "its forward was replaced",
        "tied": "its weight is tied to embedding.weight",
        "narrow": "it has 40 input features, but q4_0 needs a multiple of 32",
        "complex": "its weight is torch.complex64",
        "subclass": "it is a Scaled, which may do more than torch.nn.Linear",
        "pruned": "its weight is not a plain parameter",
        "normed": "it is a ParametrizedLinear, which may do more than torch.nn.Linear",
        "attention": "it is a MultiheadAttention, not a torch.nn.Linear, and keeps in_proj_weight",
        "experts": "it is a ParameterDict, not a torch.nn.Linear, and keeps up",
        "attention.out_proj": "MultiheadAttention reads its weight and never calls it",
        "done": "it is already quantized",
        "block.adapter_a.0": "skip names it",
    }
    assert [n for n, m in model.named_modules() if isinstance(m, Linear)] == ["plain", "done"]


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("1", ["a.1.up", "a.1.down", "b.1"]),
        ("1*", ["a.1.up", "a.1.down", "a.10.up", "b.1"]),
        ("*.1.up", ["a.1.up"]),
        ("*p", ["a.1.up", "a.10.up"]),
        ("a.*.up", ["a.1.up", "a.10.up"]),
        ("[b].?", ["b.1"]),
        ("*.down", ["a.1.down"]),
    ],
)
def test_skip_patterns(pattern, skipped):
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(32, 1, device="meta") for name in names})

    a = nn.ModuleDict({"1": layers("up", "down"), "10": layers("up")})
    assert list(quantize_(nn.ModuleDict({"a": a, "b": layers("1", "21")}), skip=pattern)) == skipped


@pytest.mark.parametrize("pattern", ["{}.keep", "*.{}.keep", "{}.k*"])
def test_ten_times_the_layers_and_names_cost_ten_times_as_much(pattern):
    def cost(count):
        names = ("keep", "own", "tied")
        blocks = [nn.ModuleDict({name: nn.Linear(32, 1) for name in names}) for _ in range(count)]
        for block in blocks:
            block.tied.weight = blocks[0].keep.weight
        skip = [pattern.format(f"{count}x{number}") for number in range(count)]
        model = nn.ModuleDict({f"{count}x{number}": block for number, block in enumerate(blocks)})
        return lines_run(lambda: quantize_(nn.Sequential(model), skip=skip))

    cost(1)  # runs the lazy imports
    assert cost(50) < 11 * cost(5)


def test_shared_layers_and_weights_are_quantized_once():
    first, second, third = (nn.Linear(64, 64) for _ in range(3))
    second.weight, third.weight = first.weight, nn.Parameter(first.weight.data)
    model = nn.Sequential(first, second, first, third)
    assert quantize_(copy.deepcopy(model), skip="1")["0"] == "its weight is tied to 1.weight"
    assert quantize_(model, "affine4", group_size=32, pack=False) == {}
    for layers in (model, copy.deepcopy(model)):
        (w,) = {layer.qtensor for layer in layers}
        assert repr(w) == "QTensor(affine4, shape=(64, 64), group_size=32)"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "in layer '1', row 2 of w holds NaN; nothing was changed"),
        ({"format": "q3"}, ValueError, "unknown format 'q3'"),
        ({"group_size": 32}, ValueError, "group_size is for the affine formats"),
        ({"precision": "slow"}, ValueError, "precision must be"),
        ({"skip": "lm_head"}, ValueError, "skip has 'lm_head', but no module has such a name"),
        ({"skip": [nn.Linear]}, TypeError, "skip must hold names"),
        ({"skip": None}, TypeError, "skip must be a name or a list of names, not None"),
    ],
)
def test_a_failure_changes_nothing(options, error, message):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    model[1].weight.data[2, 0] = torch.nan
    with pytest.raises(error, match=f"quantize_: {message}"):
        quantize_(model, **options)
    assert all(type(layer) is nn.Linear for layer in model) and len([*model.parameters()]) == 4


def test_transformer_encoder_calls_the_quantized_layers_instead_of_its_fused_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 96, batch_first=True), 1).eval()
    left, reference = quantize_with_reference(model)
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), fastq4.profile() as measured:
        y = model(x, src_key_padding_mask=padding)
    assert list(left) == ["layers.0.self_attn", "layers.0.self_attn.out_proj"]
    assert sum(kernel.calls for kernel in measured.kernels if "matvec" in kernel.name) == 2
    assert_close(y, reference(x, src_key_padding_mask=padding))


def test_multihead_attention_works_with_a_manually_quantized_projection():
    attention, x = nn.MultiheadAttention(64, 2).eval(), torch.randn(5, 64)
    w = fastq4.quantize(attention.out_proj.weight)
    attention.out_proj.weight.data = torch.from_numpy(fastq4.dequantize(w))
    expected = attention(x, x, x)
    attention.out_proj = Linear(w, attention.out_proj.bias)
    assert_close(attention(x, x, x), expected)


def tiny_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def tiny_t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=64, d_kv=32, d_ff=96, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny_llama, tiny_t5])
def test_transformers_models_keep_their_logits_and_gradients(make):
    model, tokens = make(), torch.randint(50, (2, 6))
    left, reference = quantize_with_reference(model)
    assert list(left) == ["lm_head"] and "tied" in left["lm_head"]
    results = []
    for each in (model, reference):
        output = each(input_ids=tokens, labels=tokens)
        results.append((output.logits, torch.autograd.grad(output.loss, each.lm_head.weight)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_save_pretrained_wrote_loads_as_the_docs_say(dtype, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(tiny_llama().config, dtype=dtype).eval()
    tokens = torch.randint(50, (2, 6))
    quantize_(model)
    model.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_config(config).eval()
    quantize_(again)
    safetensors.torch.load_model(again, tmp_path / "model.safetensors")
    assert torch.equal(again(tokens).logits, model(tokens).logits)


def run_script(*command, cwd):
    done = subprocess.run([sys.executable, *command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.download
@pytest.mark.scripts
@pytest.mark.thorough
def test_the_generation_example(tmp_path):
    assert "Paris" in run_script(ROOT / "examples" / "torch_generate.py", cwd=tmp_path)


@pytest.mark.download
@pytest.mark.scripts
@pytest.mark.thorough
def test_the_lora_example(tmp_path):
    printed = run_script(ROOT / "examples" / "torch_lora.py", cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert len(losses) > 3 and losses[-1] < losses[0] / 2
