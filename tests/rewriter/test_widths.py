"""Weights of 2, 3, 5 and 6 bits, which stock ONNX Runtime has no kernels for."""

import numpy as np
import pytest
from onnx import helper

import onnxq
from onnxq import OnnxqWarning
from onnxq.graph import storage
from tests import graphs
from tests.graphs import LEVELS, TARGETS, node, normal

WIDTHS = (2, 3, 5, 6)
GRIDS = [
    {"block_size": 16, "symmetric": False},
    {"block_size": 32, "symmetric": True},
    {"block_size": "channel", "symmetric": False},
    {"block_size": "tensor", "symmetric": False},
]
FEEDS = {"ids": np.array([[3, -1, 0], [7, 7, 20]])}


def lookup_and_product(table, weight, opset=17):
    nodes = [node("Gather", ["e", "ids"], "x"), node("MatMul", "xw", "y")]
    return graphs.model(nodes, FEEDS, {"e": table, "w": weight}, "xy", opset=opset)


def rewritten(proto, bits, folder, **options):
    (folder / "r.toml").write_text(f'[[rule]]\nsites = "embed"\nbits = {bits}')
    return graphs.rewrite(proto, bits=bits, method="search", recipe=folder / "r.toml", **options)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(
    ("target", "opset"), [("onnxq", 9), ("onnxq", 11), ("onnxq", 17), ("ort", 17), ("qdq", 21)]
)
def test_every_target_computes_with_the_quantizers_values(target, opset, bits, grid, tmp_path):
    table, weight = normal(21, 171), normal(171, 23, seed=1)
    summary = rewritten(
        lookup_and_product(table, weight, opset), bits, tmp_path, target=target, **grid
    )
    assert [entry["bits"] for entry in summary["weights"]] == [bits, bits]
    assert summary["opset"] == opset
    exact = lookup_and_product(
        onnxq.quantize(table, bits=bits, axis=1, **grid).dequantize(),
        onnxq.quantize(weight, bits=bits, **grid).dequantize(),
    )
    graphs.assert_runs_alike(exact, summary.model, FEEDS, 1e-4, [LEVELS[0], LEVELS[-1]])

    stored = (t for t in summary.model.graph.initializer if "/constant" not in t.name)
    if target != "qdq":  # whose zero points share bytes across rows
        assert sum(map(storage.byte_size, stored)) == sum(e["bytes"] for e in summary["weights"])


@pytest.mark.parametrize("bits", WIDTHS)
def test_stock_onnx_runtime_widens_the_codes_once(bits, tmp_path):
    original = lookup_and_product(normal(21, 192), normal(192, 24))
    proto = rewritten(original, bits, tmp_path, compute="int8").model
    ops = graphs.optimized_ops(proto, tmp_path)
    assert ops == ["GatherBlockQuantized", "MatMulNBits"]
    graphs.assert_runs_alike(proto, proto, FEEDS, 0.02, LEVELS)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("bits", "stored"), [(3, 4), (6, 8)])
def test_other_targets_store_the_next_width_up_and_say_so(target, bits, stored):
    original, _ = graphs.linear()
    with pytest.warns(OnnxqWarning, match=f"no {bits}-bit weights, so they are stored in {stored}"):
        summary = onnxq.rewrite(original, target=target, bits=bits, symmetric=True)
    wider = onnxq.rewrite(original, target=target, bits=stored, symmetric=True)
    assert summary["bits_per_weight"] == wider["bits_per_weight"]
    assert graphs.ops(summary.model) == graphs.ops(wider.model)


def test_each_width_takes_its_own_bits():
    for bits in (2, 3, 4, 5, 6, 8):
        summary = onnxq.rewrite(graphs.linear(256)[0], bits=bits, symmetric=True)
        assert summary["bits_per_weight"] == bits + 16 / 32
        (product,) = summary.model.graph.node
        attributes = {a.name: helper.get_attribute_value(a) for a in product.attribute}
        assert product.op_type == f"Int{bits}MatMul" or attributes["bits"] == bits
    with pytest.raises(onnxq.InputError, match="bits"):
        onnxq.rewrite(graphs.linear()[0], bits=7)
