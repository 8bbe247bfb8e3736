"""No slow path is silent, and the slowest is avoided."""

import numpy as np
import pytest

import onnxq
from onnxq.rewriter.printing import print_summary
from onnxq.rewriter.targets import ort
from tests import graphs
from tests.graphs import LEVELS, node, normal


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(("target", "bits"), [("onnxq", 8), ("onnxq", 6), ("ort", 8)])
def test_float_compute_over_4_bits_is_a_matmul_by_a_constant(target, bits, opset, tmp_path):
    """An 8-bit MatMulNBits would dequantize its whole weight on every run."""
    original, feeds = graphs.linear(70, opset=opset)
    summary = graphs.rewrite(original, target=target, bits=bits, compute="float")
    assert not graphs.large_floats(summary.model)
    assert graphs.optimized_ops(summary.model, tmp_path) == ["MatMul"]
    graphs.assert_runs_alike(original, summary.model, feeds, 2.0 ** (2 - bits), LEVELS)
    assert any("float model's speed and memory" in line for line in summary["slow_paths"])


def test_a_matrix_too_large_to_fold_is_expanded_in_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(ort, "_MOST_FOLDED", 64 * 20)
    original, feeds = graphs.linear(64, 48)
    proto = graphs.rewrite(original, target="ort", bits=8).model
    assert graphs.optimized_ops(proto, tmp_path) == [*["MatMul"] * 3, "Concat"]
    graphs.assert_runs_alike(original, proto, feeds, 0.01)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, None),
        ({"target": "ort"}, None),
        ({"compute": "float"}, "--compute int8 is faster"),
        ({"bits": 6}, "Without onnxq's library, ONNX Runtime multiplies"),
        ({"target": "qdq"}, "dequantizes all of"),
        ({"sites": "weights,linear_in"}, "only add time"),
    ],
    ids=str,
)
def test_the_summary_names_a_slow_choice(tied_llama, options, said, capsys):
    summary = graphs.rewrite(tied_llama, dry_run=True, **{"compute": "int8"} | options)
    assert bool(summary["slow_paths"]) == bool(said)
    print_summary(summary)
    assert not said or said in " ".join(capsys.readouterr().out.split())


def test_the_summary_names_a_node_that_needs_the_float_matrix():
    nodes = [node("Einsum", "xw", "y", equation="ik,kj->ji")]
    summary = onnxq.rewrite(graphs.model(nodes, {"x": normal(3, 64)}, {"w": normal(64, 48)}))
    assert ["need a float matrix" in line for line in summary["slow_paths"]] == [True]


@pytest.mark.parametrize("options", [{}, {"target": "qdq", "block_size": 64}], ids=str)
def test_an_encoder_is_told_only_what_applies_to_it(options):
    b = graphs.Builder()
    encoder = b.model(b.block("x"))
    encoder.graph.input[0].CopyFrom(graphs.declare("x", np.float32([]), ["b", "t", graphs.WIDTH]))
    summary = graphs.rewrite(encoder, dry_run=True, compute="int8", **options)
    (advice,) = summary["advice"]
    assert "--calibration" in advice and "self" not in advice
    is_warned = any("expands an encoder's linears" in line for line in summary["slow_paths"])
    assert is_warned == (summary["target"] != "qdq")
