"""Raising the opset converts the other nodes properly."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests import graphs
from tests.graphs import LOSSLESS, node, normal, ternary

FEEDS = {"x": normal(2, 4, 3, 64)}
SOFTMAX = node("Softmax", ["h"], ["y"], axis=1)
IN_BRANCH = graphs.graph([node("ReduceSum", ["h"], ["r"], axes=[2])], outputs=["r"])
OLD_NODES = {
    "softmax": (11, [SOFTMAX]),
    "log softmax": (11, [node("LogSoftmax", ["h"], ["y"])]),
    "hardmax": (11, [node("Hardmax", ["h"], ["y"])]),
    "reduce": (11, [node("ReduceMean", ["h"], ["y"], axes=[-1], keepdims=0)]),
    "axes": (
        11,
        [node("Unsqueeze", ["h"], ["u"], axes=[0, 2]), node("Squeeze", ["u"], ["y"], axes=[2])],
    ),
    "split": (11, [node("Split", ["h"], ["a", "y"], axis=1, split=[1, 3])]),
    "even split": (13, [node("Split", ["h"], ["a", "y"], axis=1)]),
    "clip": (9, [node("Clip", ["h"], ["y"], max=0.1)]),
    "pad": (9, [node("Pad", ["h"], ["y"], pads=[0, 0, 0, 1, 0, 0, 0, 2], value=3.0)]),
    "slice": (9, [node("Slice", ["h"], ["y"], starts=[1], ends=[3], axes=[1])]),
    "top k": (9, [node("TopK", ["h"], ["y", "places"], k=3)]),
    "dropout": (10, [node("Dropout", ["h"], ["y"], ratio=0.3)]),
    "upsample": (9, [node("Upsample", ["h", "scales"], ["y"], mode="nearest")]),
    "linear upsample": (9, [node("Upsample", ["h", "scales"], ["y"], mode="linear")]),
    "resize": (10, [node("Resize", ["h", "scales"], ["y"], mode="linear")]),
    "enlarge": (10, [node("Resize", ["h", "larger"], ["y"])]),
    "shrink": (10, [node("Resize", ["h", "smaller"], ["y"])]),
    "pool": (10, [node("MaxPool", ["h"], ["y", ""], kernel_shape=[2, 2])]),
    "batch norm": (9, [node("BatchNormalization", ["h", *["ones"] * 4], ["y"])]),
    "runtime's own op": (14, [node("SimplifiedLayerNormalization", ["h", "gain"], ["y"])]),
    "early layer norm": (14, [node("LayerNormalization", ["h", "gain"], ["y"])]),
    "after an unknown type": (
        11,
        [node("Gelu", ["h"], ["g"], domain="com.microsoft"), node("Softmax", ["g"], ["y"], axis=2)],
    ),
    "in a branch": (
        11,
        [node("If", ["flag"], ["y"], then_branch=IN_BRANCH, else_branch=IN_BRANCH)],
    ),
    "in a function": (11, [node("Soft", ["h"], ["y"], domain="local")]),
}


@pytest.mark.parametrize("name", OLD_NODES)
def test_old_nodes_keep_their_meaning(name):
    opset, nodes = OLD_NODES[name]
    soft = helper.make_function(
        "local", "Soft", "h", "y", [SOFTMAX], [helper.make_opsetid("", opset)]
    )
    constants = {
        "w": ternary(64, 32),
        "scales": np.float32([1, 1, 2, 2]),
        "larger": np.float32([1, 1, 1.7, 1.3]),
        "smaller": np.float32([1, 1, 1, 0.6]),
        "ones": np.ones(4, np.float32),
        "gain": normal(32),
        "flag": True,
    }
    original = graphs.model(
        [node("MatMul", ["x", "w"], ["h"]), *nodes],
        FEEDS,
        constants,
        opset=opset,
        functions=[soft] if "function" in name else [],
    )
    original.graph.node[0].metadata_props.add(key="kept", value="yes")
    rewritten = graphs.rewrite(original, target="qdq", **LOSSLESS).model
    assert rewritten.opset_import[0].version == 21
    assert original.graph.node[0].metadata_props in [n.metadata_props for n in rewritten.graph.node]
    graphs.assert_runs_alike(original, rewritten, FEEDS)
    if name not in ("runtime's own op", "after an unknown type", "early layer norm"):
        onnx.checker.check_model(rewritten, full_check=True)
