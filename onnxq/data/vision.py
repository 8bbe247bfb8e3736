"""The images of a vision-language model's prompts, from their files to their embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxq.data.image_tokens import ImageTokens, VisionProcessor
from onnxq.data.message_images import Picture
from onnxq.decoding.generator import Generator
from onnxq.decoding.vision import VisionEncoder
from onnxq.errors import InputError
from onnxq.model.bundle import VISION, Bundle
from onnxq.model.image_spans import ImageSpan
from onnxq.model.interface import IDS, Interface, Sample
from onnxq.model.vision_language import GRIDS, IS_IMAGE, joined, spans_of

_REMEMBERED = 16  # encoded images, or all of the last prompt's if it has more


class UnusableImage(InputError):
    """The fault lies with one image, and not with the model or the prompt."""


@dataclass(eq=False)
class PromptImage:
    digest: bytes
    tokens: ImageTokens
    inputs: Sample  # the vision encoder's, until it has made the `features` of them
    features: np.ndarray | None = None


class Prompt(NamedTuple):
    ids: list[int]
    images: Sequence[PromptImage]


class Vision:
    """Loads the processor and the encoder when an image first needs them, and remembers images.

    `brief` is that of VisionProcessor.
    """

    def __init__(
        self,
        bundle: Bundle,
        generator: Generator,
        threads: int | None = None,
        *,
        brief: bool = False,
    ) -> None:
        self._model, self._generator = bundle.graphs[VISION], generator
        self._threads, self._brief = threads, brief
        self._encoded: dict[bytes, PromptImage] = {}  # the most recent last

    @cached_property
    def processor(self) -> VisionProcessor:
        encoder, generator = Interface(self._model.proto.graph), self._generator
        return VisionProcessor(encoder, generator.config, generator.tokenizer, brief=self._brief)

    @cached_property
    def encoder(self) -> VisionEncoder:
        return VisionEncoder(self._model, self._generator.provider, self._threads)

    @property
    def marker(self) -> str:
        """What stands for an image in a text, before it is expanded."""
        return self.processor.marker

    def prepared(self, pictures: Sequence[Picture]) -> list[PromptImage]:
        """Images that cannot fit are refused here, before any of them is encoded."""
        known, images, tokens = dict(self._encoded), [], 0
        context = self._generator.config.context_length()
        for picture in pictures:
            if picture.digest not in known:
                known[picture.digest] = self._prepared(picture)
            images.append(known[picture.digest])
            tokens += images[-1].tokens.count
            if context and tokens > context:
                raise InputError(
                    f"the prompt's first {len(images)} images have {tokens} tokens, "
                    f"and the model takes {context}"
                )
        return images

    def _prepared(self, picture: Picture) -> PromptImage:
        processor = self.processor
        _ = processor.images  # a fault of its config is no fault of this picture
        try:
            inputs, tokens = processor(picture.decoded())
        except InputError as error:
            raise UnusableImage(f"{picture.name}: {error}") from error
        return PromptImage(picture.digest, tokens, inputs)

    def expanded(self, images: Sequence[PromptImage], text: str) -> str:
        """The text with each image's tokens in place of its marker."""
        if not images:
            return text
        first, *rest = text.split(self.marker)
        if len(rest) != len(images):
            raise InputError(
                f"the prompt has {len(images)} images, but its text or chat template "
                f"writes {self.marker} {len(rest)} times"
            )
        return first + "".join(i.tokens.text + after for i, after in zip(images, rest, strict=True))

    def text_ids(self, prompt: Prompt) -> list[int]:
        """Its ids, with 0 where an image goes."""
        return self._layout(prompt)[IDS][0].tolist()

    def sample(self, prompt: Prompt) -> Sample:
        """Of a prompt whose images have not been encoded."""
        inputs = joined([image.inputs for image in prompt.images]) if prompt.images else {}
        return self._layout(prompt) | inputs

    def open(self, prompt: Prompt) -> int:
        """Open the encoder if `spans` will need it, and count the images that it will encode."""
        new = {image for image in prompt.images if image.features is None}
        if new:
            _ = self.encoder
        return len(new)

    def spans(self, prompt: Prompt) -> list[ImageSpan]:
        """The prompt's images as the decoding loop takes them."""
        features = []
        for image in prompt.images:
            if image.features is None:
                image.features, image.inputs = self.encoder.features(image.inputs), {}
            features.append(image.features)
            self._encoded[image.digest] = self._encoded.pop(image.digest, image)
        for digest in list(self._encoded)[: -max(_REMEMBERED, len(prompt.images))]:
            del self._encoded[digest]
        return spans_of(self._layout(prompt), np.concatenate(features) if features else None)

    def _layout(self, prompt: Prompt) -> Sample:
        """Its sample, but for the encoder's inputs."""
        ids = np.array([prompt.ids], np.int64)
        is_image = ids == (self.processor.placeholder_id if prompt.images else -1)
        if is_image.sum() != (wanted := sum(image.tokens.count for image in prompt.images)):
            raise InputError(
                f"the prompt's images have {wanted} tokens, and its text has room for "
                f"{is_image.sum()}: the tokenizer must have the image token as a special one"
            )
        sample = {IDS: np.where(is_image, 0, ids), IS_IMAGE: is_image}
        grids = [image.tokens.grid for image in prompt.images if image.tokens.grid]
        return sample | ({GRIDS: np.array(grids)} if grids else {})
