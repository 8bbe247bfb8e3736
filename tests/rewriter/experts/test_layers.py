"""One layer of experts, through each target."""

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import OnnxqWarning
from tests.graphs import (
    LOSSLESS,
    TARGETS,
    assert_close,
    assert_runs_alike,
    model,
    node,
    normal,
    ops,
    rewrite,
    run,
    ternary,
)
from tests.rewriter.experts import layers
from tests.rewriter.experts.layers import EXPERTS, FEEDS, HIDDEN, INNER, moe_layer, routed_layer


def gates(proto):
    nodes = [each for each in proto.graph.node if each.op_type == "ExpertMatMul"]
    return [
        next((a.s.decode() for a in each.attribute if a.name == "gate"), None) for each in nodes
    ]


@pytest.mark.parametrize(
    ("between", "gate", "is_qmoe"),
    [
        (layers.swiglu, "silu", True),
        (layers.up_then_gelu, "gelu_tanh", False),
        (layers.clamped, None, True),
        (layers.clamped_late, None, False),
        (layers.relu, None, True),
    ],
)
def test_each_target_computes_what_the_layer_did(between, gate, is_qmoe):
    layer = routed_layer(between, bias=between is not layers.relu)
    ours, theirs, standard = (rewrite(layer, target=t, **LOSSLESS).model for t in TARGETS)
    assert gates(ours) == [gate, None]
    assert ops(ours).count("MatMul") == 1  # the router
    assert ops(theirs).count("QMoE") == is_qmoe
    assert ops(theirs).count("MatMulNBits") == 2 * EXPERTS * (not is_qmoe)
    for rewritten in (ours, theirs, standard):
        for rows in (7, 1):
            assert_runs_alike(layer, rewritten, {"x": FEEDS["x"][:rows]}, 1e-5)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"block_size": "channel"}], ids=str)
def test_one_node_gives_what_the_separate_products_do(bits, options):
    layer = routed_layer(weights=lambda *shape, seed: normal(*shape, seed=seed) / 8)
    options = {"bits": bits, "method": "rtn", "block_size": 32, "symmetric": False} | options
    separate = rewrite(layer, target="qdq", **options).model
    assert_runs_alike(separate, rewrite(layer, **options).model, FEEDS, 1e-3)
    # QMoE's 8-bit kernels always round the activations.
    theirs = rewrite(layer, target="ort", **options).model
    assert_runs_alike(separate, theirs, FEEDS, 1e-3 if bits <= 4 else 2e-2)


def test_the_sites_are_named_before_and_after():
    layer = routed_layer()
    found = [(s["site"], s["layer"]) for s in onnxq.sites(layer, "weights")["sites"]]
    experts = [("expert_gate_up", 0)] * EXPERTS + [("expert_down", 0)] * EXPERTS
    assert found == [("router", 0), *experts]
    summary = rewrite(layer)
    assert "router" in {e["name"]: e["reason"] for e in summary["skipped"]}["router.weight"]
    after = [entry["site"] for entry in onnxq.sites(summary.model, "weights")["sites"]]
    assert after == ["router", "expert_gate_up", "expert_down"]
    with pytest.warns(OnnxqWarning, match="not already quantized"):
        assert onnxq.rewrite(summary.model)["weights"] == []


def test_a_rounded_input_reaches_the_node():
    layer, options = routed_layer(), {"sites": "weights,linear_in", "act_bits": 4, **LOSSLESS}
    ours, separate = (rewrite(layer, target=t, **options).model for t in ("onnxq", "qdq"))
    assert gates(ours) == ["silu", None]
    assert_runs_alike(separate, ours, FEEDS, 1e-5)
    assert not np.allclose(run(layer, FEEDS), run(separate, FEEDS), atol=1e-2)


def test_a_gate_that_is_seen_from_outside_stays_a_node():
    layer = routed_layer(extra_outputs=["both"])
    rewritten = rewrite(layer, **LOSSLESS).model
    assert gates(rewritten) == [None, None]
    assert_runs_alike(layer, rewritten, FEEDS, 1e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"exclude": "weight:up.3"}, "expert_gate_up@0 stay separate.*only some"),
        ({"target": "ort", "block_size": 64}, "block size that divides 64 and 32"),
        ({"target": "ort"}, "share is negative"),
    ],
)
def test_experts_that_cannot_share_a_node_are_reported(options, reason):
    layer = routed_layer(score="Tanh" if "negative" in reason else "Sigmoid")
    with pytest.warns(OnnxqWarning, match=reason):
        rewritten = onnxq.rewrite(layer, compute="float", **options, **LOSSLESS).model
    assert_runs_alike(layer, rewritten, FEEDS, 1e-5)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation_type": "gelu", "normalize_routing_weights": 1},
        {"activation_type": "silu"},
        SWIGLU | {"normalize_routing_weights": 1},
        SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8},
    ],
    ids=str,
)
def test_a_moe_node_is_quantized(attributes):
    layer = moe_layer(**attributes)
    for target, op in zip(TARGETS, ("ExpertMatMul", "QMoE", "DequantizeLinear"), strict=True):
        summary = rewrite(layer, target=target, **LOSSLESS)
        assert op in ops(summary.model) and "MoE" not in ops(summary.model)
        assert not {"up", "down"} & {entry["name"] for entry in summary["skipped"]}
        assert_runs_alike(layer, summary.model, FEEDS, 1e-5)


@pytest.mark.parametrize("attributes", [{}, SWIGLU], ids=str)
def test_a_moe_node_that_declares_its_weights_as_old_files_do(attributes):
    layer = moe_layer(**attributes)
    for tensor in (tensor for tensor in layer.graph.initializer if len(tensor.dims) == 3):
        tensor.dims[1:] = tensor.dims[:0:-1]
    rewritten = rewrite(layer, **LOSSLESS).model
    assert "MoE" not in ops(rewritten)
    assert_runs_alike(layer, rewritten, FEEDS, 1e-5)


def test_a_moe_node_after_an_op_of_unknown_shape_becomes_qmoe():
    layer = moe_layer(**SWIGLU)
    layer.graph.node[0].input[0] = layer.graph.node[1].input[0] = "h"
    layer.graph.node.insert(0, node("FastGelu", ["x"], ["h"], domain="com.microsoft"))
    rewritten = rewrite(layer, target="ort", **LOSSLESS).model
    assert "QMoE" in ops(rewritten)
    assert_runs_alike(layer, rewritten, FEEDS, 1e-5)


def test_compare_lists_each_stack_once(tmp_path):
    source = tmp_path / "moe.onnx"
    onnx.save(moe_layer(weights=normal, **SWIGLU), source)
    np.savez(tmp_path / "x.npz", **FEEDS)
    for target in TARGETS:
        summary = rewrite(source, tmp_path / f"{target}.onnx", target=target, bits=2)
        result = onnxq.compare(source, summary["output"], inputs=tmp_path / "x.npz", by_site=True)
        sites = {entry["site"]: entry for entry in result["sites"]}
        assert sorted(e["site"] for e in result["sites"]) == [
            "expert_down",
            "expert_gate_up",
            "router",
        ]
        assert sites["router"]["own_error"] == 0 < sites["expert_down"]["own_error"] < 1
        assert 2 < sites["expert_down"]["bits_per_weight"] < 8


@pytest.mark.parametrize("target", ["onnxq", "ort"])
def test_a_moe_node_in_float16(target):
    rewritten = rewrite(moe_layer(np.float16, **SWIGLU), target=target, **LOSSLESS).model
    expected = [y.astype(np.float16) for y in run(moe_layer(**SWIGLU), FEEDS)]
    for library in (False, True):
        feeds = {"x": FEEDS["x"].astype(np.float16)}
        assert_close(run(rewritten, feeds, library=library), expected, 3e-3)


@pytest.mark.parametrize(
    "attributes",
    [SWIGLU | {"swiglu_fusion": 2}, {"activation_type": "silu", "linear": True}],
    ids=str,
)
def test_moe_layouts_that_only_a_gpu_runs(attributes):
    layer = moe_layer(**attributes)
    w = {t.name: onnx.numpy_helper.to_array(t) for t in layer.graph.initializer}
    x = FEEDS["x"]
    scores = np.exp(x @ w["router"])
    shares = np.where(scores >= np.sort(scores)[:, -2:-1], scores / scores.sum(1)[:, None], 0)
    gate = np.einsum("tk,enk->ten", x, w["up"]) + w["up_bias"]
    up = np.einsum("tk,enk->ten", x, w["linear"]) if "linear" in w else gate[..., INNER:]
    hidden = gate[..., :INNER] / (1 + np.exp(-gate[..., :INNER])) * up
    each = np.einsum("tek,enk->ten", hidden, w["down"]) + w["down_bias"]
    actual = run(rewrite(layer, **LOSSLESS).model, FEEDS, library=True)
    assert_close(actual, [np.einsum("te,ten->tn", shares, each)], 1e-5)


def test_a_moe_node_stays_if_its_experts_do():
    layer = moe_layer(**SWIGLU)
    layer.graph.node[0].input[0] = layer.graph.node[1].input[0] = "h"
    layer.graph.node.insert(0, node("MatMul", ["x", "w"], ["h"]))
    layer.graph.initializer.append(onnx.numpy_helper.from_array(ternary(HIDDEN, HIDDEN), "w"))
    rewritten = rewrite(layer, exclude="experts", **LOSSLESS).model
    assert ops(rewritten) == ["Int4MatMul", "MatMul", "MoE"]
    assert_runs_alike(layer, rewritten, FEEDS, 1e-5)
    assert ops(rewrite(moe_layer(use_sparse_mixer=1)).model) == ["MatMul", "MoE"]


@pytest.mark.parametrize(
    ("spelling", "x_shape", "chosen_shape", "by_rows"),
    [
        ("x@w", (3, 1, 1, 64), (3, 2), False),
        ("x@w", (3, 5, 64), (3,), False),
        ("x@w", (5, 64), (), False),
        ("x@w", (64,), (2,), False),
        ("x@w.T", (6, 1, 64), (6,), True),
        ("w@x", (6, 64, 1), (6,), True),
        ("w@x", (64, 3), (2, 2), True),
        ("tk,tcnk->tcn", (3, 64), (3, 2), True),
        ("tck,tckn->tcn", (3, 2, 64), (3, 2), False),
    ],
)
def test_a_product_with_gathered_matrices(spelling, x_shape, chosen_shape, by_rows):
    chosen = np.random.default_rng(0).integers(-4, 4, chosen_shape).astype(np.int32)
    feeds = {"x": normal(*x_shape), "chosen": np.asarray(chosen)}
    nodes = [node("Gather", ["stack", "chosen"], ["w"])]
    if "->" in spelling:
        nodes.append(node("Einsum", ["x", "w"], ["y"], equation=spelling))
    else:
        nodes += [node("Transpose", ["w"], ["w.T"], perm=[0, 2, 1])] * ("w.T" in spelling)
        nodes.append(node("MatMul", spelling.split("@"), ["y"]))
    stack = ternary(4, 48, 64) if by_rows else ternary(4, 64, 48)
    layer = model(nodes, feeds, {"stack": stack}, opset=12)
    summary = rewrite(layer, **LOSSLESS)
    assert [entry["name"] for entry in summary["weights"]] == [f"stack.{e}" for e in range(4)]
    assert gates(summary.model) == [None] and not summary["skipped"]
    assert_runs_alike(layer, summary.model, feeds, 1e-5)
