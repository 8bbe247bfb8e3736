"""A kernel case run in ONNX Runtime."""

import onnx

import onnxq
from onnxq.diagnosis.nodes import case_model


def save_misaligned(model, folder):
    """Save with each initializer at an odd offset of a data file."""
    data = bytearray()
    for tensor in model.graph.initializer:
        data += bytes(1 + len(data) % 2)
        onnx.external_data_helper.set_external_data(tensor, "data", len(data), len(tensor.raw_data))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    (folder / "data").write_bytes(data)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def run_in_session(case, folder, provider="cpu", threads=2):
    model, feeds = case_model(case)
    source = save_misaligned(model, folder) if "misaligned" in case.traits else model
    return onnxq.session(source, provider, threads=threads).run(None, feeds)
