"""Every case against the torch reference, through the C entry point and through ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import onnxq
from onnxq.diagnosis.attention.cases import attention
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import torch_outputs, verify
from onnxq.diagnosis.harness import Host, check_case, run_case
from onnxq.diagnosis.nodes import case_model, node_model
from onnxq.running.binding import Library
from tests.diagnosis.sessions import run_in_session

each_case = pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)


@pytest.fixture(scope="module")
def library():
    return Library(onnxq.library_path())


@each_case
def test_entry_point(library, case):
    check_case(library, case, Host(), threads=3, judge=torch_outputs)


@each_case
def test_session_gives_the_same_bits_on_other_threads(library, case, tmp_path):
    if "bad_index" in case.traits:
        with pytest.raises(
            Exception, match=rf"{case.op}: (index|position|expert) -?\d+ is out of range"
        ):
            run_in_session(case, tmp_path)
        return
    outputs = run_in_session(case, tmp_path)
    verify(case, outputs, judge=torch_outputs)
    # In place, the present's unused slots keep what they held.
    comparable = outputs[:1] if "in_place" in case.traits else outputs
    for got, alone in zip(comparable, run_case(library, case, Host()), strict=False):
        np.testing.assert_array_equal(got, alone)


@pytest.mark.parametrize("compute", ["int8", "float"])
def test_concurrent_runs_of_one_session_keep_apart(compute):
    attributes = {"K": 576, "N": 512, "block_size": 32, "compute": compute, "gate": "silu"}
    model, _ = case_model(Case("Int4MatMul", "float32", (1,), attributes, ("zeros", "bias")))
    session = onnxq.session(model, threads=3)
    rng = np.random.default_rng(0)
    feeds = [{"A.fed": rng.normal(size=(m, 576)).astype(np.float32)} for m in (1, 2, 5, 16, 40, 1)]
    alone = [session.run(None, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda feed: session.run(None, feed)[0], feeds * 20))
    for got, expected in zip(together, alone * 20, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("rows", "residual_rows"),
    [
        ((2, 5), (1, 5)),
        ((1, 5), (3, 5)),
        ((2, 1, 3), (4, 1)),
        ((2, 3), ()),
        ((), (2, 3)),
        ((1, 3), (0, 3)),
        ((2, 0), (1, 0)),
    ],
)
def test_a_residual_broadcasts_with_the_product(rows, residual_rows):
    attributes = {"K": 40, "N": 6, "block_size": 32, "compute": "int8"}
    case = Case("Int4MatMul", "float32", rows, attributes, ("bias",))
    residual = np.random.default_rng(0).normal(size=(*residual_rows, 6)).astype(np.float32)
    inputs = case.inputs() | {"residual": residual}
    model, feeds = node_model(case.op, case.dtype, inputs, attributes, ["y"])
    [got], [expected] = onnxq.session(model).run(None, feeds), torch_outputs(case, inputs)
    np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


def test_a_session_appends_in_place_to_a_past_that_is_bound_as_its_present():
    case = attention((2, 3), 40, (4, 2, 32), "tables", "last", "in_place", "spare", causal=1)
    model, feeds = case_model(case)
    # Without the model's casts, so that the node itself meets the buffers.
    [node] = [node for node in model.graph.node if node.op_type == "Attention"]
    node.input[3:5], node.output[1:] = ["past_key.fed", "past_value.fed"], ["y1.out", "y2.out"]
    del model.graph.node[-2:]
    session = onnxq.session(model)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0.out")
    binding.bind_ortvalue_output("y1.out", values["past_key.fed"])
    binding.bind_ortvalue_output("y2.out", values["past_value.fed"])
    session.run_with_iobinding(binding)
    verify(case, binding.copy_outputs_to_cpu(), in_place=True)
