"""The ops in a real onnxruntime-gpu session. These are skipped without that wheel and a GPU."""

import ctypes

import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")

import onnxq  # noqa: E402
from onnxq.diagnosis.cases import Case, all_cases  # noqa: E402
from onnxq.diagnosis.checking import torch_outputs, verify  # noqa: E402
from onnxq.diagnosis.nodes import case_model  # noqa: E402
from onnxq.running import runtime  # noqa: E402
from onnxq.running.driver import DRIVER, Gpu  # noqa: E402

if obstacles := runtime.cuda_obstacles():
    pytest.skip(obstacles[0], allow_module_level=True)

DEEP = {"K": 8192, "N": 64, "block_size": 32, "compute": "float"}
WITH_WORKSPACE = [
    Case("Int4MatMul", "float16", (1,), DEEP, ("zeros",)),
    Case("Int4MatMul", "float16", (16,), DEEP, ("bias",)),
    Case("QuantizeDequantize", "float16", (70, 1001), {"scope": "tensor"}),
]


def cuda_session(model, **provider_options):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxq.session(model, ("cuda", provider_options), options=options)


def test_every_case_runs_with_no_node_on_the_cpu():
    for case in all_cases():
        model, feeds = case_model(case)
        verify(case, cuda_session(model).run(None, feeds), device="cuda", judge=torch_outputs)


@pytest.mark.parametrize("case", WITH_WORKSPACE, ids=lambda case: case.name)
def test_work_goes_on_the_callers_stream(case):
    """The stream does not wait for the default one, so a kernel launched there would race."""
    Gpu().make_current()
    stream, non_blocking = ctypes.c_void_p(), 1
    assert ctypes.CDLL(DRIVER).cuStreamCreate(ctypes.byref(stream), non_blocking) == 0
    model, feeds = case_model(case)
    session = cuda_session(model, user_compute_stream=str(stream.value))
    for _ in range(20):
        session.run(None, {name: 3 * values for name, values in feeds.items()})
        verify(case, session.run(None, feeds), device="cuda")


@pytest.mark.parametrize("case", WITH_WORKSPACE, ids=lambda case: case.name)
def test_a_cuda_graph_captures_and_replays(case):
    """Capture fails on any cudaMalloc or synchronization, and misses work on another stream."""
    model, feeds = case_model(case)
    [(name, values)], [shape] = feeds.items(), case.output_shapes()
    session = cuda_session(model, enable_cuda_graph="1")
    x = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(values), "cuda")
    y = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32), "cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input(name, x)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, y)
    for _ in range(3):
        session.run_with_iobinding(binding)
    x.update_inplace(values)
    session.run_with_iobinding(binding)
    verify(case, [y.numpy()], device="cuda")
