"""From the options that name the data to the samples that both models run on."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from onnxq.comparison.runners import Runner
from onnxq.data.arrays import Arrays, array_samples, random_samples
from onnxq.data.examples import example_samples
from onnxq.data.images import ImageSamples
from onnxq.data.recordings import audio_samples, reads_audio
from onnxq.data.text import read_documents
from onnxq.data.windows import longest_window, token_samples, token_windows
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.generation.answers import answer, decoder_samples, longest_source, sources
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.model.bundle import ENCODER, Graphs
from onnxq.model.config_files import companion_file
from onnxq.model.interface import Interface, Sample
from onnxq.model.task import Task
from onnxq.model.tokenizer import load_tokenizer

Item = TypeVar("Item")

WINDOWS = 8
_EXAMPLES = 200  # enough for neighbours and ranks to mean something
_RANDOM_LENGTH = 32


@dataclass(frozen=True)
class Data:
    """The arguments of `compare` that choose the samples."""

    text: PathLike | None
    inputs: Arrays | None
    images: PathLike | None
    audio: PathLike | None
    windows: int | None
    window_length: int | None
    tokenizer: PathLike | None
    seed: int

    def __post_init__(self) -> None:
        if len(given := self._given()) > 1:
            raise InputError(f"give --{given[0]} or --{given[1]}, not both")
        if self.text is not None and Path(self.text).suffix.lower() == ".npz":
            raise InputError(f"{self.text} holds arrays: give it as --inputs")
        for path in (self.text, self.inputs):
            if isinstance(path, str | os.PathLike) and os.path.isdir(path):
                raise InputError(f"{path} is a folder, which only --images and --audio take")
        if self.windows is not None and self.windows < 0:
            raise InputError(f"--windows must be 0 (all) or more; got {self.windows}")
        if self.window_length is not None and self.window_length < 2:
            raise InputError(f"--window-length must be at least 2; got {self.window_length}")
        if self.seed < 0:
            raise InputError(f"--seed must be 0 or more; got {self.seed}")

    def _given(self) -> list[str]:
        kinds = ("text", "inputs", "images", "audio")
        return [kind for kind in kinds if getattr(self, kind) is not None]

    @property
    def kind(self) -> str:
        return next(iter(self._given()), "random")

    def count(self, usual: int) -> int:
        """0 means all."""
        return usual if self.windows is None else self.windows

    def tokenizer_place(self, places: Iterable[PathLike]) -> PathLike:
        if self.tokenizer is not None:
            return self.tokenizer
        for place in places:
            if companion_file(place, "tokenizer.json"):
                return place
        raise InputError(
            "there is no tokenizer.json beside either model. Name one with --tokenizer"
        )


class Samples:
    """The first `count` of a source that is not empty, or all of it for 0."""

    def __init__(self, source: Iterable[Sample], count: int, name: object = None) -> None:
        self._rest, self.count = iter(source), count
        first = next(self._rest, None)
        if first is None:
            raise InputError(f"{name} holds no text to compare on")
        self.first = first

    def __iter__(self) -> Iterator[Sample]:
        return islice(chain([self.first], self._rest), self.count or None)

    def has_more(self) -> bool:
        """Once they have been read."""
        try:
            return next(self._rest, None) is not None
        except InputError:  # a fault further on is no fault of the samples that were asked for
            return True


def counted(items: Iterator[Item], most: int) -> tuple[Iterator[Item], int]:
    """The same items, and how many of the first `most` there are, for the progress bar."""
    first = list(islice(items, most))
    return chain(first, items), len(first)


def text_samples(
    data: Data,
    interface: Interface,
    places: Sequence[PathLike],
    run: Runner,
    task: Task | None,
    causal: bool,
) -> Samples:
    assert data.text is not None
    fixed, wanted = interface.text_inputs().fixed_length, data.window_length
    if wanted and fixed and wanted > fixed:
        raise InputError(f"the model takes {fixed} tokens, so a window cannot have {wanted}")
    length = wanted or longest_window(interface, run)
    tokenizer = load_tokenizer(data.tokenizer_place(places))
    if task:
        examples = example_samples(data.text, tokenizer, length, interface, task.kind)
        return Samples(*counted(examples, data.count(_EXAMPLES)), data.text)
    # Published perplexities use no special tokens, whereas an encoder is lost without its own.
    cut = token_windows(read_documents(data.text), tokenizer, length, special_tokens=not causal)
    windows = islice((window for window in cut if len(window) > 1), data.count(WINDOWS) or None)
    return Samples(token_samples(windows, interface), data.count(WINDOWS), data.text)


def other_samples(data: Data, interface: Interface, places: Sequence[PathLike]) -> Samples:
    if data.audio is not None:
        clips = audio_samples(data.audio, interface, places, data.seed)
        return Samples(*counted(clips, data.count(WINDOWS)))
    if data.images is not None:
        images = ImageSamples(data.images, interface, places, data.seed)
        return Samples(images, min(len(images), data.count(_EXAMPLES) or len(images)))
    if data.inputs is not None:
        given = array_samples(data.inputs, interface)
        return Samples(given, min(len(given), data.windows or len(given)))
    count, length = data.windows or WINDOWS, data.window_length or _RANDOM_LENGTH
    return Samples(random_samples(interface, count, length, data.seed), count)


def encoder_samples(
    data: Data, writer: EncoderDecoderWriter, places: Sequence[PathLike]
) -> Iterable[Sample]:
    """All that there are, for an encoder-decoder. A line of text is one input."""
    encoder = writer.model.interfaces[ENCODER]
    if data.text is None:
        return other_samples(
            data if data.kind == "random" else replace(data, windows=0), encoder, places
        )
    if reads_audio(encoder):
        raise InputError("the model reads audio: give it a recording, or a folder, with --audio")
    length = data.window_length or longest_source(writer)
    return example_samples(data.text, writer.prompts.tokenizer, length, encoder)


def answer_samples(
    data: Data, interface: Interface, graphs: Graphs, places: Sequence[PathLike]
) -> Samples:
    """For a decoder that is compared alone: what it reads as the reference's `graphs` answer."""
    writer = EncoderDecoderWriter(graphs, tokenizer=data.tokenizer_place(places))
    inputs = sources(writer, encoder_samples(data, writer, places))
    answers = (answer(writer, source) for source in islice(inputs, data.count(WINDOWS) or None))
    return Samples(decoder_samples(writer, interface, answers), 0, data.text or data.audio)
