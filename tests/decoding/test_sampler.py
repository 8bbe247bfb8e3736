"""The draw from a vocabulary of many blocks."""

import numpy as np
import pytest

from onnxq.decoding.sampler import Sampler, Sampling


@pytest.mark.parametrize("size", [1, 256, 1000, 50257])
def test_a_draw_is_where_the_running_sum_passes_the_seeds_number(size):
    scores = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    scores[1 : size // 2] = scores[size - size // 4 :] = -np.inf
    totals = np.exp(scores.astype(float) / 0.8).cumsum()
    expected = totals.searchsorted(np.random.default_rng(5).random(200) * totals[-1], side="right")
    sampler = Sampler(Sampling(0.8), seed=5)
    assert [sampler.choose(scores, []) for _ in expected] == expected.tolist()


@pytest.mark.parametrize(("temperature", "drawn"), [(1e-300, {2}), (1e300, {0, 2, 3})])
def test_a_temperature_may_lie_outside_float32(temperature, drawn):
    scores, sampler = np.float32([1, -np.inf, 3, 2]), Sampler(Sampling(temperature), seed=0)
    assert {sampler.choose(scores, []) for _ in range(50)} == drawn
