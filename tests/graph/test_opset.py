"""Raising the opset converts the other nodes properly."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxq import InputError
from onnxq.graph.opset_changes import CONVERTED, REVIEWED_OPSET, needs_converting
from onnxq.graph.schemas import schema_of
from tests import graphs
from tests.graphs import LOSSLESS, node, normal, ternary

REDUCTIONS = [op for op, version in sorted(CONVERTED) if op.startswith("Reduce") and version == 18]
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
    "top k": (9, [node("TopK", ["h"], ["y", "order"], k=3)]),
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
AFTER_UNKNOWN = node("Gelu", ["h"], ["g"], domain="com.microsoft")
ONE_NODE = [
    *((17, op, "size", {"axes": [1, -1]}) for op in REDUCTIONS),
    *((17, op, "h", {}) for op in ("ReduceMax", "ReduceMean")),
    *((11, op, "h", {"axis": axis}) for op in ("Softmax", "Hardmax") for axis in (0, -1, -2, 3)),
    (12, "LogSoftmax", "h", {"axis": 2}),
    (12, "ReduceSum", "h", {}),
    (11, "Squeeze", "h", {}),
    (10, "Clip", "h", {}),
    (10, "Clip", "h", {"min": -0.5, "max": 0.5}),
    (10, "Pad", "h", {"pads": [0, 0, 1, 1, 0, 0, 0, 2], "mode": "reflect"}),
    (10, "Pad", "h", {"pads": [0, 0, 1, -1, 0, 0, 0, 2]}),
    (9, "Slice", "h", {"starts": [0, 1], "ends": [1, 99]}),
    (7, "Dropout", "h", {}),
    (7, "BatchNormalization", "h ones ones ones ones", {"spatial": 1}),
    (7, "Upsample", "h", {"scales": [1.0, 1.0, 2.0, 3.0]}),
    (7, "Upsample", "h", {"scales": [1.0, 1.0, 1.5, 1.3], "mode": "linear"}),
    (9, "Upsample", "h larger", {}),
    (10, "Resize", "h smaller", {"mode": "linear"}),
    (11, "Resize", "h empty empty sizes", {"mode": "cubic"}),
    (9, "Scatter", "h places updates", {"axis": 1}),
    (9, "OneHot", "images depth pair", {}),
    (9, "ThresholdedRelu", "h", {}),
    (9, "DepthToSpace", "h", {"blocksize": 2}),
    (9, "AveragePool", "h", {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0]}),
    (9, "ConvTranspose", "h kernel", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    (11, "LpPool", "h", {"kernel_shape": [2, 2]}),
    (10, "RoiAlign", "h boxes images", {"output_height": 2, "output_width": 2}),
    *((16, "GridSample", "h grid", {"mode": mode}) for mode in ("bilinear", "bicubic", "nearest")),
    (16, "GridSample", "h grid", {}),
    (18, "GroupNormalization", "h pair pair", {"num_groups": 2}),
    (18, "GroupNormalization", "h ones ones", {"num_groups": 4}),
]
for opset, op, inputs, attributes in ONE_NODE:
    lone = node(op, inputs.split(), ["y"], **attributes)
    OLD_NODES[f"{op}-{opset}({inputs}) {attributes}"] = (opset, [lone])
for attributes in ({}, {"axis": 2}, {"onesided": 1}):
    real = node("Reshape", ["h", "signal"], ["r"])
    OLD_NODES[f"DFT {attributes}"] = (17, [real, node("DFT", ["r"], ["y"], **attributes)])
for op, attributes in (("Clip", {"max": 0.1}), ("Pad", {"pads": [1] * 8, "value": 2.0})):
    for unknown in ([], [node("Gelu", ["c"], ["g"], domain="com.microsoft")]):
        OLD_NODES[f"{op} in float16, type known: {not unknown}"] = (
            10,
            [
                node("Cast", ["h"], ["c"], to=TensorProto.FLOAT16),
                *unknown,
                node(op, ["g" if unknown else "c"], ["r"], **attributes),
                node("Cast", ["r"], ["y"], to=TensorProto.FLOAT),
            ],
        )
OLD_NODES["dropout's mask"] = (9, [node("Dropout", ["h"], ["y", "mask"])])
OLD_NODES["even split, opset 11"] = (11, [node("Split", ["h"], ["a", "y"], axis=-1)])
OLD_NODES["split by input"] = (13, [node("Split", ["h", "widths"], ["a", "y"], axis=1)])
OLD_NODES["split by absent input"] = (13, [node("Split", ["h", ""], ["a", "y"], axis=1)])
for last in ("ReduceMean", "Hardmax", "LogSoftmax"):
    OLD_NODES[f"{last} after an unknown type"] = (11, [AFTER_UNKNOWN, node(last, ["g"], ["y"])])

CONSTANTS = {
    "w": ternary(64, 32),
    "scales": np.float32([1, 1, 2, 2]),
    "larger": np.float32([1, 1, 1.7, 1.3]),
    "smaller": np.float32([1, 1, 1, 0.6]),
    "empty": np.float32([]),
    "sizes": [2, 4, 5, 20],
    "signal": [2, 12, 32, 1],
    "widths": [1, 3],
    "ones": np.float32([1, 2, 3, 4]),
    "pair": np.float32([0.5, 2]),
    "gain": normal(32),
    "flag": True,
    "places": [[[[1, 3, -1]]]],
    "depth": 4,
    "updates": normal(1, 1, 1, 3),
    "kernel": normal(4, 2, 3, 3),
    "boxes": np.float32([[0, 0, 20, 2], [3.5, 0.5, 9, 2]]),
    "images": [0, 1],
    "grid": normal(2, 3, 5, 2) / 2,
}


def old_model(name):
    opset, nodes = {**OLD_NODES, **REFUSED}[name]
    opsets = [helper.make_opsetid("", opset)]
    functions = [helper.make_function("local", "Soft", "h", "y", [SOFTMAX], opsets)]
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Abs", ["h"], ["size"]), *nodes]
    return graphs.model(
        nodes, FEEDS, CONSTANTS, opset=opset, functions=functions if "function" in name else []
    )


REFUSED = {
    "along an axis": (6, [node("Add", ["h", "ones"], ["y"], broadcast=1, axis=1)]),
    "changed at opset 7": (6, [node("PRelu", ["h", "ones"], ["y"])]),
    "changed at opset 9": (8, [node("MeanVarianceNormalization", ["h"], ["y"])]),
    "no such op from opset 10": (9, [node("ImageScaler", ["h"], ["y"], bias=[1.0] * 4)]),
    "training outputs": (9, [node("BatchNormalization", ["h", *["ones"] * 4], [*"yabcd"])]),
    "each position": (7, [node("BatchNormalization", ["h", *["ones"] * 4], ["y"], spatial=0)]),
    "tf_half_pixel_for_nn": (
        11,
        [
            node(
                "Resize",
                ["h", "empty", "scales"],
                ["y"],
                coordinate_transformation_mode="tf_half_pixel_for_nn",
            )
        ],
    ),
}


@pytest.mark.parametrize("name", OLD_NODES)
def test_old_nodes_keep_their_meaning(name):
    original = old_model(name)
    original.graph.node[0].metadata_props.add(key="kept", value="yes")
    rewritten = graphs.rewrite(original, target="qdq", **LOSSLESS).model
    assert rewritten.opset_import[0].version == 21
    assert original.graph.node[0].metadata_props in [n.metadata_props for n in rewritten.graph.node]
    graphs.assert_runs_alike(original, rewritten, FEEDS)
    if original.graph.output[0].type.tensor_type.HasField("shape"):
        onnx.checker.check_model(rewritten, full_check=True)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_converted_is_refused(cause):
    with pytest.raises(InputError, match=f"cannot raise the opset .* node .*{cause}"):
        graphs.rewrite(old_model(cause), target="qdq")


@pytest.mark.parametrize(("op", "function"), [("Add", np.add), ("Div", np.divide)])
def test_broadcasting_as_before_opset_7(op, function):
    nodes = [node("MatMul", "xw", "h"), node(op, ["h", "gain"], ["y"], broadcast=1)]
    rewritten = graphs.rewrite(graphs.model(nodes, FEEDS, CONSTANTS, opset=6), **LOSSLESS).model
    expected = function(FEEDS["x"] @ CONSTANTS["w"], CONSTANTS["gain"])
    graphs.assert_close(graphs.run(rewritten, FEEDS), [expected])


def test_every_change_since_opset_7_is_accounted_for():
    """Opset 7 is the oldest that ONNX Runtime runs, so each later conversion has a case above."""
    refused, converted = set(), set()
    for schema in onnx.defs.get_all_schemas_with_history():
        op, version = schema.name, schema.since_version
        if not schema.domain and 7 < version <= REVIEWED_OPSET and schema_of(op, version - 1):
            try:
                if needs_converting(node(op, ["x"], ["y"]), version - 1, version):
                    converted.add((op, version))
            except InputError:
                refused.add((op, version))
    tried = [(n.op_type, opset) for opset, nodes in OLD_NODES.values() for n in nodes]
    assert refused == {("Scan", 9)}
    assert converted == {change for change in CONVERTED if change[1] > 7}
    for op, version in converted:
        assert any(name == op and opset < version for name, opset in tried), (op, version)
