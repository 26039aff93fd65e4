"""Other libraries' quantized folders, built by hand. test_files_owners.py uses the libraries."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest

import fastq4
from fastq4 import FileFormatError
from fastq4._cli import main
from support import quantized_folders as build
from support.quantized_folders import AUTO_ROUND_FP4, AWQ, BITSANDBYTES, MODELOPT
from support.quantized_folders import compressed_settings as compressed
from support.quantized_folders import gptq_settings as gptq


@pytest.fixture
def write(tmp_path):
    def write(parts, settings):
        tensors = {f"up.{suffix}": array for suffix, array in parts.items() if array is not None}
        return build.write_folder(tmp_path, tensors, {"quantization_config": settings})

    return write


@pytest.fixture
def check(write):
    """Loads a layer, checks that it has exactly the given values, and returns it."""

    def check(layer, settings):
        parts, values = layer
        w = fastq4.load(write(parts, settings))["up.weight"]
        np.testing.assert_array_equal(fastq4.dequantize(w), values)
        x = np.linspace(-1, 1, w.shape[1])
        y = fastq4.q4_matvec(w.pack(), x, precision="float32")
        np.testing.assert_allclose(y, values @ x, rtol=1e-4, atol=1e-4)
        return w

    return check


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("desc_act", [False, True])
def test_gptq(bits, version, desc_act, check, rng):
    """It has more than one tile each way, and a last group that is short."""
    layer = build.gptq(rng, (160, 576), bits, desc_act=desc_act, version=version)
    format = "gptq" if version == 1 else "gptq_v2"
    w = check(layer, gptq(bits=bits, desc_act=desc_act, checkpoint_format=format))
    assert (w.format, w.group_size, w.stored.shape) == (f"affine{bits}", 64, (160, 576))
    assert (w.column_order is not None) == desc_act


@pytest.mark.parametrize(
    ("cols", "group_size", "stored_cols"),
    [(256, -1, 256), (512, 256, 512), (192, 96, 192), (64, 16, 128), (136, 128, 160)],
)
@pytest.mark.parametrize("has_g_idx", [False, True])
def test_gptq_group_sizes(cols, group_size, stored_cols, has_g_idx, check, rng):
    parts, values = build.gptq(rng, (24, cols), group_size=group_size, desc_act=has_g_idx)
    if not has_g_idx:
        del parts["g_idx"]
    assert check((parts, values), gptq(group_size=group_size)).stored.shape == (24, stored_cols)


def test_symmetric_layers_keep_16_bit_scales_unless_a_bias_would_overflow(check, rng):
    parts, values = build.gptq(rng, (8, 128), bits=8, sym=True)
    assert check((parts, values), gptq(bits=8, sym=True)).scales.dtype == np.float16
    values *= 1024 / parts["scales"].T.astype(np.float64)
    parts["scales"] = np.full((1, 8), 1024, np.float16)
    assert check((parts, values.round()), gptq(bits=8, sym=True)).scales.dtype == np.float32


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        (gptq(dynamic={"-:.*down": {}, r"+:(a+)+$|up": {"bits": 8, "group_size": 32}}), 1),
        (gptq(format="GPTQ_V2", bits=8.0, group_size=32, rotation=None), 2),
        (gptq(quant_method="auto-round", extra_config={"up": {"bits": 8, "group_size": 32}}), 1),
        (gptq(quant_method="auto-round", packing_format="auto_round", bits=8, group_size=32), 2),
    ],
)
def test_gptq_settings(settings, version, check, rng):
    parts, values = build.gptq(rng, (8, 256), 8, 32, version=version)
    check((parts | {"g_idx": None}, values), settings)


@pytest.mark.parametrize(
    "settings", [AWQ, gptq(quant_method="auto-round", packing_format="auto_round:auto_awq")]
)
@pytest.mark.parametrize("shape", [(8, 128), (264, 384), (128, 200)])
def test_awq(settings, shape, check, rng):
    assert check(build.awq(rng, shape), settings).format == "affine4"


@pytest.mark.parametrize(
    ("name", "make", "settings"),
    [
        ("quantize_config.json", build.gptq, {"bits": 4, "group_size": 128}),
        ("quant_config.json", build.awq, {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        ("hf_quant_config.json", build.modelopt, {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_beside_config_json(name, make, settings, check, rng, tmp_path):
    (tmp_path / name).write_text(json.dumps(settings))
    check(make(rng, (8, 256)), None)


def test_quantize_config_supplies_the_version_that_config_json_omits(check, rng, tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    layer = build.gptq(rng, (8, 256), version=2)
    check(layer, gptq())
    with pytest.raises(FileFormatError, match="'checkpoint_format' differs"):
        check(layer, gptq(checkpoint_format="gptq"))


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((21, 256), {}),
        ((21, 256), {"symmetric": False, "actorder": True, "group_size": 32}),
        ((21, 256), {"bits": 8, "group_size": -1, "dtype": np.float16}),
        ((21, 100), {"bits": 8, "group_size": -1, "symmetric": False}),
        *(((21, 256), {"bits": b, "symmetric": False, "actorder": True}) for b in (2, 3, 5, 6)),
    ],
)
def test_compressed_tensors_integers(shape, layer, check, rng):
    settings = compressed(num_bits=layer.get("bits", 4), group_size=layer.get("group_size", 128))
    settings |= {"transform_config": {}, "sparsity_config": {"format": "dense"}}
    check(build.compressed(rng, shape, **layer), settings)


@pytest.mark.parametrize("scale_shape", [(1,), (5, 1)])
def test_compressed_tensors_unpacked_int8(scale_shape, check, rng):
    codes, zeros = (rng.integers(-128, 128, shape, np.int8) for shape in [(5, 70), scale_shape])
    scales = rng.uniform(0.01, 0.02, scale_shape).astype(np.float16)
    parts = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    values = (codes.astype(np.float32) - zeros) * scales
    check((parts, values), compressed("int-quantized", num_bits=8, group_size=None))


@pytest.mark.parametrize(("format", "cols"), [("mxfp4", 96), ("nvfp4", 128), ("nvfp4", 80)])
def test_compressed_tensors_fp4(format, cols, check, rng):
    layer = build.compressed_fp4(rng, (19, cols), format)
    assert check(layer, compressed(f"{format}-pack-quantized")).format == format


@pytest.mark.parametrize(("format", "data_type"), [("mxfp4", "mx_fp"), ("nvfp4", "nv_fp")])
def test_auto_round_fp4(format, data_type, check, rng):
    check(build.compressed_fp4(rng, (8, 128), format), AUTO_ROUND_FP4 | {"data_type": data_type})


@pytest.mark.parametrize("bits", [5, 6])
def test_only_auto_round_has_5_and_6_bits_as_a_bit_stream(bits, check, rng):
    layer = build.gptq(rng, (32, 256), bits)
    check(layer, gptq(quant_method="auto-round", bits=bits))
    with pytest.raises(FileFormatError, match=f"it has {bits} bits"):
        check(layer, gptq(bits=bits))


def test_compressed_tensors_mxfp8(check, rng):
    codes = rng.normal(0, 50, (5, 96)).astype(build.E4M3)
    exponents = rng.integers(110, 120, (5, 3), np.uint8)
    values = codes.astype(np.float32) * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    parts = {"weight": codes, "weight_scale": exponents}
    assert check((parts, values), compressed("mxfp8-quantized")).format == "mxfp8"


@pytest.mark.parametrize("pre_quant_scale", [False, True])
def test_modelopt(pre_quant_scale, check, rng):
    w = check(build.modelopt(rng, (19, 128), pre_quant_scale), MODELOPT)
    assert w.format == "nvfp4" and (w.input_scales is not None) == pre_quant_scale


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "blocksize", "group_size"),
    [((130, 128), 64, 64), ((5, 96), 64, 32), ((3, 384), 512, 128), ((5, 33), 64, None)],
)
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes(format, shape, blocksize, group_size, nested, check, rng):
    w = check(build.bitsandbytes(rng, shape, format, blocksize, nested), BITSANDBYTES)
    assert (w.format, w.group_size) == (format if group_size else "f32", group_size)


def test_bitsandbytes_codes_labelled_as_bfloat16(check, rng):
    parts, values = build.bitsandbytes(rng, (4, 64))
    parts["weight"] = parts["weight"].reshape(-1).view(build.BF16)[:, None]
    check((parts, values), BITSANDBYTES)


def test_gpt_oss_experts(rng, tmp_path):
    packed, exponents, levels, scales = build.fp4_layer(rng, (3, 10, 96), "mxfp4")
    parts = {"up_blocks": packed.reshape(3, 10, 3, 16), "up_scales": exponents}
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    w = fastq4.load(build.write_folder(tmp_path, parts, config))["up.weight"]
    np.testing.assert_array_equal(fastq4.dequantize(w), levels * scales)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda *shape: build.gptq(*shape, desc_act=True), gptq()),
        (build.awq, AWQ),
        (lambda *shape: build.compressed(*shape, actorder=True, dtype=np.float16), compressed()),
        (lambda *shape: build.compressed_fp4(*shape, "nvfp4"), compressed()),
    ],
)
def test_the_parts_stay_readable(make, settings, mmap, write, rng):
    parts, values = make(rng, (16, 256))
    model = fastq4.load(write(parts, settings), mmap=mmap)
    assert model["up.weight"] is model["up.weight"]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert set(each) == {f"up.{suffix}" for suffix in (*parts, "weight")}
        np.testing.assert_array_equal(fastq4.dequantize(each["up.weight"]), values)
        for suffix, array in parts.items():
            assert each[f"up.{suffix}"].tobytes() == array.tobytes()


def test_inspect_lists_each_layer_once_and_converts_none(write, rng, capsys):
    parts = build.gptq(rng, (1024, 2048), sym=True)[0]
    folder = write(parts, gptq())
    main(["inspect", str(folder)])  # imports are not to be counted
    assert "up.qweight" not in capsys.readouterr().out
    tracemalloc.start()
    main(["inspect", "--json", str(folder)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [tensor] = json.loads(capsys.readouterr().out)["tensors"]
    assert tensor["bytes"] == sum(array.nbytes for array in parts.values()) > 2 * peak
    assert (tensor["format"], tensor["shape"], tensor["error"]) == ("affine4", [1024, 2048], None)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (build.gptq, gptq(checkpoint_format="marlin"), "'checkpoint_format' is 'marlin'"),
        (build.gptq, gptq(format="gptq_p"), "'format' is 'gptq_p'"),
        (build.gptq, gptq(is_marlin_format=True), "Marlin's order"),
        (build.gptq, gptq(rotation="hadamard"), "'rotation' in config.json"),
        (build.gptq, gptq(adapter={"name": "lora"}), "'adapter' in config.json"),
        (build.gptq, gptq(pack_dtype="int16"), "'pack_dtype' is 'int16'"),
        (build.gptq, gptq(bits=8), r"the settings give \[8\] bits"),
        (build.gptq, gptq(bits="4"), "'bits' in config.json must be an integer"),
        (build.gptq, gptq(format="gptq", checkpoint_format="gptq_v2"), "disagree"),
        (build.gptq, gptq(quant_method="auto-round", packing_format="x"), "'packing_format' is"),
        (
            build.gptq,
            gptq(quant_method="auto-round", extra_config={"up": {"rotation_config": {"n": 32}}}),
            "'rotation_config'",
        ),
        (
            lambda *shape: build.gptq(*shape, sym=True, version=2),
            gptq(sym=True),
            "zero points are 9 and not 8; config.json probably has the wrong 'checkpoint_format'",
        ),
        (build.gptq, gptq(quant_method="paroquant"), "'quant_method' is 'paroquant'"),
        (build.gptq, AUTO_ROUND_FP4, "it has a qweight, but 'packing_format'"),
        (
            lambda *shape: build.compressed_fp4(*shape, "mxfp4"),
            AUTO_ROUND_FP4 | {"data_type": "mx_int"},
            "'data_type' is 'mx_int'",
        ),
        (build.awq, AWQ | {"version": "GEMV"}, "'version' is 'GEMV'"),
        (build.awq, AWQ | {"backend": "llm-awq"}, "'backend' is 'llm-awq'"),
        (build.awq, AWQ | {"group_size": 64}, r"2 groups in 256 columns, .* group_size of \[64\]"),
        (build.compressed, compressed("marlin-24"), "'format' is 'marlin-24'"),
        (build.compressed, compressed(actorder="group"), "no weight_g_idx"),
        (build.compressed, compressed(symmetric=False), "no weight_zero_point"),
        (
            build.compressed,
            compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            "'transform_config' in config.json",
        ),
        (
            build.compressed,
            compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "'sparsity_config.format' is 'sparse-24-bitmask'",
        ),
        (build.modelopt, MODELOPT | {"quant_algo": "NVFP4_SVD"}, "'quant_algo' is 'NVFP4_SVD'"),
    ],
)
def test_settings_that_fastq4_lacks_are_refused_by_name(make, settings, message, write, rng):
    model = fastq4.load(write(make(rng, (8, 256))[0], settings))
    with pytest.raises(FileFormatError, match=rf"tensor 'up\.weight' cannot be used: .*{message}"):
        model["up.weight"]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda *shape: build.gptq(*shape, desc_act=True), gptq(desc_act=True)),
        (build.awq, AWQ),
        (
            lambda *shape: build.compressed(*shape, symmetric=False, actorder=True),
            compressed(symmetric=False, actorder="group"),
        ),
        (lambda *shape: build.compressed_fp4(*shape, "nvfp4"), compressed()),
        (lambda *shape: build.modelopt(*shape, pre_quant_scale=True), MODELOPT),
        (lambda *shape: build.bitsandbytes(*shape, nested=True), BITSANDBYTES),
    ],
)
def test_a_part_that_is_missing_or_misshapen_is_an_error(make, settings, write, rng):
    parts = make(rng, (16, 256))[0]
    for suffix, array in parts.items():
        if suffix.startswith("input"):
            continue
        flat = array.reshape(-1)
        damaged = [flat[:0], np.concatenate([flat, flat[:1]]), array.astype(np.int16)]
        damaged += [array[:-1], array[:, :-1]] if array.ndim == 2 else []
        for other in damaged + [None] * (suffix != "pre_quant_scale"):
            model = fastq4.load(write(parts | {suffix: other}, settings), mmap=False)
            is_recognized = not isinstance(model._entries.get("up.weight", ()), tuple)
            assert is_recognized or other is None
            if is_recognized:
                with pytest.raises(FileFormatError, match=r"cannot be used: (.*: )?it"):
                    model["up.weight"]


@pytest.mark.parametrize(
    ("make", "settings", "suffix", "value", "message"),
    [
        (build.gptq, gptq(), "g_idx", 2, r"g_idx must be in range\(2\)"),
        (build.gptq, gptq(), "g_idx", -1, r"g_idx must be in range\(2\)"),
        (build.modelopt, MODELOPT, "weight_scale", -1, "negative or NaN"),
        (build.bitsandbytes, BITSANDBYTES, "weight.quant_map", 0.5, "not that of nf4"),
    ],
)
def test_a_value_out_of_range_is_an_error(make, settings, suffix, value, message, write, rng):
    parts = make(rng, (8, 256))[0]
    parts[suffix] = parts[suffix].copy()
    parts[suffix][0] = value
    with pytest.raises(FileFormatError, match=message):
        fastq4.load(write(parts, settings))["up.weight"]
