"""Graphs that are nearly a pattern, and values and shapes at the edges of those that are."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxq.graph import storage
from tests import graphs
from tests.graphs import LEVELS, LOSSLESS, TARGETS, node, normal, ternary
from tests.rewriter.experts import layers
from tests.rewriter.test_epilogues import (
    BIASED,
    CONSTANTS,
    CUTS,
    INTEGERS,
    K,
    build,
    scaled_branch,
    sliced,
)
from tests.rewriter.test_fusion import SILU
from tests.rewriter.test_prologues import SKIP, spelled

WHOLE = np.float32(1.5 * 2**23)  # adding this rounds to integers
PRODUCT = node("MatMul", "aw", "y")


def rewritten(original, feeds, tolerance=1e-5, **options):
    summary = graphs.rewrite(original, bits=4, **LOSSLESS | options)
    expected = graphs.run(original, feeds, level=LEVELS[0])  # the optimizer would mend some
    for library in (False, True):
        actual = graphs.run(summary.model, feeds, library=library, level=LEVELS[0])
        graphs.assert_close(actual, expected, tolerance)
    return summary


def free_sizes(model, *names):
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names, strict=False):
        dim.dim_param = name
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    "before",
    [
        [node("Min", ["m", "far"], "g")],
        [node("Add", ["m", "whole"], "i"), node("Sub", ["i", "whole"], "g")],
        [node("Mul", ["m", "tiny"], "i"), node("Div", ["i", "tiny"], "g")],
        [node("Pow", ["m", "three"], "c"), node("Add", "mc", "i"), node("Sub", "ic", "g")],
        [node("Mul", ["m", "ones"], "g")],
    ],
    ids=["far limit", "rounding", "underflow", "cancellation", "new axis"],
)
def test_what_is_silu_only_for_some_values_or_shapes_stays(before):
    more = {"far": np.float32(1e5), "whole": WHOLE, "tiny": np.float32(1e-44)}
    original, feeds = build([BIASED[0], *before, *SILU], **more, ones=np.ones((1,) * 4, "f"))
    for size in (1, 1e6):
        # Whole numbers make the MatMul exact, so that no rounding goes the other way.
        assert not rewritten(original, {"x": np.rint(feeds["x"] * size)})["fusions"]["activation"]


def test_a_cut_that_moves_with_the_length_is_no_gate():
    nodes = [
        node("MatMul", "xw", "p"),
        node("Shape", "p", ["tokens"], start=1, end=2),
        node("Div", ["tokens", "hundred"], ["shift"]),
        node("Add", ["shift", "middle"], ["stop"]),
        sliced("g", "shift", "stop"),
        CUTS["slices"][1][1],
        *SILU,
        node("Mul", "au", "y"),
    ]
    original = free_sizes(build(nodes, "y", hundred=[100], **INTEGERS)[0], "batch", "tokens")
    assert not rewritten(original, {"x": normal(1, 100, K)})["fusions"]["gate"]


def clamped_far(b, both):
    gate, up = layers.halves(b, both)
    return b.op("Mul", layers.silu(b, gate), b.op("Min", up, 1e6))


def through_integers(b, both):
    wide = b.op("Cast", b.op("Mul", both, 2.0**40), to=TensorProto.INT64)
    return layers.swiglu(b, b.op("Div", b.op("Cast", wide, to=TensorProto.FLOAT), 2.0**40))


def first_tokens(b, both):
    return layers.swiglu(b, b.op("Slice", both, [0], [100], [0]))


@pytest.mark.parametrize("between", [clamped_far, through_integers, first_tokens])
@pytest.mark.parametrize("target", ["onnxq", "ort"])
def test_experts_take_in_no_function_that_is_only_nearly_a_gate(between, target):
    fused = rewritten(layers.routed_layer(between), layers.FEEDS, target=target).model
    assert graphs.ops(fused).count("Sigmoid") == 2  # the router's, and this one


NEARLY_NORMS = {
    "a gain with a new axis": [*spelled("rms"), node("Mul", ["n", "deep"], "a")],
    "rounded by addition": [
        *spelled("rms"),
        node("Add", ["n", "whole"], "i"),
        node("Add", ["i", "minus_whole"], "a"),
    ],
    "rounded by a Cast": [
        *spelled("rms"),
        node("Cast", "n", "i", to=TensorProto.BFLOAT16),
        node("Cast", "i", "a", to=TensorProto.FLOAT),
    ],
    "a negative epsilon": [node("LayerNormalization", ["x", "gain"], "a", epsilon=-0.01)],
    "read after a skip norm": [
        node("SkipLayerNormalization", ["x", "skip", "gain"], **SKIP | {"outputs": "n"}),
        node("Mul", ["n", "gain"], "i"),
        node("Add", ["i", "shift"], "a"),
        node("Neg", "i", "z"),
    ],
}


@pytest.mark.parametrize("name", NEARLY_NORMS)
def test_what_is_nearly_a_norm_stays(name):
    more = {"deep": normal(1, 1, 1, K), "whole": WHOLE, "minus_whole": -WHOLE}
    outputs = "yz" if "skip" in name else "y"
    original, feeds = build([*NEARLY_NORMS[name], PRODUCT], outputs, opset=17, **more)
    assert not rewritten(original, feeds)["fusions"]["norm"]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_layer_scale_keeps_its_quiet_channels(bits):
    factors = np.where(np.arange(K) % 8, 1, 1e-6).astype(np.float32)
    original, feeds = scaled_branch(factors)
    feeds["skip"] *= 0
    fused, kept = (graphs.rewrite(original, bits=bits, fuse=fuse) for fuse in (True, False))
    assert fused["fusions"]["residual"]
    actual, expected = (graphs.run(each.model, feeds, library=True)[0].T for each in (fused, kept))
    graphs.assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("size", "factors"),
    [(1e4, {"alpha": 1 / 4096}), (1e-5, {"alpha": 1e5}), (1, {"alpha": 1e-7, "beta": 1e-7})],
    ids=["x·W overflows", "alpha does", "both underflow"],
)
def test_a_gemm_in_float16_rounds_once(size, factors, target):
    feeds = {"x": (normal(4, K) * size).astype(np.float16)}
    addend = normal(K, dtype=np.float16) * 3000
    constants = {"w": ternary(K, K, dtype=np.float16) * 2**14, "c": addend}
    gemm = node("Gemm", "xwc", "y", **factors)
    constants["w"] /= 1 if size == 1 else 2**6
    rewritten(graphs.model([gemm], feeds, constants, dtype=np.float16), feeds, 3e-3, target=target)


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("group", [24, "token", "tensor"])
def test_rounding_takes_empty_inputs(group, opset):
    feeds = {"x": normal(1, 1, 1, K)}
    original = graphs.model([node("MatMul", "xw", "y")], feeds, {"w": ternary(K, K)}, opset=opset)
    free_sizes(original, "a", "b", "c")
    for target in TARGETS:
        options = {"sites": "weights,linear_in", "act_group": group, "act_bits": 16}
        result = graphs.rewrite(original, target=target, **options, **LOSSLESS).model
        for shape in ((2, 0, 3), (0, 2, 0), (2, 3, 0), (1, 2, 3)):
            graphs.assert_runs_alike(original, result, {"x": normal(*shape, K)}, 1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_moe_node_takes_no_tokens(target):
    original = layers.moe_layer(activation_type="silu")
    original.graph.input[0].CopyFrom(graphs.declare("x", normal(1), ["batch", "tokens", K]))
    original.graph.node[0].input[0] = "rows"
    original.graph.node.insert(0, node("Flatten", "x", ["rows"], axis=2))
    for tokens in (0, 3):
        rewritten(free_sizes(original), {"x": normal(2, tokens, K)}, target=target)


def decoder(name, weights, activation):
    """A subgraph for GreedySearch, whose cache only grows by zeros."""
    nodes = [
        node("Gather", ["table", "input_ids"], "x"),
        node("MatMul", ["x", "inner"], "h"),
        node(activation, "h", "a"),
        node("MatMul", ["a", "head"], ["logits"]),
        node("Unsqueeze", ["x", "axes"], "u"),
        node("Mul", ["u", "zeros"], "z"),
        node("Concat", ["past_0", "z"], ["present_0"], axis=3),
    ]
    port, cache = helper.make_tensor_value_info, [2, "batch", 1, None, 32]
    integers = ("input_ids", "position_ids", "attention_mask")
    inputs = [port(each, TensorProto.INT32, ["batch", None]) for each in integers]
    inputs.append(port("past_0", TensorProto.FLOAT, cache))
    outputs = [port("logits", TensorProto.FLOAT, ["batch", None, 64])]
    outputs.append(port("present_0", TensorProto.FLOAT, cache))
    return helper.make_graph(nodes, name, inputs, outputs, weights)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_search_op_with_two_decoders_runs(is_shared, target, tmp_path):
    arrays = {"table": normal(64, 32), "inner": normal(32, 64), "head": normal(64, 64)}
    arrays |= {"axes": np.array([0, 2]), "zeros": np.zeros((2, 1, 1, 1, 32), np.float32)}
    weights = [numpy_helper.from_array(value, name) for name, value in arrays.items()]
    own = [] if is_shared else weights
    bodies = {
        "init_decoder": decoder("first", own, "Tanh"),
        "decoder": decoder("later", own, "Relu"),
    }
    attributes = {"domain": "com.microsoft", "eos_token_id": 0, "pad_token_id": 0, **bodies}
    feeds = {"ids": np.array([[5, 9, 3]], np.int32), "most": np.array([8], np.int32)}
    search = node("GreedySearch", list(feeds), "y", **attributes)
    original = graphs.model([search], feeds, arrays if is_shared else {}, dtype=np.int32)
    summary = graphs.rewrite(original, tmp_path / "q.onnx", target=target, bits=8)
    assert not graphs.large_floats(summary.model)
    for library in (False, True):
        actual = graphs.run(tmp_path / "q.onnx", feeds, library=library)
        np.testing.assert_array_equal(actual, graphs.run(original, feeds))
    stored = storage.stored_tensors(onnx.load(tmp_path / "q.onnx", load_external_data=False))
    places = {storage.extent(t) for t, _ in stored if storage.is_external(t)}
    assert not is_shared or sum(place.length for place in places) < 2 * 64 * (32 + 32 + 64)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "options",
    [{"compute": "int8"}, {"bits": 6}, {"target": "ort", "compute": "int8"}],
    ids=str,
)
def test_every_use_of_a_weight_takes_empty_inputs(options, dtype):
    nodes = [
        node("Gather", ["table", "ids"], "x"),
        node("Einsum", ["x", "heads"], "h", equation="btk,khd->bthd"),
        node("Einsum", ["h", "merge"], "m", equation="bthd,hdk->btk"),
        node("MatMul", ["m", "batched"], "g"),
        node("MatMul", "gw", "y"),
    ]
    shapes = {"table": (40, K), "heads": (K, 2, 16), "merge": (2, 16, K), "batched": (1, K, 48)}
    weights = {name: ternary(*shape, dtype=dtype) for name, shape in shapes.items()}
    weights["w"] = ternary(48, 32, dtype=dtype)
    original = graphs.model(nodes, {"ids": np.zeros((1, 1), int)}, weights, dtype=dtype)
    summary = graphs.rewrite(free_sizes(original, "batch", "tokens"), **options)
    assert len(summary["weights"]) == len(weights)
    for shape in ((2, 0), (0, 3)):
        for library in (False, True):
            (y,) = graphs.run(summary.model, {"ids": np.zeros(shape, int)}, library=library)
            assert y.shape == (*shape, 32)


def test_a_layer_scale_stays_if_float16_cannot_hold_the_scaled_bias():
    factors = np.ones(K)
    factors[np.abs(CONSTANTS["back_bias"]).argmax()] = 6e4
    original, _ = scaled_branch(factors, np.float16)
    assert not graphs.rewrite(original)["fusions"]["residual"]
