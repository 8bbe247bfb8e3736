"""ONNX Runtime through the CUDA glue and the emulated kernels, which its CPU provider runs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxq
from models.export import export
from models.llama import Config, Llama
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import torch_outputs, verify
from onnxq.diagnosis.nodes import case_model


@pytest.fixture(autouse=True)
def emulated_sessions(emulated_path, monkeypatch):
    monkeypatch.setenv("ONNXQ_LIBRARY", str(emulated_path))


def test_cases_through_a_session():
    # The kernels meet every case elsewhere. A bad index gives NaN only on the CUDA path.
    for case in (*all_cases()[::4], *(case for case in all_cases() if "bad_index" in case.traits)):
        model, feeds = case_model(case)
        outputs = onnxq.session(model, threads=1).run(None, feeds)
        verify(case, outputs, device="cuda", judge=torch_outputs)


@pytest.mark.parametrize(("half", "tolerance"), [(False, 2e-3), (True, 5e-3)])
def test_a_whole_rewritten_model_matches_its_function_bodies(half, tolerance, tmp_path):
    model = onnx.load(export(Llama(Config(tied=True)), tmp_path))
    path = tmp_path / "model.int4.onnx"
    onnxq.rewrite(convert_float_to_float16(model) if half else model, path, compute="float")
    ops = {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}
    assert ops >= {"Int4MatMul", "QuantMatMul", "QuantGather", "Attention"}
    emulated, stock = onnxq.session(path, threads=1), onnxruntime.InferenceSession(path)
    for shape in ((1, 1), (1, 7), (2, 20)):  # decode, a small batch and prefill
        feeds = {"input_ids": np.random.default_rng(0).integers(256, size=shape)}
        got, expected = (s.run(None, feeds)[0].astype(np.float32) for s in (emulated, stock))
        assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)


def test_a_failed_launch_is_an_onnxruntime_error(emulate):
    model, feeds = case_model(all_cases()[0])
    session = onnxq.session(model, threads=1)
    emulate(order="none")  # the emulator then refuses every launch
    with pytest.raises(Exception, match=r"Int4MatMul: .*unknown thread order"):
        session.run(None, feeds)
