"""What the rewrite does not touch comes through unchanged."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases

from onnxq import InputError
from onnxq.graph import load, storage, to_proto
from tests import graphs
from tests.graphs import TARGETS, node, normal


def test_onnxs_own_test_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        cases = [*node_cases.collect_testcases(None), *model_cases.collect_testcases()]
    models = {case.name: case.model for case in cases if case.model is not None}
    assert len(models) > 1000
    changed = [name for name, proto in models.items() if graphs.rewrite(proto).model != proto]
    assert not changed


def decorated_model():
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.ones(1, np.float32), "sparse"),
        numpy_helper.from_array(np.zeros(1, np.int64)),
        [4],
    )
    unknown = node(
        "Mystery",
        ["h", "", "sparse", "default", "maybe"],
        ["y", "", "unused"],
        domain="vendor",
        doc_string="node doc",
        overload="second",
        blob=b"\xff\xfe",
        table=numpy_helper.from_array(normal(40, 40)),
        tables=[helper.make_tensor("t", TensorProto.FLOAT8E4M3FNUZ, [1], [1.0])],
        holes=sparse,
        kind=helper.make_tensor_type_proto(TensorProto.INT4, [2]),
    )
    unknown.attribute.append(helper.make_attribute("none", [], attr_type=onnx.AttributeProto.INTS))
    unknown.metadata_props.add(key="k", value="v")
    nodes = [node("MatMul", ["x", "w"], ["h"]), unknown, node("Neg", ["x"], ["dead"])]
    function = helper.make_function(
        "vendor", "Spare", ["a"], ["b"], [node("Erf", ["a"], ["b"])], [helper.make_opsetid("", 21)]
    )
    constants = {"w": normal(64, 48), "default": normal(2), "orphan": normal(3)}
    feeds = {"x": normal(3, 64), "default": normal(2)}
    proto = graphs.model(nodes, feeds, constants, opset=21, functions=[function])
    graph = proto.graph
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    graph.input[0].doc_string, graph.doc_string, proto.doc_string = "input", "graph", "model"
    optional = helper.make_optional_type_proto(graph.input[0].type)
    graph.input.append(helper.make_value_info("maybe", optional))
    graph.sparse_initializer.append(sparse)
    graph.quantization_annotation.add(tensor_name="y")
    graph.metadata_props.add(key="graph", value="note")
    graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.FLOAT, ["batch", 48]))
    proto.model_version, proto.domain, proto.producer_name = 7, "org.example", "latin1-X"
    proto.metadata_props.add(key="licence", value="MIT")
    return onnx.load_from_string(proto.SerializeToString().replace(b"latin1-X", b"latin1-\xe9"))


@pytest.mark.parametrize("target", TARGETS)
def test_everything_else_survives_a_rewrite(target, tmp_path):
    original = decorated_model()
    (tmp_path / "m.onnx").write_bytes(original.SerializeToString())
    result = graphs.rewrite(tmp_path / "m.onnx", target=target).model
    assert list(result.graph.node[-2:]) == list(original.graph.node[1:])
    assert list(result.graph.initializer[:2]) == list(original.graph.initializer[1:])
    for field in ("functions", "metadata_props", "opset_import"):
        del getattr(result, field)[len(getattr(original, field)) :]
    for proto in (result, original):
        proto.graph.ClearField("node")
        proto.graph.ClearField("initializer")
    assert result == original


def test_unsorted_nodes_are_sorted():
    nodes = [node("Neg", ["h"], ["y"]), node("Abs", ["x"], ["h"])]
    assert graphs.ops(to_proto(load(graphs.model(nodes, {"x": normal(2)}, {})))) == ["Abs", "Neg"]


def test_inline_weights_stay_on_disk(tmp_path):
    weight = numpy_helper.from_array(normal(64, 64))
    branch = graphs.graph(
        [node("Constant", [], ["y"], value=weight)], constants={"w": normal(64, 64)}
    )
    nodes = [node("If", ["flag"], ["z"], then_branch=branch, else_branch=branch)]
    onnx.save(graphs.model(nodes, {"flag": np.array(True)}, {}, ["z"]), tmp_path / "m.onnx")
    proto = load(tmp_path / "m.onnx").proto
    assert proto.ByteSize() < 2000
    tensors = [tensor for tensor, _ in storage.stored_tensors(proto)]
    assert len(tensors) == 4
    for tensor in tensors:
        np.testing.assert_array_equal(storage.read(tensor), normal(64, 64))


def calling(names_and_callees):
    opsets = [helper.make_opsetid("local", 1)]
    functions = [
        helper.make_function(
            "local",
            name,
            ["a"],
            ["b0"],
            [node(callee, ["a"], [f"b{i}"], domain="local") for i, callee in enumerate(callees)],
            opsets,
        )
        for name, callees in names_and_callees
    ]
    proto = graphs.model([node("f0", ["x"], ["y"], domain="local")], {"x": normal(2)}, {})
    proto.functions.extend(functions)
    return proto


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([("f0", ["f1"]), ("f1", ["f0"])], "cycle"),
        ([(f"f{i}", [f"f{i + 1}"]) for i in range(2000)], "nested deeper"),
        ([(f"f{i}", [f"f{i + 1}"] * 10) for i in range(12)], "expand to over"),
    ],
)
def test_runaway_functions_are_refused(functions, message):
    with pytest.raises(InputError, match=message):
        load(calling(functions))


def test_a_huge_computed_constant_is_not_computed():
    nodes = [node("Expand", ["row", "shape"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    constants = {"row": normal(2000), "shape": [10**9, 2000]}
    summary = graphs.rewrite(
        graphs.model(nodes, {"x": np.zeros((0, 10**9), np.float32)}, constants)
    )
    assert "the limit" in summary["skipped"][0]["reason"]


@pytest.mark.parametrize("seed", range(150))
def test_damaged_bytes_give_an_input_error_or_a_result(seed, tmp_path):
    rng = np.random.default_rng(seed)
    data = bytearray(decorated_model().SerializeToString())
    # The structure is at the two ends; the middle is mostly weights.
    for position in rng.integers(-500, 300, rng.integers(1, 4)):
        data[position] = rng.integers(256)
    (tmp_path / "m.onnx").write_bytes(data)
    try:
        graphs.rewrite(tmp_path / "m.onnx", target=TARGETS[seed % 3])
    except InputError:
        assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    else:
        assert onnx.load(tmp_path / "m.int4.onnx", load_external_data=False).HasField("graph")
