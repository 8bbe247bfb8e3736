"""Calibration data other than running text and arrays: images, audio and pairs of texts."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.examples import QUERY, example_samples
from onnxq.data.images import ImageSamples
from onnxq.data.recordings import audio_samples, reads_audio
from onnxq.data.text import read_records
from onnxq.files import PathLike
from onnxq.graph import Model
from onnxq.model.interface import MASK, Interface, Sample
from onnxq.model.task import find_task, reads_images, text_probe
from onnxq.running.probing.pieces import Values

_FEWEST_IMAGES = 32  # a convolution meets enough rows in one, but they are all of one scene
_FEWEST_CLIPS = 16  # a short one is mostly the silence that fills its window
_PAIRS_CONSIDERED = 4096


def reads_media(interface: Interface) -> bool:
    return reads_images(interface) or reads_audio(interface)


def media_samples(
    model: Model,
    source: PathLike,
    rows_of: Callable[[Sample], float],
    wanted: int,
    seed: int,
) -> list[Sample]:
    """Enough images or clips to give the busiest layer `wanted` rows."""
    interface, places = Interface(model.proto.graph), [model.path] if model.path else []
    if reads_audio(interface):
        samples, fewest = audio_samples(source, interface, places, seed), _FEWEST_CLIPS
    else:
        samples, fewest = iter(ImageSamples(source, interface, places, seed)), _FEWEST_IMAGES
    first = next(samples)
    batch = len(next(iter(first.values())))
    count = math.ceil(max(wanted / rows_of(first), fewest / batch))
    return [first, *islice(samples, count - 1)]


def paired_samples(
    path: PathLike,
    tokenizer: Tokenizer,
    length: int,
    interface: Interface,
    run: Callable[[Sample], Values],
    wanted: int,
    seed: int,
) -> list[Sample] | None:
    """Pairs from all over the file. None unless it has pairs, and the model scores them."""
    if interface.state or len(next(read_records(path, tabs=True), [])) < 2:
        return None
    probe = text_probe(interface)
    task = find_task(interface, probe, run(probe))
    if task is None or task.kind == "embedder":
        return None
    pairs = example_samples(path, tokenizer, length, interface, task.kind)
    samples = list(islice(pairs, _PAIRS_CONSIDERED))
    order = np.random.default_rng(seed).permutation(len(samples))
    totals = np.cumsum([samples[index][MASK].sum() for index in order])
    chosen = (samples[index] for index in order[: np.searchsorted(totals, wanted) + 1])
    return [{key: sample[key] for key in sample if key != QUERY} for sample in chosen]
