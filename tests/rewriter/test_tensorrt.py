"""A `qdq` output meets each of TensorRT's rules, or a warning names the rule."""

import warnings

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.quant import QuantizedWeight
from onnxq.rewriter import rewrite_ready
from onnxq.rewriter.plan import ReadyWeight
from tests import graphs
from tests.graphs import node, normal

ROUNDED = {"sites": "weights,linear_in"}


def complaints(work, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summary = work(*arguments, target="qdq", **options)
    return summary, [str(w.message) for w in caught if str(w.message).startswith("TensorRT")]


@pytest.fixture
def uneven(tmp_path):
    """Channels of very different sizes, which calibration would like to scale."""

    def make(dtype=np.float32, spread=3.0):
        sizes = np.tile([1 / spread, spread], 64)
        x = (normal(512, 128) * sizes).astype(dtype)
        np.savez(tmp_path / "data.npz", x=x)
        weight = {"w": (normal(128, 64) / sizes[:, None]).astype(dtype)}
        proto = graphs.model([node("MatMul", "xw", "y")], {"x": x}, weight, dtype=dtype)
        return proto, {"x": x}, tmp_path / "data.npz"

    return make


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, None),
        ({"block_size": 128}, None),
        ({"bits": 8, "block_size": 32}, None),
        ({"block_size": 32}, "block size of 64 or 128"),
        ({"block_size": "tensor"}, "block size of 64 or 128"),
        ({"symmetric": False}, "asymmetric"),
        ({**ROUNDED, "act_asymmetric": True}, "asymmetric"),
        ({**ROUNDED, "act_format": "e4m3"}, None),
        ({**ROUNDED, "act_bits": 12}, "INT16"),
        ({**ROUNDED, "act_format": "e5m2"}, "E5M2"),
        ({**ROUNDED, "act_static": False}, "straight to the linear"),
        ({**ROUNDED, "channel_scales": True}, "straight to the linear"),
    ],
    ids=str,
)
def test_each_setting_meets_the_rules_or_is_warned_of(options, rule, uneven):
    proto, _, data = uneven()
    _, said = complaints(onnxq.rewrite, proto, calibration=data, **{"block_size": 64, **options})
    assert [rule in text for text in said] == ([True] if rule else [])


@pytest.mark.parametrize("bits", [5, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_static_pair_leads_straight_to_its_product(dtype, bits, uneven):
    proto, feeds, data = uneven(dtype, spread=1.0)
    options = {"calibration": data, "block_size": 64, "act_bits": bits, **ROUNDED}
    summary, said = complaints(onnxq.rewrite, proto, **options)
    makers = {n.output[0]: n.op_type for n in summary.model.graph.node}
    (product,) = (n for n in summary.model.graph.node if n.op_type == "MatMul")
    assert [makers[name] for name in product.input] == ["DequantizeLinear"] * 2 and not said
    onnx.checker.check_model(summary.model, full_check=True)
    graphs.assert_runs_alike(proto, summary.model, feeds, 0.3, graphs.LEVELS)


@pytest.mark.parametrize("scale", [0.5, 0.0, -0.5])
def test_a_checkpoints_scales_are_kept_and_their_sign_is_warned_of(scale, tmp_path):
    proto, feeds = graphs.linear(128, 16)
    codes = np.random.default_rng(0).integers(0, 16, (16, 128), np.uint8)
    scales = np.full((16, 2), 0.25, np.float16)
    scales[3, 1] = scale
    weight = QuantizedWeight(codes, scales, None, 4, 64, 128)
    ready = {"w": ReadyWeight(4, 64, True, lambda: weight)}
    summary, said = complaints(rewrite_ready, proto, tmp_path, ready)
    assert ["positive scales" in text for text in said] == ([] if scale > 0 else [True])
    graphs.assert_close(graphs.run(summary.model, feeds), [feeds["x"] @ weight.dequantize().T])


@pytest.mark.parametrize(
    ("last", "rule"),
    [
        (node("Attention", "hhh", "y", q_num_heads=2, kv_num_heads=2), None),
        (node("Attention", "hhh", "ykv", q_num_heads=2, kv_num_heads=2), "Attention with one"),
        (node("Gelu", "h", "y", domain="com.microsoft"), "plugin"),
    ],
)
def test_the_models_own_nodes_are_checked_too(last, rule):
    nodes, feeds = [node("MatMul", "xw", "h"), last], {"x": normal(1, 3, 64)}
    proto = graphs.model(nodes, feeds, {"w": normal(64, 64)}, opset=23)
    _, said = complaints(onnxq.rewrite, proto, block_size=64, dry_run=True)
    assert [rule in text for text in said] == ([True] if rule else [])
