"""graphsurgeon's `layer`, `cleanup` and `toposort` work on our graphs, subgraphs included."""

import numpy as np
import onnx
import pytest

from onnxq import InputError
from onnxq.graph import load, to_proto
from tests import graphs
from tests.graphs import node, normal

FEEDS = {"x": normal(3, 8), "flag": np.array(True)}


@pytest.fixture
def model():
    """Both branches have a `t`, and only a branch reads `h` and `gain`."""
    scaled = graphs.graph([node("Mul", ["h", "gain"], "t")], outputs="t")
    shifted = graphs.graph([node("Add", "xc", "t")], constants={"c": normal(8)}, outputs="t")
    choice = node("If", ["flag"], "y", then_branch=scaled, else_branch=shifted)
    constants = {"w": normal(8, 8), "gain": normal(8)}
    return load(graphs.model([node("MatMul", "xw", "h"), choice], FEEDS, constants))


def test_cleanup_keeps_what_only_a_subgraph_reads(model):
    model.graph.cleanup().toposort()
    assert to_proto(model) == model.proto


def test_a_new_layer_is_sorted_in_and_what_it_replaces_is_removed(model):
    graph = model.graph
    (shifted,) = graph.layer(op="Add", inputs=[graph.inputs[0], [1.0]], outputs=["h"])
    (reader,) = (n for n in model.nodes() if n.op == "Mul")
    reader.inputs[0] = shifted
    graph.cleanup().toposort()

    assert [n.op for n in graph.nodes] == ["Add", "If"] and shifted.name != "h"
    proto = to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert "w" not in [tensor.name for tensor in proto.graph.initializer]
    graphs.assert_close(graphs.run(proto, FEEDS), [(FEEDS["x"] + 1) * normal(8)], 1e-6)


def test_cleanup_removes_a_subgraphs_dead_initializer(model):
    (add,) = (n for n in model.nodes() if n.op == "Add")
    add.inputs[1] = add.inputs[0]
    model.graph.cleanup()
    assert not add.graph.initializers and len(model.graph.initializers) == 2


def test_toposort_names_a_cycle(model):
    product, choice = model.graph.nodes
    product.inputs[0] = choice.outputs[0]
    with pytest.raises(InputError, match="cycle"):
        model.graph.toposort()
