"""Sound files, and the features that a speech model's encoder reads."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import soundfile
from scipy import fft, signal

from onnxq.errors import InputError

_WHISPER, _WAVEFORM = "WhisperFeatureExtractor", "Wav2Vec2FeatureExtractor"
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic from there.
_KNEE_HZ, _KNEE_MEL, _MELS_AN_E_FOLD = 1000, 15, 27 / math.log(6.4)
_HIGHEST_HZ = 8000
_DECADES_KEPT = 8


def read_audio(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """The file's channels mixed to one, at `rate` samples a second."""
    with open(path, "rb") as file:
        try:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"cannot read {path} as audio: {error.error_string} "
                "WAV, FLAC, Ogg and MP3 files can be read"
            ) from error
    if not channels.size:
        raise InputError(f"{path} holds no sound")
    if not np.isfinite(channels).all():
        raise InputError(f"{path} has samples that are NaN or infinite")
    return signal.resample_poly(channels.mean(axis=1), rate, own_rate)


class AudioFeatures:
    """Does what a `preprocessor_config.json` describes, to one window of sound at a time."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._kind = config, config.get("feature_extractor_type")
        if self._kind is None:
            raise InputError("the model has no preprocessor_config.json to say how it reads audio")
        if self._kind not in (_WHISPER, _WAVEFORM):
            raise InputError(
                f"onnxq makes Whisper's audio features or a plain waveform, and not {self._kind}'s"
            )
        self.rate: int = config.get("sampling_rate", 16000)
        self.window: int = config.get("chunk_length", 30) * self.rate  # in samples

    def of_file(self, path: str | os.PathLike[str]) -> Iterator[np.ndarray]:
        """The features of each window in turn."""
        samples = read_audio(path, self.rate)
        return (self.of(samples[start:]) for start in range(0, len(samples), self.window))

    def of(self, samples: np.ndarray) -> np.ndarray:
        """The features of the first window, as a batch of one."""
        samples = samples[: self.window]
        if self._config.get("do_normalize", self._kind == _WAVEFORM):
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        length = self.window if self._kind == _WHISPER else max(len(samples), self.rate // 4)
        samples = np.pad(samples, (0, length - len(samples)))
        return (self._log_mel(samples) if self._kind == _WHISPER else samples)[None]

    def _log_mel(self, samples: np.ndarray) -> np.ndarray:
        size, hop = self._config.get("n_fft", 400), self._config.get("hop_length", 160)
        centred = np.pad(samples, size // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, size)[::hop][:-1]
        power = np.abs(fft.rfft(frames * signal.get_window("hann", size))) ** 2
        filters = _mel_filters(self._config.get("feature_size", 80), fft.rfftfreq(size) * self.rate)
        levels = np.log10(np.maximum(filters @ power.T, 1e-10))
        return (np.maximum(levels, levels.max() - _DECADES_KEPT) / 4 + 1).astype(np.float32)


def _mel_filters(count: int, frequencies: np.ndarray) -> np.ndarray:
    """[count, frequencies]: triangles of equal area, evenly spaced in mel."""
    highest = _KNEE_MEL + _MELS_AN_E_FOLD * math.log(_HIGHEST_HZ / _KNEE_HZ)
    mels = np.linspace(0, highest, count + 2)
    above_knee = np.exp((mels - _KNEE_MEL) / _MELS_AN_E_FOLD)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above_knee)
    triangles = zip(corners, corners[1:], corners[2:], strict=False)
    return np.array([np.interp(frequencies, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])
