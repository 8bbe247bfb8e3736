"""Every case against the torch reference, through the C entry point and through ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxq
from onnxq.diagnosis.cases import Case, all_cases
from onnxq.diagnosis.checking import torch_outputs, verify
from onnxq.diagnosis.harness import Host, check_case, run_case
from onnxq.diagnosis.nodes import case_model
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
        with pytest.raises(Exception, match=rf"{case.op}: (index|position) -?\d+ is out of range"):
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
