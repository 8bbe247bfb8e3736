"""On stock ONNX Runtime an encoder gets the nodes that are fast there, and they are right."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import onnxq
from onnxq.quant import quantize_rows
from onnxq.rewriter.plan import encoders
from tests import graphs
from tests.graphs import LEVELS, WIDTH, normal

INTEGER = {"target": "ort", "bits": 8, "block_size": "channel", "compute": "int8"}
MATMULS = ("MatMul", "MatMulNBits", "MatMulIntegerToFloat")


def encoder(*, outlier=1.0, hidden_outlier=1.0):
    """A layer of four heads. One channel after each norm, or one in the MLP, may be large.

    The weights that read such a channel are as much smaller, so the layer's function is the same.
    """
    b = graphs.Builder()

    def with_outlier(size, width):
        return np.where(np.arange(width) == 3, size, 1.0)

    def linear(x, name, rows, columns):
        values = normal(len(rows), len(columns), seed=len(b.weights)) / len(rows) ** 0.5
        weight = b.constant(values / rows[:, None] * columns, name)
        return b.op("Add", b.op("MatMul", x, weight), normal(len(columns)) / 10)

    gain, plain = with_outlier(outlier, WIDTH), np.ones(WIDTH)
    normed = b.op("LayerNormalization", "x", gain)
    q, k, v = (
        b.op("Transpose", b.op("Reshape", linear(normed, name, gain, plain), [0, 0, 4, 8]), perm=p)
        for name, p in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    is_real = b.op("Unsqueeze", b.op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
    scores = b.op("Add", b.op("Mul", b.op("MatMul", q, k), 0.3), b.op("Where", is_real, 0.0, -1e9))
    mixed = b.op("Transpose", b.op("MatMul", b.op("Softmax", scores), v), perm=[0, 2, 1, 3])
    h = b.op("Add", "x", linear(b.op("Reshape", mixed, [0, 0, WIDTH]), "o", plain, plain))
    hidden = with_outlier(hidden_outlier, 70)
    up = linear(b.op("LayerNormalization", h, gain), "up", gain, hidden)
    model = b.model(b.op("Add", h, linear(b.op("Gelu", up), "down", hidden, plain), name="y"))
    model.graph.input[0].CopyFrom(graphs.declare("x", np.float32([]), ["b", "t", WIDTH]))
    model.graph.input.append(graphs.declare("attention_mask", np.int64([]), ["b", "t"]))
    return model


def padded(batch=3, tokens=9):
    mask = np.ones((batch, tokens), np.int64)
    mask[1:2, :4] = mask[2:3, 6:] = 0
    return {"x": normal(batch, tokens, WIDTH, seed=7), "attention_mask": mask}


def matmuls(proto, folder):
    return Counter(op for op in graphs.optimized_ops(proto, folder) if op in MATMULS)


def error(original, rewritten):
    (expected,), (actual,) = (graphs.run(model, padded()) for model in (original, rewritten))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_bodies_are_float_matmuls_that_agree_with_the_kernels(bits, symmetric, tmp_path):
    options = {"bits": bits, "symmetric": symmetric, "block_size": 16}
    fast = graphs.rewrite(encoder(), compute="int8", **options).model
    assert not graphs.large_floats(fast)
    assert matmuls(fast, tmp_path) == {"MatMul": 4}
    assert "MultiHeadAttention" in graphs.optimized_ops(fast, tmp_path)
    feeds = padded()
    feeds["attention_mask"][0] = 0
    exact = graphs.run(graphs.rewrite(encoder(), **options).model, feeds, library=True)
    for level in (LEVELS[0], LEVELS[-1]):
        graphs.assert_close(graphs.run(fast, feeds, level=level), exact, 1e-5)


def test_a_large_encoder_and_a_decoder_stay_small_in_memory(tied_llama, monkeypatch, tmp_path):
    decoder = graphs.rewrite(tied_llama, compute="int8").model
    assert matmuls(decoder, tmp_path)["MatMulNBits"] > 1
    monkeypatch.setattr(encoders, "MOST_EXPANDED", 4 * WIDTH * WIDTH)
    large = graphs.rewrite(encoder(), compute="int8").model
    assert matmuls(large, tmp_path) == {"MatMulNBits": 4}


def test_integer_matmuls_share_their_rounding_and_are_right_at_every_level(tmp_path):
    original = encoder()
    rewritten = graphs.rewrite(original, **INTEGER).model
    ops = Counter(graphs.optimized_ops(rewritten, tmp_path))
    assert (ops["MatMulIntegerToFloat"], ops["QuantizeLinear"]) == (6, 4)
    assert ops["MultiHeadAttention"] == 1 and not ops["Transpose"]
    for feeds in (padded(), padded(1, 1), padded(0, 9), padded(3, 0)):
        graphs.assert_runs_alike(original, rewritten, feeds, 0.02, LEVELS)


def test_a_row_is_rounded_alike_in_any_batch():
    original, _ = graphs.linear(70)
    for port in (*original.graph.input, *original.graph.output):
        port.type.tensor_type.ClearField("shape")
    rewritten = graphs.rewrite(original, **INTEGER).model
    x = normal(4, 70) * np.float32([[1], [1e6], [1e-6], [0]])
    (together,), (expected,) = (graphs.run(model, {"x": x}) for model in (rewritten, original))
    for row in range(len(x)):
        graphs.assert_close([together[row]], [expected[row]], 0.02)
        graphs.assert_close(graphs.run(rewritten, {"x": x[row]}), [together[row]], 1e-6)


@pytest.mark.parametrize("opset", [10, 13, 21])
@pytest.mark.parametrize("bounds_pairs", [True, False])
def test_the_largest_products_do_not_saturate(bounds_pairs, opset, monkeypatch):
    """Without VNNI, two neighbouring products of 255 and 127 would overflow a 16-bit sum."""
    weight = np.sign(normal(65, 48)) * np.linspace(0.5, 2, 48, dtype=np.float32)
    feeds = {"x": np.float32([[1], [-1], [1]]) * np.sign(weight.T[:3])}
    feeds["x"][2] = 1
    original = graphs.model([graphs.node("MatMul", "xw", "y")], feeds, {"w": weight}, opset=opset)

    def quantize(rows, format, costs):  # calibration, too, may choose codes past the bound
        return quantize_rows(rows, replace(format, bounds_pairs=bounds_pairs), costs=costs)

    monkeypatch.setattr("onnxq.rewriter.quantizing.quantize_rows", quantize)
    rewritten = graphs.rewrite(original, **INTEGER).model
    (product,) = (node for node in rewritten.graph.node if node.op_type == "MatMulIntegerToFloat")
    has_unsigned_codes = len(product.input) == 6  # which need a zero point
    assert has_unsigned_codes != bounds_pairs
    graphs.assert_runs_alike(original, rewritten, feeds, 0.01, LEVELS)


def test_large_channels_are_evened_out():
    original = encoder(outlier=30)
    plain = graphs.rewrite(original, channel_scales=False, **INTEGER).model
    assert error(original, graphs.rewrite(original, **INTEGER).model) < error(original, plain) / 3


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"MatMulIntegerToFloat": 6}),
        ({"bits": 4}, {"MatMulNBits": 6}),
        ({"bits": 8}, {"MatMulNBits": 6}),
    ],
    ids=str,
)
def test_the_default_is_the_integer_matmul_and_a_named_format_is_kept(options, expected, tmp_path):
    summary = onnxq.rewrite(encoder(), target="ort", **options)
    assert matmuls(summary.model, tmp_path) == expected
    recipe = tmp_path / "recipe.toml"
    recipe.write_text({e.key: e.value for e in summary.model.metadata_props}["onnxq.settings"])
    assert onnxq.rewrite(encoder(), recipe=recipe).model.graph == summary.model.graph


@pytest.mark.usefixtures("checked")
def test_the_default_gives_up_speed_only_where_the_floor_needs_it(tmp_path):
    summary = onnxq.rewrite(encoder(hidden_outlier=300), target="ort")
    assert summary["check"]["meets_floor"]
    assert matmuls(summary.model, tmp_path) == {"MatMulIntegerToFloat": 5, "MatMul": 1}
