"""Lookup through the decoding loop, on the emulated kernels."""

import pytest

from onnxq.decoding import open_loop
from onnxq.diagnosis import tiny_decoder
from tests.cuda import pretend
from tests.cuda.run_model import lookup_figures
from tests.decoding.decoders import count_runs


# A lone row has a MatMul kernel of its own from sm_90 on, so no pass has a step's bits there.
@pytest.mark.parametrize(("card", "runs"), [("small-a100", True), ("small-h100", False)])
def test_lookup_changes_no_bit_or_goes_without(card, runs, emulated_path, emulate, monkeypatch):
    monkeypatch.setenv("ONNXQ_LIBRARY", str(emulated_path))
    monkeypatch.setenv("ONNXQ_CUDA_CHECK", "off")
    emulate(card=card)
    pretend.install(monkeypatch.setattr)
    loop = open_loop(tiny_decoder.build(tiny_decoder.Shape(layers=1)), "cuda")
    shapes = count_runs(loop)
    figures = lookup_figures(loop, scale=1)
    assert figures["same_bits"] and figures["runs"] == runs
    assert ({(1, 2), (1, 4), (1, 8)} <= set(shapes)) == runs
