"""From a prompt to the tokens that a model reads."""

from collections.abc import Sequence

from onnxq.decoding.generator import Generator
from onnxq.errors import InputError
from onnxq.generation.request import Request
from onnxq.model.chat_messages import Message, checked_messages, text_of
from onnxq.model.chat_template import find_chat_template
from onnxq.model.tokenizer import tokenizer_errors


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Prompts:
    """Applies the chat template if the model has one, unless `chat` is False."""

    def __init__(self, generator: Generator, chat: bool | None, system: str | None = None) -> None:
        self.generator, self._chat, self.template = generator, chat, None
        if chat is not False:
            self.template = find_chat_template(generator.places, generator.tokenizer)
        if chat or system is not None:
            self.require_template("--chat" if chat else "--system")
        self.opening = [] if system is None else [message("system", system)]

    def require_template(self, user: str) -> None:
        if self.template is None:
            cause = "--no-chat turns that off" if self._chat is False else "the model has none"
            raise InputError(f"{user} needs a chat template, and {cause}")

    def conversation(self, prompt: str | Sequence[Message]) -> list[Message]:
        """A prompt as messages, after the system's."""
        if isinstance(prompt, str):
            return [*self.opening, message("user", prompt)]
        if not isinstance(prompt, Sequence):
            raise InputError(f"a prompt is a text or a list of messages; got {prompt!r:.40}")
        if not prompt:
            raise InputError("the prompt has no messages")
        self.require_template("a list of messages")
        return [*self.opening, *prompt]

    def encode(self, messages: Sequence[Message], request: Request) -> list[int]:
        if self.template is not None:
            ids = self.template.encode(messages, request.tools, request.template_args)
        else:
            if request.tools or request.template_args:
                self.require_template("--tools" if request.tools else "--template-arg")
            ids = self._joined(messages)
        if not ids:
            raise InputError("the prompt is empty")
        return ids

    def _joined(self, messages: Sequence[Message]) -> list[int]:
        """The messages as one raw text, in which the user may write control tokens."""
        texts = [text_of(message.get("content")) for message in checked_messages(messages)]
        if None in texts:
            self.require_template("a tool's call or result")
        with tokenizer_errors():
            return self.generator.tokenizer.encode("".join(filter(None, texts))).ids
