"""Whole models: our own export, a merged decoder, and a machine without ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxq
from tests import graphs, hub_models
from tests.rewriter.attention import forms
from tests.rewriter.attention.forms import Form


def test_an_exported_llama_has_five_nodes_a_layer(tmp_path):
    path = tmp_path / "model.onnx"
    onnxq.export(hub_models.tiny_model("llama"), tmp_path)
    original = onnx.load(path)
    fused, kept = (graphs.rewrite(original, fuse=fuse).model for fuse in (True, False))
    layer = ["QuantMatMul", "Attention", "Int4MatMul", "QuantMatMul", "Int4MatMul"]
    angles = ["Unsqueeze", "Cast", "Mul", "Cos", "Sin"]
    assert graphs.ops(fused) == [*angles, "QuantGather", *layer * 2, "QuantMatMul"]
    assert (fused.graph.input, fused.graph.output) == (original.graph.input, original.graph.output)

    mask = np.ones((2, 9), np.int64)
    mask[1, :3] = 0
    feeds = {"input_ids": np.arange(8).reshape(2, 4), "attention_mask": mask}
    feeds["position_ids"] = mask.cumsum(1)[:, -4:] + 100_000
    for seed, port in enumerate(original.graph.input[3:]):
        feeds[port.name] = graphs.normal(2, 2, 5, 16, seed=seed)
    graphs.assert_runs_alike(kept, fused, feeds, 1e-5, graphs.LEVELS)


def merged(form):
    """The block as both branches of an If, as in optimum's merged decoders."""
    model = forms.build(form)
    graph, branch = model.graph, onnx.GraphProto(name="branch")
    branch.node.extend(graph.node)
    branch.output.extend(graph.output)
    del graph.node[:]
    for output in graph.output:
        output.name += ".out"
    results = [output.name for output in graph.output]
    graph.node.append(graphs.node("If", ["use"], results, then_branch=branch, else_branch=branch))
    graph.input.append(graphs.declare("use", np.ones(1, bool)))
    return model


def test_attention_in_a_branch():
    form = Form(pairs=8, window=4, norms="qk")
    original = merged(form)
    summary = graphs.rewrite(original, **graphs.LOSSLESS)
    assert graphs.ops(summary.model).count("Attention") == 2
    for taken in (True, False):
        feeds = forms.feeds(form, np.ones((2, 8), np.int64), 3) | {"use": np.array([taken])}
        graphs.assert_runs_alike(original, summary.model, feeds, 1e-5)
    with pytest.raises(onnxq.InputError, match="straight from the model's inputs to its outputs"):
        graphs.rewrite(original, cache="int8")


def test_probes_need_neither_onnx_runtime_nor_torch(tmp_path):
    onnx.save(forms.build(Form(pairs=8)), tmp_path / "model.onnx")
    program = (
        "import sys; sys.modules.update(onnxruntime=None, torch=None); import onnxq;"
        "print(onnxq.rewrite('model.onnx')['attention'][0]['features'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == "['causal', 'padding', 'RoPE', 'float32 cache']"
