"""A vision-language model's samples, from a folder of images or a file of prompts."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.images import SUFFIXES
from onnxq.data.listing import files_of_kind, shuffled
from onnxq.data.made_up.questions import QUESTIONS
from onnxq.data.message_images import has_images
from onnxq.data.parts import Part, items_in
from onnxq.data.prompt_files import PromptFile
from onnxq.data.prompts import Prompts, images_of
from onnxq.data.vision import UnusableImage, Vision
from onnxq.decoding.generator import Generator
from onnxq.errors import InputError, warn
from onnxq.files import PathLike
from onnxq.model.bundle import Bundle
from onnxq.model.interface import Sample

_PROMPTS_CONSIDERED = 8192  # in calibration, a larger file is not read to its end


def holds_images(path: PathLike) -> bool:
    """As against prompts."""
    return os.path.isdir(path) or Path(path).suffix.lower() in SUFFIXES


class PromptReader:
    """Makes samples as `generate` would prompt the model. `brief` is that of VisionProcessor."""

    def __init__(self, bundle: Bundle, tokenizer: PathLike, *, brief: bool) -> None:
        generator = Generator(bundle, tokenizer)
        self._vision = Vision(bundle, generator, brief=brief)
        self._prompts = Prompts(generator, vision=self._vision)

    def sample(self, item: Any) -> Sample:
        """Of a text, messages or a record. The model is left to write the last answer itself."""
        if isinstance(item, InputError):
            raise item
        messages = self._prompts.conversation(item)
        if isinstance(messages[-1], Mapping) and messages[-1].get("role") == "assistant":
            messages.pop()
        tools = item.get("tools") if isinstance(item, Mapping) else None
        return self._vision.sample(self._prompts.encode(messages, tools))

    def folder_samples(
        self, source: PathLike, questions: PathLike | None, seed: int, part: Part
    ) -> Iterator[Sample]:
        """Each image with the next of the prompts in the file `questions`, or of our own."""
        files = shuffled(items_in(part, files_of_kind(source, SUFFIXES, "images")), seed)
        prompts: Iterable[Any] = PromptFile(Path(questions)) if questions else QUESTIONS
        unusable = 0
        for file, prompt in zip(files, cycle(prompts), strict=False):
            if isinstance(prompt, InputError):
                raise prompt
            if _has_images(prompt):
                raise InputError(f"{questions} names images of its own, so leave --images out")
            try:
                record = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
                yield self.sample({**record, "image": file})
            except UnusableImage as error:
                warn(f"left out {error}")
                unusable += 1
        if files and unusable == len(files):
            raise InputError(f"{source} holds no readable image")

    def file_samples(self, source: PathLike, part: Part, seed: int | None) -> Iterator[Sample]:
        """In the file's order; or with a `seed`, which is for calibration, from all over it."""
        numbered: Iterable[tuple[int, Any]] = enumerate(PromptFile(Path(source)), 1)
        numbered = items_in(part, numbered)
        if seed is not None:
            listed = list(islice(numbered, _PROMPTS_CONSIDERED))
            if listed and not any(_has_images(item) for _, item in listed):
                raise InputError(
                    f"{source} names no image. A vision-language model is calibrated on a folder "
                    'of images, or on JSONL such as {"image": "cat.jpg", "prompt": "What is this?"}'
                )
            numbered = (listed[at] for at in np.random.default_rng(seed).permutation(len(listed)))
        for number, item in numbered:
            try:
                yield self.sample(item)
            except InputError as error:
                raise InputError(f"{source}, prompt {number}: {error}") from error


def _has_images(item: Any) -> bool:
    if isinstance(item, Mapping):
        return bool(images_of(item)) or any(
            _has_images(item.get(k)) for k in ("messages", "prompt")
        )
    return isinstance(item, list) and has_images(item)
