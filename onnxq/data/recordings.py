"""Samples from a sound file, or a folder of them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from onnxq.data.audio import AudioFeatures
from onnxq.data.listing import files_of_kind, shuffled
from onnxq.data.parts import PERIOD, Part, items_in
from onnxq.data.text import read_records
from onnxq.errors import InputError
from onnxq.model.config_files import Source, audio_config
from onnxq.model.interface import MASK, Interface, Sample
from onnxq.model.task import AUDIO_INPUTS

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
TRANSCRIPT = "onnxq.transcript"  # in the sample of a whole recording: the path of its .txt file


class ClipReader:
    """Makes a model's samples from sound, as its preprocessor config says."""

    def __init__(self, interface: Interface, places: Iterable[Source]) -> None:
        self._input = next((name for name in AUDIO_INPUTS if name in interface.ports), "")
        if not self._input:
            raise InputError(
                f"audio cannot supply the model's inputs ({', '.join(interface.ports)})"
            )
        self._has_mask = MASK in interface.ports
        self.features = AudioFeatures(audio_config(places))

    def sample(self, sound: np.ndarray) -> Sample:
        """Of the first window of `sound`, which is mono at `features.rate`."""
        clip = self.features.of(sound)
        mask = {MASK: np.ones(clip.shape[:2], np.int64)} if self._has_mask else {}
        return {self._input: clip} | mask


def audio_samples(
    source: Source, interface: Interface, places: Iterable[Source], seed: int, part: Part = "all"
) -> Iterator[Sample]:
    """One clip a sample. A long recording is cut into the windows that the model takes."""
    reader = ClipReader(interface, places)
    is_one_file = Path(source).is_file()
    files = [Path(source)] if is_one_file else files_of_kind(source, AUDIO_SUFFIXES, "audio")
    splits_files = len(files) >= PERIOD  # or else the clips of each
    for path in shuffled(items_in(part if splits_files else "all", files), seed):
        samples = map(reader.sample, reader.features.windows(path))
        first, beside = list(islice(samples, 2)), path.with_suffix(".txt")
        if len(first) == 1 and beside.is_file():
            first[0][TRANSCRIPT] = np.array(str(beside))
        yield from items_in("all" if splits_files else part, chain(first, samples))


def transcript_of(sample: Sample) -> str | None:
    """What is truly said in a clip, if that is known."""
    if TRANSCRIPT not in sample:
        return None
    return " ".join(line for (line,) in read_records(sample[TRANSCRIPT].item()))
