"""Each reader against the code of the project that made its format, and what is refused."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from onnxq import InputError, OnnxqWarning, layouts
from onnxq.exporting.checkpoints import Checkpoint, recognise
from tests.exporting.checkpoints.build import CONFIGS, PACKERS, SCHEME, random_weight, save
from tests.needs import lacking

N, K = 64, 96


def find_package(name):
    hint = f"{name} is missing: pip install --no-deps -r tests/exporting/checkpoints/writers.txt"
    return importlib.util.find_spec(name) or lacking(hint)


def their_module(package, file):
    """One file of a package, whose `__init__` would want a GPU stack."""
    found = find_package(package)
    spec = importlib.util.spec_from_file_location(package, Path(found.origin).parent / file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def open_checkpoint(folder):
    config = json.loads((folder / "config.json").read_text())
    return Checkpoint(str(folder), recognise(str(folder), config))


def read(folder, parts, settings, n=N, k=K):
    tensors = {f"layer.{name}": value for name, value in parts.items()}
    save(folder, tensors, {"quantization_config": settings})
    return open_checkpoint(folder).read("layer", n, k)


def values_of(stored):
    values = stored.weight.dequantize()
    return values if stored.order is None else values[:, np.argsort(stored.order)]


def test_awq_is_read_as_autoawq_reads_it(tmp_path):
    utilities = their_module("awq", "utils/packing_utils.py")
    torch.manual_seed(0)
    qweight, qzeros = (torch.randint(-(2**31), 2**31, (r, N // 8)).int() for r in (K, K // 32))
    scales = torch.randn(K // 32, N).half()
    expected = utilities.dequantize_gemm(qweight, qzeros, scales.float(), 4, 32).T

    parts = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    np.testing.assert_array_equal(values_of(read(tmp_path, parts, CONFIGS["awq"])), expected)


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("group", [32, K])
def test_gptq_is_read_as_autogptq_writes_it(tmp_path, act_order, group):
    layer = their_module("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear
    weight, groups, values = random_weight(N, K, group, act_order=act_order)
    linear, packed = torch.nn.Linear(K, N, bias=False), layer(4, group, K, N, bias=False)
    linear.weight.data = torch.from_numpy(values)
    grids = (torch.tensor(grid).float() for grid in (weight.scales, weight.zeros))
    packed.pack(linear, *grids, torch.from_numpy(groups))

    settings = CONFIGS["gptq"] | {"group_size": -1 if group == K else group}
    stored = read(tmp_path, packed.state_dict(), settings)
    np.testing.assert_array_equal(values_of(stored), values)
    np.testing.assert_array_equal(stored.weight.zeros, weight.zeros)
    assert (stored.order is not None) == (act_order and group < K)

    # Version 2 is the same file with one added to each stored zero.
    v2 = packed.state_dict() | {"qzeros": packed.qzeros + 0x11111111}
    stored = read(tmp_path / "v2", v2, settings | {"checkpoint_format": "gptq_v2"})
    np.testing.assert_array_equal(values_of(stored), values)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("strategy", "n", "k", "grid"),
    [("group", 20, 96, (20, 3)), ("channel", 20, 44, (20, 1)), ("tensor", 8, 32, (1,))],
)
def test_compressed_tensors_is_read_as_its_package_does(tmp_path, symmetric, strategy, n, k, grid):
    find_package("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    size = {"group_size": 32 if strategy == "group" else None}
    arguments = SCHEME | size | {"strategy": strategy, "symmetric": symmetric}
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    torch.manual_seed(0)
    state = {
        "weight": torch.randn(n, k),
        "weight_scale": torch.rand(grid) * 0.2 + 0.2,
        "weight_zero_point": torch.randint(-8, 8, grid, dtype=torch.int8) * (not symmetric),
    }
    parts = Compressor.compress(state, scheme)
    expected = Compressor.decompress(parts, scheme)["weight"]

    stored = read(tmp_path, parts, config.model_dump(mode="json"), n, k)
    np.testing.assert_array_equal(values_of(stored), expected)
    assert stored.weight.symmetric == symmetric


@pytest.mark.parametrize("writer", ["", "gptqmodel:4.0.0"])
def test_a_stored_15_in_gptq_v1_warns_and_follows_its_writer(tmp_path, writer):
    weight, _, _ = random_weight(N, K)
    weight.zeros[::3] = 0
    parts = layouts.pack_gptq(*weight)
    if writer:  # it subtracts from whole words, so a zero of 0 borrows from its neighbour
        words = layouts.pack_gptq(*weight, version=2)["qzeros"]
        parts["qzeros"] = words - np.int32(0x11111111)
    with pytest.warns(OnnxqWarning, match="writers disagree"):
        stored = read(tmp_path, parts, CONFIGS["gptq"] | {"meta": {"quantizer": [writer]}})
    np.testing.assert_array_equal(stored.weight.zeros, weight.zeros)


def test_bfloat16_scales_and_an_old_g_idx_of_compressed_tensors(tmp_path):
    weight, groups, _ = random_weight(N, K, act_order=True)
    scales = torch.tensor(weight.scales).bfloat16() * 2.0**-30  # beyond float16
    parts = PACKERS["compressed-tensors"](*weight) | {"weight_scale": scales}
    stored = read(tmp_path, parts | {"weight_g_idx": groups}, CONFIGS["compressed-tensors"])
    expected = (weight.codes - weight.zeros[:, groups]) * scales.float().numpy()[:, groups]
    np.testing.assert_array_equal(values_of(stored), expected)


@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("version", [1, 2])
def test_symmetric_zeros_mean_8_whether_stored_as_7_or_8(tmp_path, format, version):
    weight, _, values = random_weight(N, K, symmetric=True)
    parts = layouts.pack_gptq(*weight, version=version)
    stored = read(tmp_path, parts, CONFIGS[format] | {"sym": True})
    np.testing.assert_array_equal(values_of(stored), values)


def test_an_asymmetric_file_of_the_other_version_draws_a_warning(tmp_path):
    weight, _, _ = random_weight(N, K)
    centred = weight._replace(zeros=7 + weight.zeros % 2)
    parts = {f"layer.{name}": x for name, x in layouts.pack_gptq(*centred, version=2).items()}
    save(tmp_path, parts, {"quantization_config": CONFIGS["gptq"] | {"sym": False}})
    checkpoint = open_checkpoint(tmp_path)
    checkpoint.read("layer", N, K)
    with pytest.warns(OnnxqWarning, match="should be 'gptq_v2'"):
        checkpoint.warn_if_off_centre()


@pytest.mark.parametrize(
    ("packing", "format"),
    [("auto_round:auto_gptq", "gptq"), ("auto_round", "gptq_v2"), ("auto_round:auto_awq", "awq")],
)
def test_autoround_is_read_by_its_packing(tmp_path, packing, format):
    weight, _, values = random_weight(N, K)
    weight.scales[::2] *= -1  # as its symmetric grids have them
    values[::2] *= -1
    settings = {"quant_method": "auto-round", "bits": 4, "packing_format": packing, "sym": False}
    stored = read(tmp_path, PACKERS[format](*weight), settings | {"group_size": 32})
    np.testing.assert_array_equal(values_of(stored), values)


@pytest.mark.parametrize("group", [40, 64])
def test_a_layer_may_have_its_own_group_size_that_does_not_divide_k(tmp_path, group):
    weight, _, values = random_weight(N, K, group)
    settings = CONFIGS["gptq"] | {"group_size": 16, "dynamic": {"+:layer": {"group_size": group}}}
    stored = read(tmp_path, layouts.pack_gptq(*weight), settings)
    np.testing.assert_array_equal(values_of(stored), values)


def test_bfloat16_scales_are_narrowed_where_that_is_exact(tmp_path):
    weight, _, _ = random_weight(N, K)
    scales = torch.tensor(weight.scales).bfloat16()
    parts = PACKERS["compressed-tensors"](*weight) | {"weight_scale": scales}
    stored = read(tmp_path, parts, CONFIGS["compressed-tensors"])
    assert stored.weight.scales.dtype == np.float16
    np.testing.assert_array_equal(stored.weight.scales, scales.float())


def test_an_early_autogptq_folder_is_found(tmp_path):
    weight, _, values = random_weight(N, K)
    save(tmp_path, {f"layer.{name}": x for name, x in layouts.pack_gptq(*weight).items()}, {})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    np.testing.assert_array_equal(values_of(open_checkpoint(tmp_path).read("layer", N, K)), values)


def compressed(**weights):
    groups = {"config_groups": {"group_0": {"weights": SCHEME | weights}}}
    return CONFIGS["compressed-tensors"] | groups


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (CONFIGS["gptq"] | {"bits": 8}, "8-bit GPTQ"),
        (CONFIGS["gptq"] | {"bits": 3}, "3-bit GPTQ"),
        (CONFIGS["gptq"] | {"checkpoint_format": "marlin", "format": "gptq"}, "marlin"),
        (CONFIGS["gptq"] | {"is_marlin_format": True}, "marlin"),
        (CONFIGS["gptq"] | {"pack_dtype": "int16"}, "int16"),
        (CONFIGS["awq"] | {"version": "GEMV"}, "gemv"),
        (CONFIGS["awq"] | {"bits": 2}, "2-bit AWQ"),
        (compressed(num_bits=8), "8-bit int"),
        (compressed(type="float"), "4-bit float"),
        (compressed(strategy="block"), "block"),
        (compressed() | {"format": "marlin-24"}, "marlin-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:itrex"}, "itrex"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", "malformed"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, name):
    with pytest.raises(InputError, match=name):
        recognise(str(tmp_path), {"quantization_config": settings})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qweight": np.zeros((K // 4, N), np.int32)}, "8-bit codes"),
        ({"qweight": np.zeros((K // 8 - 1, N), np.int32)}, "the model needs"),
        ({"scales": np.full((3, N), np.nan, np.float16)}, "finite"),
        ({"g_idx": np.zeros(K, np.int32)}, "equal groups"),
        ({"qzeros": np.zeros((2, N // 8), np.int32)}, "pair up"),
    ],
)
def test_a_broken_layer_is_refused_by_name(tmp_path, change, message):
    parts = layouts.pack_gptq(*random_weight(N, K)[0]) | change
    with pytest.raises(InputError, match=f"weight layer: .*{message}"):
        read(tmp_path, parts, CONFIGS["gptq"])


@pytest.mark.parametrize(
    ("shard", "message"),
    [("gone.safetensors", "lacks its shard"), ("../x", "outside"), ("cut.safetensors", "cannot")],
)
def test_broken_shards_are_refused(tmp_path, shard, message):
    save(tmp_path, {"a": [1], "b": [2]}, {"quantization_config": CONFIGS["awq"]}, shards=2)
    (tmp_path / "cut.safetensors").write_bytes(b"\x40" + bytes(12))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)
