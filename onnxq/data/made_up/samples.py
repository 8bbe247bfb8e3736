"""Made-up samples for a graph, chosen by what it reads."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.arrays import random_samples
from onnxq.data.examples import pair_samples
from onnxq.data.made_up.pictures import picture
from onnxq.data.made_up.sounds import sounds
from onnxq.data.made_up.texts import passages, random_windows, sentences, text_windows
from onnxq.data.recordings import ClipReader
from onnxq.data.windows import token_samples
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.model.config_files import preprocessor_config
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.ports import Port
from onnxq.model.task import Task, reads_audio

Config = Mapping[str, Any]

BUILT_IN_TEXT = "built-in text"

_LENGTH_BESIDE_IMAGES = 16
_IMAGE_SIDE = 224  # where neither the graph nor a config gives one
_IMAGE_MEAN, _IMAGE_DEVIATION = 0.45, 0.225  # about ImageNet's, for pixels from 0 to 1
# The batch, length and cached length of random arrays. Some graphs take only multiples of 32.
_ARRAY_SHAPES = ((1, 288, 0), (8, 64, 0), (1, 5, 4))
_MOST_ELEMENTS = 1 << 20
_SENTENCES_A_QUERY = 5
_BATCH = 16


class MadeUp(NamedTuple):
    what: str  # for the user
    samples: Iterator[Sample]  # the most varied first; there may be no end to them


def made_up_text(
    interface: Interface, tokenizer: Tokenizer | None, task: Task | None, length: int
) -> MadeUp:
    """For a graph that reads text alone, in windows of at most `length` tokens."""
    if tokenizer:
        with suppress(InputError):  # a tokenizer for DNA, say, or for another model
            windows = text_windows("checking", tokenizer, length, most=8)
            samples = _window_samples(windows, interface)
            if task:
                examples = pair_samples(_examples(task), tokenizer, length, interface)
                samples = [*samples[:2], *_batched(list(examples), interface)]
            return MadeUp(BUILT_IN_TEXT, iter(samples))
    windows = random_windows(interface.vocabulary or 2, length, count=8)
    return MadeUp("random tokens", iter(_window_samples(windows, interface)))


def _window_samples(windows: list[np.ndarray], interface: Interface) -> list[Sample]:
    """A long text first, then a padded batch if the graph takes one, and then shorter texts."""
    half = max(len(windows[0]) // 2, 2)
    shortened = [window[:half] for window in windows[1:3]]
    samples = list(token_samples([windows[0], *shortened, *windows[3:]], interface))
    if _takes_padded_batches(interface) and len(windows) > 3:
        ids = np.stack([windows[1][: 2 * half // 3], windows[3][: 2 * half // 3]])
        mask = np.ones_like(ids)
        mask[1, (ids.shape[1] + 1) // 2 :] = 0
        samples[1] = {IDS: ids, MASK: mask}
    return samples


def _takes_padded_batches(interface: Interface) -> bool:
    tokens = interface.text_inputs()
    return bool(tokens.mask and not tokens.fixed_batch and not tokens.fixed_length)


def _batched(samples: list[Sample], interface: Interface) -> Iterator[Sample]:
    """Short texts run far more quickly together. The shortest come first."""
    if not _takes_padded_batches(interface):
        yield from samples
        return
    samples.sort(key=lambda sample: sample[IDS].size)
    for start in range(0, len(samples), _BATCH):
        batch = samples[start : start + _BATCH]
        longest = batch[-1][IDS].size
        yield {key: np.concatenate([_padded(s[key], longest) for s in batch]) for key in batch[0]}


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, ((0, 0), (0, length - array.shape[1]))) if array.ndim == 2 else array


def _examples(task: Task) -> list[list[str]]:
    """Lone texts; or for a reranker, each query with passages that are near it and far from it."""
    texts = sentences()
    if task.kind != "reranker":
        return [[text] for text in (*texts, *passages("checking"))]
    starts = range(0, len(texts), _SENTENCES_A_QUERY)
    return [[texts[at], " ".join(texts[at : at + 3]), *texts[at + 1 :: 40]] for at in starts]


def made_up_arrays(interface: Interface, places: Sequence[PathLike]) -> MadeUp:
    """For any other graph. Raises InputError if an input is of a type that cannot be made up."""
    for name in (name for name, port in interface.ports.items() if port.dtype.kind == "O"):
        raise InputError(f"the input '{name}' is no tensor of numbers, so it cannot be made up")
    if reads_audio(interface):
        with suppress(InputError):  # no config says how the model hears
            clips = ClipReader(interface, places)
            return MadeUp("made-up sounds", map(clips.sample, sounds(clips.features.rate)))
    if any(map(_is_image, interface.ports.values())):
        configs = (preprocessor_config(place, "image_processor") for place in places)
        return MadeUp("made-up images", _with_pictures(interface, next(filter(None, configs), {})))
    return MadeUp("random inputs", _random_arrays(interface))


def _with_pictures(interface: Interface, config: Config) -> Iterator[Sample]:
    images, seeds = list(filter(_is_image, interface.ports.values())), count()
    for sample in random_samples(interface, sys.maxsize, _LENGTH_BESIDE_IMAGES, seed=0):
        yield sample | {port.name: _pixels(port, config, seeds) for port in images}


def _random_arrays(interface: Interface) -> Iterator[Sample]:
    longest = _longest_axis(interface)
    for seed, (batch, length, past) in enumerate(cycle(_ARRAY_SHAPES)):
        length = min(length, longest)
        (sample,) = random_samples(interface, 1, length, seed, batch=batch)
        # A graph that reads tokens has its mask, positions and cache filled in when it is fed.
        yield sample if interface.tokens else _as_sequence(sample, interface, min(past, length))


def _as_sequence(sample: Sample, interface: Interface, past: int) -> Sample:
    """Make a KV cache of `past` slots, the mask and the positions agree, as for hidden states."""
    sample, slots = dict(sample), 0
    for name, port in interface.ports.items():
        free = [axis for axis in range(1, len(port.shape)) if port.size(axis) is None]
        if name.startswith("past") and free:
            sample[name], slots = np.take(sample[name], np.arange(past), axis=free[0]), past
    for name, port in interface.ports.items():
        array = sample[name]
        if "mask" in name and array.ndim > 1 and port.size(-1) is None:
            sample[name] = np.ones((*array.shape[:-1], slots + array.shape[-1]), array.dtype)
            if name == MASK and array.ndim == 2 and not slots:
                sample[name][1:2, array.shape[1] // 2 + 1 :] = 0  # the second row is padded
        elif "position" in name and array.dtype.kind == "i" and array.ndim:
            sample[name] = np.zeros_like(array) + np.arange(
                slots, slots + array.shape[-1], dtype=array.dtype
            )
    return sample


def _longest_axis(interface: Interface) -> int:
    """A size for the free axes that keeps an input with many of them small."""
    longest = _MOST_ELEMENTS
    for port in interface.ports.values():
        sizes = [port.size(axis) for axis in range(1, len(port.shape))]
        if free := sizes.count(None):
            room = _MOST_ELEMENTS / math.prod(filter(None, sizes))
            longest = min(longest, max(int(room ** (1 / free)), 2))
    return longest if longest < 32 else longest - longest % 32


def _is_image(port: Port) -> bool:
    is_numeric = port.dtype.kind in "fV" or port.dtype == np.uint8  # bfloat16's kind is V
    has_channels = port.size(1) in (1, 3) or port.size(3) == 3
    is_named_otherwise = any(word in port.name for word in ("mask", "bias", "past"))
    return len(port.shape) == 4 and is_numeric and has_channels and not is_named_otherwise


def _pixels(port: Port, config: Config, seeds: Iterator[int]) -> np.ndarray:
    """A made-up picture needs no careful cropping, so only the size and range follow `config`."""
    has_channels_first = port.size(1) in (1, 3)
    channels, height, width = map(port.size, (1, 2, 3) if has_channels_first else (3, 1, 2))
    size = width or _side(config), height or _side(config)
    images = (picture(seed).resize(size) for seed in islice(seeds, port.size(0) or 1))
    pixels = np.stack([np.asarray(image) for image in images])
    if port.dtype != np.uint8:
        pixels = pixels / 255 if config.get("do_rescale", True) else pixels
        if config.get("do_normalize", True):
            mean, deviation = config.get("image_mean"), config.get("image_std")
            pixels = (pixels - (mean or _IMAGE_MEAN)) / (deviation or _IMAGE_DEVIATION)
    pixels = pixels[..., :channels]
    pixels = pixels.transpose(0, 3, 1, 2) if has_channels_first else pixels
    return np.ascontiguousarray(pixels, port.dtype)


def _side(config: Config) -> int:
    size = config.get("crop_size") or config.get("size")
    sides = size.values() if isinstance(size, dict) else [size]
    return min((side for side in sides if isinstance(side, int)), default=_IMAGE_SIDE)
