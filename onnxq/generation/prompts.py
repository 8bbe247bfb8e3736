"""From messages to the tokens that a model reads."""

from collections.abc import Sequence

from onnxq.errors import InputError
from onnxq.generation.request import Request
from onnxq.model.chat_messages import Message, checked_messages, text_of
from onnxq.model.chat_template import find_chat_template
from onnxq.model.config_files import Source
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.tokenizer import load_tokenizer, tokenizer_errors


class Prompts:
    """The tokenizer of the first of `places`, and the chat template and settings of any."""

    def __init__(self, places: list[Source], chat: bool | None) -> None:
        self.tokenizer, self.files = load_tokenizer(places[0]), GenerationConfig(places)
        self._chat = chat
        self.template = None if chat is False else find_chat_template(places, self.tokenizer)
        if chat:
            self.require_template("--chat")

    def require_template(self, user: str) -> None:
        if self.template is None:
            cause = "--no-chat turns that off" if self._chat is False else "the model has none"
            raise InputError(f"{user} needs a chat template, and {cause}")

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
            return self.tokenizer.encode("".join(filter(None, texts))).ids


def check_prompt(ids: list[int], vocabulary: int | None, context: int | None) -> None:
    if vocabulary and max(ids) >= vocabulary:
        raise InputError(f"the model knows {vocabulary} tokens; the tokenizer has more")
    if context and len(ids) > context:
        raise InputError(f"the prompt has {len(ids)} tokens, and the model takes {context}")
