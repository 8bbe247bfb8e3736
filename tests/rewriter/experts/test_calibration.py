"""Calibration and budgets, where some experts see few tokens or none."""

import numpy as np
import pytest

import onnxq
from onnxq import OnnxqWarning
from onnxq.quant import WeightFormat, quantize_rows
from onnxq.quant.gptq import factorize, gptq
from onnxq.rewriter.calibration.experts import with_prior
from onnxq.rewriter.calibration.moments import measure
from tests.graphs import normal, ops, rewrite, run
from tests.rewriter.experts.layers import HIDDEN, routed_layer


def layer_and_tokens(count):
    layer = routed_layer(weights=lambda *shape, seed: normal(*shape, seed=seed) / 8)
    mixing = normal(HIDDEN, HIDDEN) * 0.8 ** np.arange(HIDDEN, dtype=np.float32)[:, None]
    return layer, normal(count, HIDDEN, seed=1) @ mixing


def error(layer, summary, x):
    actual, expected = run(summary.model, {"x": x}, library=True), run(layer, {"x": x})
    return np.linalg.norm(actual[0] - expected[0])


def test_calibrated_experts_lose_less_and_stay_one_node(tmp_path):
    layer, x = layer_and_tokens(1500)
    np.savez(tmp_path / "x.npz", x=x[:1000])
    fitted = rewrite(layer, calibration=tmp_path / "x.npz")
    assert ops(fitted.model).count("ExpertMatMul") == 2
    assert error(layer, fitted, x[1000:]) < 0.8 * error(layer, rewrite(layer), x[1000:])


def test_experts_that_no_token_chose_are_named_and_lose_nothing(tmp_path):
    layer, x = layer_and_tokens(500)
    np.savez(tmp_path / "x.npz", x=x[0] + x[:100] / 100)  # all choose the same two
    with pytest.warns(OnnxqWarning, match=r"'up\.\d'.* and 3 more stayed uncalibrated for lack"):
        fitted = onnxq.rewrite(layer, calibration=tmp_path / "x.npz", compute="float")
    assert error(layer, fitted, x[100:]) < 1.05 * error(layer, rewrite(layer), x[100:])


def test_the_prior_protects_channels_that_the_data_left_idle():
    rng, weight, format = np.random.default_rng(0), normal(64, 64), WeightFormat(4, 32, False)
    tokens = rng.normal(size=(2024, 64)) * np.where(rng.random((2024, 64)) < 0.02, 1, 0.01)
    few, unseen = np.split(tokens.astype(np.float32), [24])

    def loss(result):
        return np.square(unseen @ (result.dequantize() - weight).T).sum()

    def fitted(moments):
        factors = factorize(moments.hessian, 32, moments.damping)
        return gptq(weight, factors, format, np.dtype(np.float16))

    moments, plain = measure([[few]], len(few), weight), loss(quantize_rows(weight, format))
    assert loss(fitted(with_prior(moments))) < 1.5 * plain < loss(fitted(moments)) / 2


def test_a_budget_gives_a_stack_one_format(tmp_path):
    layer, x = layer_and_tokens(400)
    np.savez(tmp_path / "x.npz", x=x)
    limit = round(1.6 * rewrite(layer)["output_bytes"])
    summary = rewrite(layer, calibration=tmp_path / "x.npz", max_size=limit)
    assert ops(summary.model).count("ExpertMatMul") == 2
    assert summary["output_bytes"] <= limit and max(e["bits"] for e in summary["weights"]) > 4
