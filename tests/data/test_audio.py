import tracemalloc

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from onnxq import InputError
from onnxq.data import audio
from onnxq.data.audio import AudioFeatures, audio_blocks

WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 2}


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [
        ("a.wav", 44100, 2),
        ("a.flac", 8000, 1),
        ("a.wav", 16000, 6),
        ("a.mp3", 48000, 2),
        ("a.ogg", 22050, 1),
        ("a.wav", 11127, 1),
    ],
)
def test_blocks_join_to_the_whole_recording(tmp_path, monkeypatch, name, rate, channels):
    monkeypatch.setattr(audio, "_BLOCK_VALUES", 9001)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (int(2.7 * rate), channels))
    soundfile.write(tmp_path / name, noise, rate)
    whole, _ = soundfile.read(tmp_path / name, dtype="float32", always_2d=True)
    expected = resample_poly(whole.mean(axis=1), 16000, rate)
    np.testing.assert_allclose(
        np.concatenate([*audio_blocks(tmp_path / name, 16000)]), expected, atol=1e-6
    )
    windows = list(AudioFeatures(WHISPER).windows(tmp_path / name))
    assert [len(window) for window in windows] == [32000, len(expected) - 32000]


def test_memory_does_not_go_with_a_recordings_length(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.zeros(16000 * 600, np.int16), 16000)  # 38 MB as floats
    tracemalloc.start()
    count = sum(1 for _ in AudioFeatures(WHISPER).windows(tmp_path / "a.flac"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 300 and peak < 5e6


def test_an_older_config_with_one_value_a_sample_means_the_waveform():
    sound = np.linspace(-1, 1, 8000, dtype=np.float32)
    features = AudioFeatures({"feature_size": 1, "do_normalize": False})
    np.testing.assert_array_equal(features.of(sound), sound[None])
    with pytest.raises(InputError, match="names no feature_extractor_type"):
        AudioFeatures({"feature_size": 80})


def test_an_absurd_sampling_rate_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(100), 1_000_000_007)
    with pytest.raises(InputError, match="samples a second"):
        next(audio_blocks(tmp_path / "a.wav", 16000))
