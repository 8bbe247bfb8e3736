import numpy as np
import pytest

from onnxq.quant import WeightFormat, quantize_rows
from onnxq.quant.gptq import channel_scales, expected_cost, factorize, gptq, searched_block
from onnxq.rewriter.calibration.moments import drift_correction, measure
from tests.samples import correlated


def weight(n=24, k=64):
    return np.random.default_rng(5).standard_normal((n, k)).astype(np.float32)


def quantized(rows, inputs, format):
    factors = factorize(inputs.T @ inputs, searched_block(format, *rows.shape))
    return gptq(rows, factors, format, np.dtype(np.float16))


def output_error(rows, rounded, inputs):
    return np.square(inputs @ (rows - rounded).T).sum()


@pytest.mark.parametrize("k", [64, 75])
@pytest.mark.parametrize(
    "options",
    [
        *({"block_size": size} for size in (16, 32, 128, "auto", "channel", "tensor")),
        {"symmetric": True},
        {"bits": 8, "symmetric": True},
        {"clip_percentile": 99.0},
    ],
)
def test_it_halves_the_output_error_on_unseen_inputs(options, k):
    rows, format = weight(k=k), WeightFormat(**options)
    result, plain = quantized(rows, correlated(1000, k), format), quantize_rows(rows, format)
    unseen = correlated(500, k, seed=1)
    errors = [output_error(rows, each.dequantize(), unseen) for each in (result, plain)]
    assert errors[0] < 0.5 * errors[1]
    assert (result.nbytes, result.symmetric) == (plain.nbytes, plain.symmetric)
    assert (result.scales > 0).all()


def test_it_matches_the_papers_algorithm():
    """The paper updates the remaining columns through the inverse Hessian."""
    rows, inputs, format = weight(), correlated(1000), WeightFormat(block_size="channel")
    hessian = (inputs.T @ inputs).astype(np.float64)
    hessian += 0.01 * np.diag(np.diag(hessian))
    scales, zeros = (part[:, 0].astype(float) for part in quantize_rows(rows, format).row_grids())
    remaining, inverse = rows.astype(np.float64), np.linalg.inv(hessian)
    codes = np.empty(rows.shape)
    for j in np.argsort(-np.diag(hessian)):
        codes[:, j] = np.clip(np.rint(remaining[:, j] / scales) + zeros, 0, 15)
        error = remaining[:, j] - (codes[:, j] - zeros) * scales
        remaining -= np.outer(error / inverse[j, j], inverse[j])
        inverse -= np.outer(inverse[j], inverse[j]) / inverse[j, j]
    result = gptq(rows, factorize(hessian, None, damping=0), format, np.dtype(np.float16))
    assert (result.unpacked_codes() == codes).mean() > 0.99


@pytest.mark.parametrize(
    "inputs",
    [
        correlated(3),
        np.zeros((10, 64), np.float32),
        np.ones((10, 64), np.float32),
        correlated(200) * (np.arange(64) % 3 == 0),
    ],
    ids=["three rows", "all dead", "rank one", "mostly dead"],
)
def test_a_poor_hessian_leaves_every_channel_usable(inputs):
    rows = weight()
    rows[0] = 0
    result = quantized(rows, inputs, WeightFormat()).dequantize()
    assert np.abs(result - rows).mean(axis=0).max() < 0.5
    assert not result[0].any()


def test_weak_channels_stay_bounded_beside_a_huge_one():
    rows, inputs = weight(), correlated(200) * np.float32([1e6, *[1e-3] * 63])
    result = quantized(rows, inputs, WeightFormat()).dequantize()
    assert np.abs(result).max() < 2 * np.abs(rows).max()


def test_rows_do_not_depend_on_how_they_are_chunked():
    rows, inputs = weight(n=1100), correlated(300)
    whole, tail = (quantized(part, inputs, WeightFormat()) for part in (rows, rows[1000:]))
    assert (whole.unpacked_codes()[1000:] == tail.unpacked_codes()).mean() > 0.99


def test_channel_scales_help_as_much_as_expected_when_a_few_inputs_are_large():
    rows, format = weight(n=200), WeightFormat()
    inputs = np.random.default_rng(0).standard_normal((2000, 64), np.float32)
    inputs[:, ::16] *= 30
    factors = factorize(inputs.T @ inputs, 32)
    scales = channel_scales(rows, factors)
    errors, costs = [], []
    for s in (np.ones_like(scales), scales):
        result = gptq(rows * s, factors.scaled(s), format, np.dtype(np.float16))
        errors.append(output_error(rows, result.dequantize() / s, inputs))
        costs.append(expected_cost(rows * s, factors.scaled(s), format))
    assert errors[1] < 0.7 * errors[0]
    assert costs[1] < 0.7 * costs[0]


def test_drift_correction_undoes_an_error_that_the_input_explains():
    rows, exact = weight(), correlated(4000)
    drifted = exact * np.linspace(0.8, 1.2, 64, dtype=np.float32)
    residual_drift = drifted @ weight()[::-1].T / 10
    batches = [[drifted[i::3], (exact - drifted)[i::3], residual_drift[i::3]] for i in range(3)]
    corrected = rows + drift_correction(measure(batches, 4000, rows))
    wanted = exact @ rows.T + residual_drift
    before, after = (np.square(drifted @ w.T - wanted).sum() for w in (rows, corrected))
    assert after < 0.01 * before


def test_drift_correction_does_not_learn_noise():
    rows, inputs = weight(n=200), correlated(128)
    noise = np.random.default_rng(1).standard_normal((128, 200), np.float32)
    change = drift_correction(measure([[inputs, 0 * inputs, noise]], 128, rows))
    assert np.square(correlated(500, seed=2) @ change.T).mean() < 0.01  # least squares gives 1
