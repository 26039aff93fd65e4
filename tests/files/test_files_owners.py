"""SmolLM2, quantized and saved by each library, has that library's values and still answers.

They all round to nearest, which needs no calibration. `.ci/full` installs them.
"""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fastq4
from fastq4 import llm
from fastq4._cli import main
from fastq4.llm._sources import locate

pytestmark = [pytest.mark.owners, pytest.mark.filterwarnings("ignore")]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECTIONS = 30 * 7
COMPARED = re.compile(r"embed_tokens|layers\.(0|3|29)\.")  # the owners decode slowly


@pytest.fixture(scope="module")
def source():
    return Path(locate(SMOLLM2))


def float_model(source, dtype=torch.bfloat16, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **keywords)


def layers_with(suffix, tensors):
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


@pytest.fixture
def check(source, capsys):
    """Compares layers with `values_of(name)`, and asks the model a question."""

    def check(folder, names, values_of, formats, answers=True):
        model = fastq4.load(folder)
        assert len(names) >= PROJECTIONS
        assert {model[f"{name}.weight"].format for name in names} == set(formats.split())
        for name in filter(COMPARED.search, names):
            values = fastq4.dequantize(model[f"{name}.weight"])
            np.testing.assert_array_equal(values, np.asarray(values_of(name)), name)

        for file in source.glob("*token*"):
            shutil.copyfile(file, folder / file.name)
        capsys.readouterr()
        assert main(["generate", str(folder), "What is the capital of France?", "-n", "20"]) == 0
        answer = capsys.readouterr().out
        assert "Paris" in answer or not answers
        shutil.rmtree(folder)

    return check


@pytest.mark.parametrize(
    ("mode", "bits"),
    [*(("affine", bits) for bits in (2, 3, 5, 6)), ("mxfp4", 4), ("nvfp4", 4), ("mxfp8", 8)],
)
def test_mlx(mode, bits, source, check, tmp_path):
    import mlx.core as mx
    import mlx_lm

    folder = tmp_path / "model"
    mlx_lm.convert(str(source), folder, quantize=True, q_mode=mode, q_bits=bits)

    model, tokens = mlx_lm.load(folder)[0], [504, 3575]
    model.set_dtype(mx.float32)
    logits = llm.load(folder, precision="float32").forward(tokens)
    np.testing.assert_allclose(logits, model(mx.array([tokens]))[0, -1], atol=0.01)
    layers = {name: layer for name, layer in model.named_modules() if "scales" in layer}

    def values_of(name):
        layer = layers[name]
        planes = [layer[key] for key in ("scales", "biases") if layer.get(key) is not None]
        sizes = {"group_size": layer.group_size, "bits": bits, "dtype": mx.float32}
        return mx.dequantize(layer.weight, *planes, mode=mode, **sizes)

    # Little is left of so small a model with 3 bits or fewer, or with an embedding in mxfp4.
    answers = bits > 3 and mode != "mxfp4"
    check(folder, layers, values_of, f"affine{bits}" if mode == "affine" else mode, answers)


@pytest.mark.parametrize(("format", "nested"), [("nf4", True), ("fp4", False)])
def test_bitsandbytes(format, nested, source, check, tmp_path):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=format, bnb_4bit_use_double_quant=nested
    )
    float_model(source, quantization_config=settings, device_map="cpu").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")

    def values_of(name):
        parts = {key: part for key, part in tensors.items() if key.startswith(f"{name}.weight.")}
        state = QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32
        return dequantize_4bit(tensors[f"{name}.weight"], state)

    check(tmp_path, layers_with(".weight.absmax", tensors), values_of, format)


@pytest.mark.parametrize(
    ("preset", "group_size", "format"),
    [
        ("W4A16", 32, "affine4"),
        ("W4A16_ASYM", 64, "affine4"),
        ("W8A16", 64, "affine8"),
        ("W8A8", None, "affine8"),
        ("NVFP4A16", None, "nvfp4"),
        ("MXFP4A16", None, "mxfp4"),
        ("MXFP8A16", None, "mxfp8"),
    ],
)
def test_compressed_tensors(preset, group_size, format, source, check, tmp_path):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = float_model(source), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group_size or scheme.weights.group_size
    settings = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    expected = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        w, divisor = layer.weight.data, None
        if format == "nvfp4":
            layer.weight_global_scale.data = divisor = generate_gparam(w.min(), w.max())
        groups = w.unflatten(1, (layer.weight_scale.shape[1], -1))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, divisor)
        layer.weight_scale.data = scale = scale.to(layer.weight_scale.dtype)
        layer.weight_zero_point.data = zero
        expected[name] = None
        if COMPARED.search(name):
            codes = quantization.quantize(w, scale, zero, scheme.weights, global_scale=divisor)
            expected[name] = quantization.dequantize(
                codes.float(), scale.float(), zero, scheme.weights, global_scale=divisor
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    check(tmp_path, expected, expected.get, format)


def values_by_auto_round(layer_class, tensors, name, bits, group_size):
    """Multiplies the identity by auto-round's own PyTorch layer, in float32."""
    parts = {k.rpartition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{name}.")}
    rows, cols = parts["scales"].shape[1], len(parts["qweight"]) * 32 // bits
    # It needs a g_idx for a short last group, and with one it can have at most `cols` outputs.
    count = rows // 192
    layer, values = layer_class(bits, group_size, cols, rows // count, False, g_idx=True), []
    for index in range(count):
        own = {k: v if k == "g_idx" else v.chunk(count, 1)[index] for k, v in parts.items()}
        layer.load_state_dict(layer.state_dict() | own)
        values.append(layer.float()(torch.eye(cols)).T)
    return torch.cat(values)


def round_with_auto_round(source, folder, format, **scheme):
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = float_model(source, torch.float16)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **scheme)
    rounder.quantize_and_save(str(folder), format=format)
    [file] = folder.rglob("model.safetensors")
    return file.parent, load_file(file)


@pytest.mark.parametrize(
    ("format", "bits", "group_size", "sym"),
    [
        ("auto_gptq", 4, 32, True),
        ("auto_gptq", 3, 64, True),
        ("auto_round", 4, 128, True),  # 576 columns leave a short last group
        ("auto_round", 8, -1, True),
        ("auto_round", 5, 64, False),  # with zero points, it writes version 2
    ],
)
def test_auto_round_and_gptq(format, bits, group_size, sym, source, check, tmp_path):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    scheme = {"bits": bits, "group_size": group_size, "sym": sym}
    other_bits = 8 if sym else 4
    overrides = {"model.layers.3.mlp.up_proj": {"bits": other_bits, "group_size": 64}}
    folder, tensors = round_with_auto_round(
        source, tmp_path, format, layer_config=copy.deepcopy(overrides), **scheme
    )
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    is_v2 = settings.get("packing_format") in ("auto_round", "auto_round:gptqmodel")
    layer_class = (qlinear_torch if is_v2 else qlinear_torch_zp).QuantLinear

    def values_of(name):
        own = scheme | overrides.get(name, {})
        return values_by_auto_round(layer_class, tensors, name, own["bits"], own["group_size"])

    names = layers_with(".qweight", tensors)
    check(folder, names, values_of, f"affine{bits} affine{other_bits}", answers=bits > 3)


def test_auto_round_mxfp4(source, check, tmp_path):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    folder, tensors = round_with_auto_round(source, tmp_path, "auto_round", scheme="MXFP4")

    def values_of(name):
        codes, exponents = tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_scale"]
        levels = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
        return levels * exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)

    check(folder, layers_with(".weight_packed", tensors), values_of, "mxfp4")


def test_desc_act(source, check, tmp_path):
    """The inputs of each layer are shuffled before it is rounded, and its codes put back after."""
    from auto_round.data_type.int import quant_tensor_sym
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    model, generator = float_model(source, torch.float16), torch.Generator().manual_seed(0)
    tensors, names = load_file(source / "model.safetensors"), []
    for name, linear in model.model.layers.named_modules(prefix="model.layers"):
        if not isinstance(linear, torch.nn.Linear):
            continue
        rows, cols = linear.weight.shape
        order = torch.randperm(cols, generator=generator)
        _, scales, zero = quant_tensor_sym(linear.weight.data[:, order], 4, 32)
        g_idx, scales = (order.argsort() // 32).int(), scales.reshape(rows, -1)
        codes = (linear.weight.data.float() / scales[:, g_idx]).round().clamp(-8, 7)
        linear.weight.data = codes
        layer = QuantLinear(4, 32, cols, rows, False)
        layer.pack(linear, torch.ones_like(scales), zero, device="cpu")
        parts = layer.state_dict() | {"scales": scales.T.contiguous().half(), "g_idx": g_idx}
        tensors |= {f"{name}.{key}": part for key, part in parts.items()}
        del tensors[f"{name}.weight"]
        names.append(name)
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = transformers.GPTQConfig(4, group_size=32, desc_act=True)
    model.config.save_pretrained(tmp_path)
    check(
        tmp_path, names, lambda n: values_by_auto_round(QuantLinear, tensors, n, 4, 32), "affine4"
    )


def test_awq(source, check, tmp_path):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    scheme = {"bits": 4, "group_size": 64, "sym": False}
    folder, tensors = round_with_auto_round(source, tmp_path, "auto_awq", **scheme)

    def values_of(name):
        codes, zeros, scales = (tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales"))
        return dequantize_gemm(codes, zeros, scales.float(), 4, 64).T

    check(folder, layers_with(".qweight", tensors), values_of, "affine4")


def test_modelopt(source, check, tmp_path):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = mtq.quantize(float_model(source), mtq.W4A16_NVFP4_CFG)
    export_hf_checkpoint(model, export_dir=tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")

    def values_of(name):
        codes = tensors[f"{name}.weight"]
        w = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        scale, factor = tensors[f"{name}.weight_scale"], tensors[f"{name}.weight_scale_2"]
        return w.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})

    check(tmp_path, layers_with(".weight_scale", tensors), values_of, "nvfp4")


def test_gpt_oss_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (4, 64, 90, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(100, 140, (4, 64, 90), generator=generator, dtype=torch.uint8)
    save_file({"up_blocks": blocks, "up_scales": scales}, tmp_path / "model.safetensors")
    settings = transformers.Mxfp4Config().to_dict()
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    np.testing.assert_array_equal(fastq4.dequantize(fastq4.load(tmp_path)["up.weight"]), expected)
