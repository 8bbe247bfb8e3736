import numpy as np
import pytest

from onnxq.quant import WeightFormat, quantize_rows
from onnxq.quant.gptq import channel_scales, expected_cost, factorize, gptq, searched_block
from onnxq.rewriter.calibration.moments import measure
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
    corrected = rows + measure(batches, 4000, rows).correction
    wanted = exact @ rows.T + residual_drift
    before, after = (np.square(drifted @ w.T - wanted).sum() for w in (rows, corrected))
    assert after < 0.01 * before


@pytest.mark.parametrize(("n", "k"), [(8, 300), (300, 40), (1, 1)])
@pytest.mark.parametrize("parts", [1, 2, 3])
def test_moments_are_the_plain_sums_however_the_rows_are_batched(n, k, parts):
    random = np.random.default_rng([n, parts])
    rows = random.standard_normal((n, k), np.float32)
    inputs = random.standard_normal((4000, k), np.float32)
    whole = [inputs, inputs[:, ::-1] / 10, np.zeros((4000, n), np.float32)][:parts]
    cuts = np.sort(random.integers(4000, size=9))
    moments = measure(map(list, zip(*(np.split(p, cuts) for p in whole), strict=True)), 4000, rows)
    np.testing.assert_array_equal(moments.held_inputs, inputs[:500])
    np.testing.assert_allclose(moments.hessian, inputs[500:].T @ inputs[500:], 1e-4, 0.01)
    if parts == 1:
        assert moments.correction is None
    else:
        wanted = rows[:, ::-1] / 10
        assert np.linalg.norm(moments.correction - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("row", [0, 399])
def test_moments_refuse_a_value_that_is_not_finite(part, row):
    batch = [correlated(400), correlated(400), np.zeros((400, len(weight())), np.float32)]
    batch[part][row, 0] = np.inf
    with pytest.raises(FloatingPointError), np.errstate(all="ignore"):
        measure([batch], 400, weight())


@pytest.mark.parametrize("row", range(50, 400, 43))
def test_one_huge_row_in_any_fold_leaves_the_moments_finite(row):
    inputs = correlated(400)
    inputs[row] *= 1e5
    moments = measure([[inputs, inputs / 10]], 400, weight())
    assert np.isfinite(moments.hessian).all()
    assert moments.correction is None or np.abs(moments.correction).max() < np.abs(weight()).max()


def test_drift_correction_does_not_learn_noise():
    rows, inputs = weight(n=200), correlated(128)
    noise = np.random.default_rng(1).standard_normal((128, 200), np.float32)
    change = measure([[inputs, 0 * inputs, noise]], 128, rows).correction
    change = np.zeros_like(rows) if change is None else change
    assert np.square(correlated(500, seed=2) @ change.T).mean() < 0.01  # least squares gives 1
