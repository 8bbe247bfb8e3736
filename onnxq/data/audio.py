"""Sound files, and the features that a speech model's encoder reads."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import soundfile
from scipy import fft, sparse

from onnxq.errors import InputError

_WHISPER, _WAVEFORM = "WhisperFeatureExtractor", "Wav2Vec2FeatureExtractor"
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic from there.
_KNEE_HZ, _KNEE_MEL, _MELS_AN_E_FOLD = 1000, 15, 27 / math.log(6.4)
_HIGHEST_HZ = 8000
_DECADES_KEPT = 8
_BLOCK_SECONDS, _BLOCK_VALUES = 10, 1 << 22
_HIGHEST_RATE = 768_000  # the resampling filter's length goes with the rate
_FILTER_REACH = 10  # of resample_poly's filter, to each side, in samples at the lower rate


def audio_blocks(path: str | os.PathLike[str], rate: int) -> Iterator[np.ndarray]:
    """The file's channels mixed to one, at `rate` samples a second, a few seconds at a time."""
    with open(path, "rb") as file:
        try:
            with _Stream(file) as sound:
                if sound.samplerate > _HIGHEST_RATE:
                    raise InputError(f"{path} has over {_HIGHEST_RATE:,} samples a second")
                yield from _resampled(_mono_blocks(sound, path), Fraction(rate, sound.samplerate))
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"cannot read {path} as audio: {error.error_string} "
                "WAV, FLAC, Ogg and MP3 files can be read"
            ) from error


class _Stream(soundfile.SoundFile):
    """soundfile seeks after each read of a seekable file, which garbles an MP3's next frame."""

    def seekable(self) -> bool:
        return False


def _mono_blocks(sound: soundfile.SoundFile, path: object) -> Iterator[np.ndarray]:
    frames, is_empty = min(_BLOCK_SECONDS * sound.samplerate, _BLOCK_VALUES // sound.channels), True
    while len(block := sound.read(frames, dtype="float32", always_2d=True)):
        if not np.isfinite(block).all():
            raise InputError(f"{path} has samples that are NaN or infinite")
        is_empty = False
        yield block.mean(axis=1)
    if is_empty:
        raise InputError(f"{path} holds no sound")


def _resampled(blocks: Iterable[np.ndarray], ratio: Fraction) -> Iterator[np.ndarray]:
    """What `resample_poly` gives for the whole, as each block gets its neighbours' edges."""
    up, down = ratio.as_integer_ratio()
    if up == down:
        yield from blocks
        return
    from scipy.signal import resample_poly  # slow to import

    # Cuts fall on multiples of `down`, where an input and an output sample coincide.
    reach = _FILTER_REACH * max(up, down) // up + 1
    margin = math.ceil(reach / down) * down
    skipped, pending = margin * up // down, np.zeros(margin, np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block])
        ready = (len(pending) - 2 * margin) // down * down
        if ready > 0:
            yield resample_poly(pending, up, down)[skipped : skipped + ready * up // down]
            pending = pending[ready:]
    yield resample_poly(pending, up, down)[skipped:]


class AudioFeatures:
    """Does what a `preprocessor_config.json` describes, to one window of sound at a time."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._kind = config, config.get("feature_extractor_type")
        if not config:
            raise InputError("the model has no preprocessor_config.json to say how it reads audio")
        if self._kind is None and config.get("feature_size") == 1:  # older files name no type
            self._kind = _WAVEFORM
        if self._kind is None:
            raise InputError("the model's preprocessor_config.json names no feature_extractor_type")
        if self._kind not in (_WHISPER, _WAVEFORM):
            raise InputError(
                f"onnxq makes Whisper's audio features or a plain waveform, and not {self._kind}'s"
            )
        self.rate: int = config.get("sampling_rate", 16000)
        self.window: int = config.get("chunk_length", 30) * self.rate  # in samples

    def windows(self, path: str | os.PathLike[str]) -> Iterator[np.ndarray]:
        """The samples of each window of a file in turn. The last may be short."""
        pending = np.zeros(0, np.float32)
        for block in audio_blocks(path, self.rate):
            pending = np.concatenate([pending, block])
            while len(pending) >= self.window:
                yield pending[: self.window]
                pending = pending[self.window :]
        if len(pending):
            yield pending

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
        spectrum = fft.rfft(frames * np.hanning(size + 1)[:-1])
        power = spectrum.real**2 + spectrum.imag**2
        filters = _mel_filters(self._config.get("feature_size", 80), fft.rfftfreq(size) * self.rate)
        # A dense product would wake BLAS's threads, which then spin while the encoder runs.
        levels = np.log10(np.maximum(sparse.csr_array(filters) @ power.T, 1e-10))
        return (np.maximum(levels, levels.max() - _DECADES_KEPT) / 4 + 1).astype(np.float32)


def _mel_filters(count: int, frequencies: np.ndarray) -> np.ndarray:
    """[count, frequencies]: triangles of equal area, evenly spaced in mel."""
    highest = _KNEE_MEL + _MELS_AN_E_FOLD * math.log(_HIGHEST_HZ / _KNEE_HZ)
    mels = np.linspace(0, highest, count + 2)
    above_knee = np.exp((mels - _KNEE_MEL) / _MELS_AN_E_FOLD)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above_knee)
    triangles = zip(corners, corners[1:], corners[2:], strict=False)
    return np.array([np.interp(frequencies, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])
