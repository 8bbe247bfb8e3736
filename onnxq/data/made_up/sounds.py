"""Sounds for a speech model: a babbling voice, the same in noise, and silence."""

from collections.abc import Iterator
from itertools import count

import numpy as np

_SYLLABLES, _SYLLABLE_SECONDS = 24, 0.22
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))  # formants
_FORMANT_WIDTH = 110  # in Hz, like the formants
_HIGHEST_HARMONIC = 3800


def sounds(rate: int) -> Iterator[np.ndarray]:
    """Mono waveforms without end. The third is silence."""
    for seed in count():
        random = np.random.default_rng(seed)
        voice = np.concatenate([_syllable(random, rate) for _ in range(_SYLLABLES)])
        noise = random.normal(0, voice.std() * (0.3 if seed % 2 else 0.01), len(voice))
        yield np.zeros(len(voice), np.float32) if seed == 2 else (voice + noise).astype(np.float32)


def _syllable(random: np.random.Generator, rate: int) -> np.ndarray:
    """A burst of hiss, and then the harmonics of a gliding pitch, shaped as in a vowel."""
    length = int(rate * _SYLLABLE_SECONDS * random.uniform(0.5, 1.5))
    pitch = np.linspace(random.uniform(100, 160), random.uniform(100, 160), length)
    numbers = np.arange(1, _HIGHEST_HARMONIC // pitch.max())[:, None]
    first, last = random.choice(_VOWELS, 2)
    formants = np.linspace(first, last, length).T
    gains = sum(1 / (1 + ((numbers * pitch - each) / _FORMANT_WIDTH) ** 2) for each in formants)
    phases = numbers * np.cumsum(2 * np.pi * pitch / rate)
    vowel = (gains / numbers**0.5 * np.sin(phases)).sum(axis=0) * np.hanning(length) ** 0.5
    hiss = np.diff(random.standard_normal(length // 4)) * random.uniform(0, 0.2)
    return 0.1 * np.concatenate([hiss, vowel])
