"""Samples from a sound file, or a folder of them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from onnxq.data.listing import shuffled_files
from onnxq.errors import InputError
from onnxq.model.config_files import Source, audio_config
from onnxq.model.interface import MASK, Interface, Sample

_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
AUDIO_INPUTS = ("input_features", "input_values")


def reads_audio(interface: Interface) -> bool:
    return any(name in interface.ports for name in AUDIO_INPUTS)


def audio_samples(
    source: Source, interface: Interface, places: Iterable[Source], seed: int
) -> Iterator[Sample]:
    """One clip a sample. A long recording is cut into the windows that the model takes."""
    return (sample for sample, _ in audio_clips(source, interface, places, seed))


def audio_clips(
    source: Source, interface: Interface, places: Iterable[Source], seed: int
) -> Iterator[tuple[Sample, Path | None]]:
    """Each sample, and its transcript if it is a whole recording with a .txt of the same name."""
    from onnxq.data.audio import AudioFeatures  # its libraries are slow to import

    if not reads_audio(interface):
        names = ", ".join(interface.ports)
        raise InputError(f"audio cannot supply the model's inputs ({names})")
    name = next(name for name in AUDIO_INPUTS if name in interface.ports)
    features = AudioFeatures(audio_config(places))
    is_one_file = Path(source).is_file()
    for path in [source] if is_one_file else shuffled_files(source, _SUFFIXES, "audio", seed):
        clips, beside = map(features.of, features.windows(path)), Path(path).with_suffix(".txt")
        first = list(islice(clips, 2))
        transcript = beside if len(first) == 1 and beside.is_file() else None
        for clip in chain(first, clips):
            mask = {MASK: np.ones(clip.shape[:2], np.int64)} if MASK in interface.ports else {}
            yield {name: clip} | mask, transcript
