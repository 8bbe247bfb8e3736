"""From the data that a user names to the samples of a graph, for every command."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.answers import Answerer, EncoderDecoderAnswerer, is_decoder, longest_source
from onnxq.data.arrays import array_names, array_samples, random_samples
from onnxq.data.examples import example_samples
from onnxq.data.image_answers import ImageAnswerer
from onnxq.data.image_prompts import PromptReader, holds_images
from onnxq.data.images import ImageSamples
from onnxq.data.made_up.questions import made_up_prompts
from onnxq.data.parts import Part
from onnxq.data.recordings import audio_samples
from onnxq.data.records import ChatLog
from onnxq.data.text import read_documents, read_records
from onnxq.data.windows import longest_window, token_samples, token_windows
from onnxq.errors import InputError, check_choice
from onnxq.files import PathLike
from onnxq.model.bundle import Bundle
from onnxq.model.chat_template import find_chat_template
from onnxq.model.config_files import find_file
from onnxq.model.interface import EMBEDDINGS, Interface, Sample
from onnxq.model.task import KINDS, POOLINGS, Task, find_task, reads_audio, reads_images, text_probe
from onnxq.model.tokenizer import load_tokenizer
from onnxq.model.vision_language import PIXELS, encoder_inputs, encoder_runs

Run = Callable[[Sample], dict[str, np.ndarray]]
Unit = Literal["window", "line", "image", "clip", "array", "prompt", "random"]

_RANDOM_LENGTH = 32


@dataclass(frozen=True)
class Data:
    """The options that say what to read, and how."""

    kind: str = "random"  # or text, inputs, images or audio
    source: Any = None  # a path; or for inputs, also arrays by name
    tokenizer: PathLike | None = None
    window_length: int | None = None
    seed: int = 0
    task: str = "auto"
    pooling: str | None = None
    part: Part = "all"
    questions: PathLike | None = None  # for a vision-language model: prompts to go with images
    brief: bool = False  # for a rewrite: its prompts are shuffled, and each image is one tile

    def __post_init__(self) -> None:
        if self.kind == "text" and _is_npz(self.source):
            raise InputError(f"{self.source} holds arrays: give it as --inputs")
        is_path = isinstance(self.source, str | os.PathLike)
        if self.kind in ("text", "inputs") and is_path and os.path.isdir(self.source):
            raise InputError(f"{self.source} is a folder, but only images and audio come in one")
        if self.window_length is not None and self.window_length < 2:
            raise InputError(f"--window-length must be at least 2; got {self.window_length}")
        if self.seed < 0:
            raise InputError(f"--seed must be 0 or more; got {self.seed}")
        check_choice("--task", self.task, ("auto", *KINDS, "other"))
        check_choice("--pooling", self.pooling or "mean", POOLINGS)

    def tokenizer_place(self, places: Iterable[PathLike]) -> PathLike:
        """The one that was named, or else the first of `places` that has a tokenizer."""
        if self.tokenizer is not None:
            return self.tokenizer
        for place in places:
            if find_file(place, "tokenizer.json"):
                return place
        raise InputError("there is no tokenizer.json beside the model, so text needs --tokenizer")


def kind_of(path: PathLike, bundle: Bundle) -> str:
    """The kind of data at `path`, for an option that takes any: it is what the model reads."""
    if _is_npz(path):
        return "inputs"
    if bundle.is_vision_language:
        return "images" if holds_images(path) else "text"
    entry = Interface(bundle.entry.proto.graph)
    if reads_audio(entry):
        return "audio"
    return "images" if reads_images(entry) else "text"


def _is_npz(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npz"


@dataclass(frozen=True)
class Samples:
    """Data that is read as it is needed. A caller may choose among its `items`, and `feed` those.

    An item is a sample of the graph that reads the user's input, or else a window's token ids.
    """

    interface: Interface
    unit: Unit  # what an item is
    items: Iterable[Any]
    feed: Callable[[Iterable[Any]], Iterator[Sample]] = iter
    task: Task | None = None
    is_causal: bool = False
    is_answered: bool = False  # whether `feed` has the model answer the items
    window_length: int = 0

    def __iter__(self) -> Iterator[Sample]:
        return self.feed(self.items)


def open_samples(
    data: Data,
    bundle: Bundle,
    interface: Interface,
    run: Run,
    *,
    places: Sequence[PathLike] = (),
    provider: str = "cpu",
    calibrating: bool = False,
) -> Samples:
    """The samples of the graph of `bundle` that has `interface`. Empty data is refused.

    `run` runs that graph, to learn what it is for and how many tokens it takes. The tokenizer and
    configs are those beside the first of `places` to have them, or else beside the bundle.
    """
    places = [*places, *filter(None, [bundle.entry.path])]
    seed = data.seed if calibrating else None
    if bundle.is_vision_language and _are_prompts(data, interface, calibrating):
        return _prompt_samples(
            data, bundle, interface, data.tokenizer_place(places), provider, seed
        )
    reader = _Reader(data, bundle, interface, run, places, calibrating)
    if bundle.is_single or not is_decoder(interface.ports) or _suits_decoder(data):
        return reader.samples()

    # A decoder reads what its encoder has made of the data, and the model's own answers to it.
    answerer = open_answerer(bundle, data.tokenizer_place(places), provider)
    read = replace(reader, data=replace(data, task="other"), interface=answerer.entry).samples()
    feed = partial(answerer.decoder_samples, interface, seed=seed)
    return replace(read, interface=interface, feed=feed, is_answered=True)


def open_answerer(
    bundle: Bundle, tokenizer: PathLike | None, provider: str, cache: str | None = None
) -> Answerer:
    kind = ImageAnswerer if bundle.is_vision_language else EncoderDecoderAnswerer
    return kind(bundle, tokenizer, provider, cache)


def _are_prompts(data: Data, interface: Interface, calibrating: bool) -> bool:
    """As against arrays for one of a vision-language model's graphs, as for any graph."""
    if data.kind == "audio":
        raise InputError("the model reads images and text, so --audio does not apply")
    if data.kind == "random":
        return calibrating or interface.tokens is not None
    return data.kind != "inputs"


def _prompt_samples(
    data: Data,
    bundle: Bundle,
    interface: Interface,
    tokenizer: PathLike,
    provider: str,
    fitting_seed: int | None,
) -> Samples:
    """For a graph of a vision-language model. The embedding's are the whole prompts."""
    reader = PromptReader(bundle, tokenizer, brief=data.brief)
    prompts: Iterable[Sample]
    if data.kind == "random":
        purpose = "checking" if fitting_seed is None else "fitting"
        prompts = map(reader.sample, made_up_prompts(purpose, data.seed))
    elif holds_images(data.source):
        prompts = reader.folder_samples(data.source, data.questions, data.seed, data.part)
    else:
        prompts = reader.file_samples(data.source, data.part, data.seed if data.brief else None)
    _, prompts = _peek(prompts, data)
    unit: Unit = "random" if data.kind == "random" and fitting_seed is None else "prompt"

    if EMBEDDINGS in interface.ports:
        answerer = open_answerer(bundle, tokenizer, provider)
        feed = partial(answerer.decoder_samples, interface, seed=fitting_seed)
        return Samples(interface, unit, prompts, feed, is_answered=True)
    if PIXELS in interface.ports:
        images = filter(None, map(encoder_inputs, prompts))
        return Samples(interface, unit, chain.from_iterable(map(encoder_runs, images)))
    return Samples(interface, unit, prompts)


def _suits_decoder(data: Data) -> bool:
    return data.kind == "random" or (data.kind == "inputs" and is_decoder(array_names(data.source)))


@dataclass(frozen=True)
class _Reader:
    """Reads data for the graph that takes the user's input."""

    data: Data
    bundle: Bundle
    interface: Interface
    run: Run
    places: Sequence[PathLike]
    calibrating: bool

    def samples(self) -> Samples:
        if self.data.kind == "text":
            return self._text_samples()
        unit, items = self._untokenized()
        if self.calibrating:  # which needs no task, and may have too large a model to run for one
            return Samples(self.interface, unit, items)
        first, items = _peek(items, self.data)
        is_causal = unit == "array" and self._is_causal()
        return Samples(self.interface, unit, items, task=self._task(first), is_causal=is_causal)

    def _untokenized(self) -> tuple[Unit, Iterable[Sample]]:
        data, interface = self.data, self.interface
        if data.kind == "audio":
            return "clip", audio_samples(data.source, interface, self.places, data.seed, data.part)
        if data.kind == "images":
            return "image", ImageSamples(data.source, interface, self.places, data.seed, data.part)
        if data.kind == "inputs":
            return "array", array_samples(data.source, interface, data.part)
        length = data.window_length or _RANDOM_LENGTH
        return "random", random_samples(interface, sys.maxsize, length, data.seed)

    def _text_samples(self) -> Samples:
        data, interface, length = self.data, self.interface, self._window_length()
        tokenizer_place = data.tokenizer_place(self.places)
        tokenizer, task = load_tokenizer(tokenizer_place), self._text_task()
        if task or not self.bundle.is_single:
            lines = example_samples(data.source, tokenizer, length, interface, task, data.part)
            _, items = _peek(lines, data)
            return Samples(interface, "line", items, task=task)

        is_causal = self._is_causal()
        chat_tokens = _chat_encoder(tokenizer, [tokenizer_place, *self.places])
        windows = token_windows(
            read_documents(data.source, blank_lines=not self.calibrating, part=data.part),
            tokenizer,
            length,
            # Published perplexities use none, whereas an encoder is lost without its own.
            special_tokens=self.calibrating or not is_causal,
            chat_tokens=chat_tokens if is_causal else None,
        )
        if not self.calibrating:  # a lone token has none to predict
            windows = (window for window in windows if len(window) > 1)
        _, items = _peek(windows, data)
        feed = partial(token_samples, interface=interface)
        return Samples(interface, "window", items, feed, is_causal=is_causal, window_length=length)

    def _window_length(self) -> int:
        if reads_audio(self.interface):
            raise InputError(
                "the model reads audio: give it a recording, or a folder, with --audio"
            )
        fixed, wanted = self.interface.text_inputs().fixed_length, self.data.window_length
        if wanted and fixed and wanted > fixed:
            raise InputError(f"the model takes {fixed} tokens, so a window cannot have {wanted}")
        if self.bundle.is_single:
            return wanted or longest_window(self.interface, self.run)
        return wanted or fixed or longest_source(self.bundle)

    def _text_task(self) -> Task | None:
        """Calibration wants many rows and not whole examples, so it keeps only pairs apart."""
        if not self.calibrating:
            return self._task(text_probe(self.interface))
        if not self.bundle.is_single or self.interface.state:
            return None
        has_pairs = len(next(read_records(self.data.source, tabs=True), [])) > 1
        task = self._task(text_probe(self.interface)) if has_pairs else None
        return task if task and task.kind != "embedder" else None

    def _task(self, probe: Sample) -> Task | None:
        wanted = self.data.task
        has_none = wanted == "other" or (wanted == "auto" and self.interface.decodes_with_state)
        outputs = {} if has_none else self.run(probe)
        return find_task(self.interface, probe, outputs, wanted, self.data.pooling, self.places)

    def _is_causal(self) -> bool:
        return self.bundle.is_single and self.interface.is_causal(self.run)


def _chat_encoder(tokenizer: Tokenizer, places: list[PathLike]) -> Callable[[ChatLog], list[int]]:
    find_template = cache(partial(find_chat_template, places, tokenizer))  # once a log needs it

    def encode(log: ChatLog) -> list[int]:
        try:
            if (template := find_template()) is None:
                raise InputError("a chat log needs a chat template, and the model has none")
            return template.encode(
                log.messages, log.tools, log.arguments, add_generation_prompt=False
            )
        except InputError as error:
            raise InputError(f"{log.place}: {error}") from error

    return encode


def _peek(items: Iterable[Any], data: Data) -> tuple[Any, Iterable[Any]]:
    """The first item, and all of them."""
    rest = iter(items)
    first = next(rest, None)
    if first is None and data.part == "held":
        raise InputError("the data is too little to hold some out")
    if first is None:
        raise InputError(f"{data.source} holds no text")
    return first, chain([first], rest) if rest is items else items
