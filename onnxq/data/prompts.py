"""From a prompt to the tokens and images that a model reads."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from onnxq.data.message_images import ImageSources, as_sources, split_pictures, with_images
from onnxq.data.vision import Prompt, Vision
from onnxq.decoding.generator import Generator
from onnxq.errors import InputError
from onnxq.model.chat_messages import (
    IMAGE_PART,
    Message,
    checked_messages,
    text_of,
    without_images,
)
from onnxq.model.chat_template import find_chat_template
from onnxq.model.tokenizer import tokenizer_errors


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Prompts:
    """Applies the chat template if the model has one, unless `chat` is False.

    A model without `vision` reads only text.
    """

    def __init__(
        self,
        generator: Generator,
        chat: bool | None = None,
        system: str | None = None,
        vision: Vision | None = None,
    ) -> None:
        self.generator, self.vision, self._chat, self.template = generator, vision, chat, None
        if chat is not False:
            self.template = find_chat_template(generator.places, generator.tokenizer)
        if chat or system is not None:
            self.require_template("--chat" if chat else "--system")
        self.opening = [] if system is None else [message("system", system)]

    def require_template(self, user: str) -> None:
        if self.template is None:
            cause = "--no-chat turns that off" if self._chat is False else "the model has none"
            raise InputError(f"{user} needs a chat template, and {cause}")

    def conversation(self, prompt: Any, image: ImageSources | None = None) -> list[Message]:
        """A text, messages or a record with either, as messages after the system's."""
        if isinstance(prompt, Mapping):
            prompt, image = prompt_of(prompt), images_of(prompt) or image
        if isinstance(prompt, str):
            return self.with_image([*self.opening, message("user", prompt)], image)
        if not isinstance(prompt, Sequence):
            raise InputError(f"a prompt is a text or a list of messages; got {prompt!r:.40}")
        if not prompt:
            raise InputError("the prompt has no messages")
        self.require_template("a list of messages")
        return self.with_image([*self.opening, *prompt], image)

    def with_image(self, messages: Sequence[Message], image: ImageSources | None) -> list[Message]:
        sources = as_sources(image)
        if sources and not self.vision:
            raise InputError("the model reads only text: an image needs a vision-language model")
        return with_images(messages, sources)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Prompt:
        images, expand = [], None
        if self.vision:
            messages, pictures = split_pictures(messages)
            images = self.vision.prepared(pictures)
            expand = partial(self.vision.expanded, images)
        if self.template is not None:
            ids = self.template.encode(messages, tools, template_args, expand_images=expand)
        else:
            if tools or template_args:
                self.require_template("--tools" if tools else "--template-arg")
            turns = checked_messages(messages, images=bool(self.vision))
            text = "".join(self._raw_text(turn.get("content")) for turn in turns)
            with tokenizer_errors():
                ids = self.generator.tokenizer.encode(expand(text) if expand else text).ids
        if not ids:
            raise InputError("the prompt is empty")
        return Prompt(ids, images)

    def _raw_text(self, content: Any) -> str:
        """The user may write control tokens here, and so say where the images go."""
        text = text_of(without_images(content))
        if text is None:
            self.require_template("a tool's call or result")
        images = content.count(IMAGE_PART) if isinstance(content, list) else 0
        if self.vision and images and self.vision.marker not in str(text):
            return f"{self.vision.marker}\n" * images + str(text)
        return str(text)


def prompt_of(record: Mapping[str, Any]) -> Any:
    for key in ("messages", "prompt", "text"):
        if record.get(key) is not None:
            return record[key]
    raise InputError('a record needs a "prompt", a "text" or "messages"')


def images_of(record: Mapping[str, Any]) -> list[Any]:
    return [*as_sources(record.get("image")), *as_sources(record.get("images"))]
