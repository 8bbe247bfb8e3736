"""Made-up inputs have the traits of real ones, and are the same on every run."""

from itertools import islice

import numpy as np
import pytest

from onnxq.data.made_up.pictures import picture
from onnxq.data.made_up.samples import made_up_arrays
from onnxq.data.made_up.sounds import sounds
from onnxq.data.made_up.texts import passages
from onnxq.model.interface import Interface
from tests.graphs import parsed


def test_a_pictures_power_falls_with_frequency_as_a_photographs_does():
    rows = np.concatenate([np.asarray(picture(seed).convert("L"), float) for seed in range(3)])
    power = np.square(np.abs(np.fft.rfft(rows))).mean(axis=0)[2:64]
    slope, _ = np.polyfit(np.log(np.arange(2, 64)), np.log(power), 1)
    assert -2.6 < slope < -1.2  # 0 for white noise
    assert picture(0) == picture(0) != picture(1)


def test_the_first_sounds_include_silence():
    assert [bool(sound.any()) for sound in islice(sounds(16000), 3)] == [True, True, False]


def test_no_passage_is_both_fitted_and_checked():
    assert set(passages("fitting")).isdisjoint(passages("checking"))


@pytest.mark.parametrize(
    ("port", "what", "shape"),
    [
        ("float[n, 3, h, w]", "made-up images", (1, 3, 224, 224)),
        ("uint8[2, 40, 30, 3]", "made-up images", (2, 40, 30, 3)),
        ("float16[n, 1, 28, 28]", "made-up images", (1, 1, 28, 28)),
        ("float[n, t, 64]", "random inputs", (1, 288, 64)),
        ("float[n, 8, d, h, w]", "random inputs", (1, 8, 32, 32, 32)),
    ],
)
def test_an_input_is_made_up_by_its_shape(port, what, shape):
    interface = Interface(parsed(f"({port} x) => ({port} y) {{ y = Identity(x) }}").graph)
    made_up = made_up_arrays(interface, [])
    array = next(made_up.samples)["x"]
    assert (made_up.what, array.shape, array.dtype) == (what, shape, interface.ports["x"].dtype)


def test_a_cache_its_mask_and_the_positions_agree():
    ports = """(float[b, t, 8] x, float[b, 2, p, 4] past_key, int64[b, s] attention_mask,
        int64[b, t] position_ids) => (float[b, t, 8] y)"""
    interface = Interface(parsed(ports + "{ y = Identity(x) }").graph)
    samples = list(islice(made_up_arrays(interface, []).samples, 3))
    for sample in samples:
        past, new = sample["past_key"].shape[2], sample["x"].shape[1]
        assert sample["attention_mask"].shape[1] == past + new == sample["position_ids"].max() + 1
    assert samples[2]["past_key"].size and not samples[1]["attention_mask"].all()
