"""Export the small Llama, rewrite it, and check it against torch and across runtimes."""

import sys

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import onnxq
from models.export import export
from models.llama import Config, Llama
from onnxq.graph import storage
from tests import graphs

IDS = {"input_ids": np.random.default_rng(1).integers(0, 256, (3, 21))}


def with_quantized_weights(model):
    tables = [m for m in model.modules() if hasattr(m, "weight") and m.weight.ndim == 2]
    for weight in {id(module.weight): module.weight for module in tables}.values():
        is_table = len(weight) == 256
        options = {"bits": 8, "symmetric": True} if is_table else {}
        quantized = onnxq.quantize(weight.detach().numpy(), axis=1, **options)
        weight.data = torch.from_numpy(quantized.dequantize())
    return model


@pytest.mark.parametrize(("dynamo", "tied"), [(True, True), (False, False)])
def test_export_rewrite_and_compare_with_torch(tmp_path, dynamo, tied):
    path = export(Llama(Config(tied=tied)), tmp_path, dynamo=dynamo)
    with torch.no_grad():
        expected = with_quantized_weights(Llama(Config(tied=tied)))(torch.tensor(IDS["input_ids"]))
    expected = [expected.numpy()]
    assert np.linalg.norm(graphs.run(path, IDS)[0] - expected) > 0.05 * np.linalg.norm(expected)
    for compute, tolerance in (("float", 1e-5), ("int8", 0.03)):
        summary = onnxq.rewrite(path, compute=compute)
        assert len(summary["weights"]) == (15 if tied else 16)
        onnx.checker.check_model(summary["output"], full_check=True)
        graphs.assert_close(onnxq.session(summary["output"]).run(None, IDS), expected, tolerance)
        graphs.assert_close(graphs.run(summary["output"], IDS), expected, tolerance)


SELECTIONS = [
    ({}, 1e-5),
    ({"symmetric": False, "block_size": 128}, 1e-5),
    ({"block_size": "channel"}, 1e-5),
    # Rounding a value that differs in its last bit can move it by a whole step.
    ({"sites": "weights,linear_in"}, 5e-3),
    ({"sites": "linear,mlp_act_out", "act_asymmetric": True, "act_group": 32}, 5e-3),
    ({"sites": "mlp_act_out", "act_bits": 5, "act_group": "tensor"}, 5e-3),
    ({"sites": "mlp_act_out", "act_bits": 12}, 5e-3),
]
# OpenVINO gives about one float8 value in 300 the neighbouring level, so it is not held to these.
FLOAT8_SELECTIONS = [({"sites": "mlp_act_out", "act_format": "e4m3"}, 5e-3)]


def rewritten(tied_llama, folder, target, options):
    options = {"symmetric": True, **options}
    return graphs.rewrite(tied_llama, folder / f"{target}.onnx", target=target, **options).model


@pytest.mark.parametrize(("options", "tolerance"), SELECTIONS + FLOAT8_SELECTIONS, ids=str)
def test_the_targets_agree(tied_llama, tmp_path, options, tolerance):
    ours, ort, qdq = (rewritten(tied_llama, tmp_path, target, options) for target in graphs.TARGETS)
    expected = graphs.run(ours, IDS, library=True)
    for proto in (ours, ort, qdq):
        graphs.assert_close(graphs.run(proto, IDS), expected, tolerance)
    graphs.assert_close(ReferenceEvaluator(qdq).run(None, IDS), expected, tolerance)
    onnx.checker.check_model(qdq, full_check=True)
    assert not ort.functions and not qdq.functions
    assert {n.domain for n in ort.graph.node} <= {"", "com.microsoft"}
    assert {n.domain for n in qdq.graph.node} == {""}


@pytest.mark.parametrize(("options", "tolerance"), SELECTIONS, ids=str)
def test_openvino_runs_the_qdq_target(tied_llama, tmp_path, options, tolerance, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # tests report to nobody
    import openvino

    expected = graphs.run(rewritten(tied_llama, tmp_path, "qdq", options), IDS)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = openvino.Core().compile_model(str(tmp_path / "qdq.onnx"), "CPU", exact)
    graphs.assert_close([compiled(IDS)[0]], expected, max(tolerance, 1e-4))


def test_qdq_weights_default_to_what_tensorrt_takes(tied_llama, tmp_path):
    proto = graphs.rewrite(tied_llama, tmp_path, target="qdq").model
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    nodes = [n for n in proto.graph.node if n.op_type == "DequantizeLinear"]
    assert len(nodes) == 15
    for dequantize in nodes:
        codes, scales = (tensors[name] for name in dequantize.input)
        is_blocked = "block_size" in [attribute.name for attribute in dequantize.attribute]
        assert codes.data_type == (onnx.TensorProto.INT4 if is_blocked else onnx.TensorProto.INT8)
        assert storage.read(scales).min() > 0
