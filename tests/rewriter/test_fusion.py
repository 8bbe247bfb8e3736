import math

import numpy as np
import pytest
from onnx import helper

from tests import graphs
from tests.graphs import node, normal

IDS = {"input_ids": np.random.default_rng(0).integers(0, 256, (2, 9))}
NUMBERS = {"half": 0.5, "one": 1, "root": math.sqrt(2), "three": 3, "c": 0.044715, "d": 0.7978846}
SILU = [node("Sigmoid", ["g"], ["s"]), node("Mul", ["g", "s"], ["a"])]
HALF_OF_ONE_PLUS = [
    node("Add", ["e", "one"], ["p"]),
    node("Mul", ["g", "p"], ["q"]),
    node("Mul", ["half", "q"], ["a"]),
]
ACTIVATIONS = {
    "silu": ("silu", SILU),
    "quick": ("silu", [node("QuickGelu", ["g"], ["a"], domain="com.microsoft", alpha=1.0)]),
    "gelu": ("gelu", [node("Gelu", ["g"], ["a"])]),
    "gelu op, tanh": ("gelu_tanh", [node("Gelu", ["g"], ["a"], approximate="tanh")]),
    "erf": (
        "gelu",
        [node("Div", ["g", "root"], ["r"]), node("Erf", ["r"], ["e"]), *HALF_OF_ONE_PLUS],
    ),
    "tanh": (
        "gelu_tanh",
        [
            node("Pow", ["g", "three"], ["cube"]),
            node("Mul", ["cube", "c"], ["small"]),
            node("Add", ["g", "small"], ["sum"]),
            node("Mul", ["sum", "d"], ["r"]),
            node("Tanh", ["r"], ["e"]),
            *HALF_OF_ONE_PLUS,
        ],
    ),
    "nearly gelu": (None, [node("QuickGelu", ["g"], ["a"], domain="com.microsoft")]),
    "relu": (None, [node("Relu", ["g"], ["a"])]),
}


def tagged(proto, site):
    proto.metadata_props.add(key="onnxq.site", value=site)
    return proto


def gated_mlp(activation, outputs=("y",), dtype=np.float32):
    feeds = {"x": normal(5, 70, dtype=dtype)}
    nodes = [
        tagged(node("MatMul", ["x", "wg"], ["g0"]), "mlp_gate"),
        node("Add", ["g0", "bias"], ["g"]),
        tagged(node("MatMul", ["x", "wu"], ["u"]), "mlp_up"),
        *activation,
        node("Mul", ["u", "a"], ["y"]),
    ]
    constants = {
        "wg": normal(70, 33) / 8,
        "wu": normal(70, 33, seed=1),
        "bias": normal(33),
        **NUMBERS,
    }
    constants = {name: np.asarray(value, dtype) for name, value in constants.items()}
    return graphs.model(nodes, feeds, constants, outputs, opset=20, dtype=dtype), feeds


def gates(proto):
    attributes = [a for n in proto.graph.node for a in n.attribute if a.name == "gate"]
    return [helper.get_attribute_value(attribute).decode() for attribute in attributes]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 5e-3)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gate_is_known_by_what_it_computes(name, dtype, tolerance):
    expected, activation = ACTIVATIONS[name]
    original, feeds = gated_mlp(activation, dtype=dtype)
    fused = graphs.rewrite(original).model
    assert gates(fused) == ([expected] if expected else [])
    assert graphs.ops(fused).count("Int4MatMul") == 1
    graphs.assert_runs_alike(graphs.rewrite(original, fuse=False).model, fused, feeds, tolerance)


@pytest.mark.parametrize("seen", ["g0", "g", "s", "a", "u"])
def test_a_value_that_is_returned_or_rounded_is_not_swallowed(seen):
    for outputs, sites in ((["y", seen], "weights"), (["y"], f"weights,tensor:{seen}")):
        original, feeds = gated_mlp(SILU, outputs)
        fused, unfused = (
            graphs.rewrite(original, sites=sites, fuse=f).model for f in (True, False)
        )
        assert not gates(fused)
        graphs.assert_runs_alike(unfused, fused, feeds, 1e-3)


@pytest.mark.parametrize(
    ("options", "fusions", "products"),
    [
        ({}, (2, 2, 4), 9),
        ({"block_size": "channel"}, (2, 2, 4), 9),
        ({"block_size": "tensor"}, (0, 0, 4), 15),
        ({"sites": "weights,linear_in"}, (2, 2, 4), 9),
        ({"sites": "weights,attn_q_in"}, (2, 2, 4), 11),
        ({"sites": "weights,mlp_act_in@0"}, (1, 3, 4), 9),
        ({"sites": "weights,add_mlp_in_fx"}, (2, 2, 2), 9),
        ({"sites": "weights,add_mlp_in_re,attn_k_out"}, (2, 2, 4), 9),
        ({"exclude": "mlp_up@1,attn_k"}, (1, 2, 4), 9),
    ],
    ids=str,
)
def test_fused_and_unfused_llamas_agree(tied_llama, tmp_path, options, fusions, products):
    fused = graphs.rewrite(tied_llama, tmp_path / "fused.onnx", **options)
    unfused = graphs.rewrite(tied_llama, tmp_path / "unfused.onnx", fuse=False, **options)
    assert tuple(fused["fusions"][kind] for kind in ("gate", "split", "residual")) == fusions
    assert not any(unfused["fusions"].values())
    assert sum(op in ("Int4MatMul", "QuantMatMul") for op in graphs.ops(fused.model)) == products
    # A last-bit difference can move a rounded activation by a whole step.
    tolerance = 5e-3 if fused["activations"] else 1e-5
    graphs.assert_runs_alike(unfused.model, fused.model, IDS, tolerance)


@pytest.mark.parametrize("shape", [(1, 48), ("rows", 48), (None, 48)])
def test_an_add_that_may_broadcast_is_not_a_residual(shape):
    feeds = {"x": normal(3, 64), "skip": normal(1, 48)}
    nodes = [
        tagged(node("MatMul", ["x", "w"], ["p"]), "mlp_down"),
        node("Add", ["p", "skip"], ["y"]),
    ]
    original = graphs.model(nodes, feeds, {"w": graphs.ternary(64, 48)})
    original.graph.input[1].CopyFrom(graphs.declare("skip", feeds["skip"], shape))
    summary = graphs.rewrite(original, **graphs.LOSSLESS)
    assert summary["fusions"]["residual"] == 0
    graphs.assert_runs_alike(original, summary.model, feeds)
