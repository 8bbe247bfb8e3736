"""From messages to the tokens that a model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxq.errors import InputError
from onnxq.model.chat_template import render_chat
from onnxq.model.config_files import Source
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.tokenizer import load_tokenizer, tokenizer_errors

Message = Mapping[str, Any]


class Prompts:
    """The tokenizer of the first of `places`, and the chat template and settings of any."""

    def __init__(self, places: list[Source], chat: bool | None) -> None:
        self.tokenizer, self.files = load_tokenizer(places[0]), GenerationConfig(places)
        self._chat = chat
        self.template = None if chat is False else self.files.chat_template()
        if chat:
            self.require_template("--chat")

    def require_template(self, user: str) -> None:
        if self.template is None:
            cause = "--no-chat turns that off" if self._chat is False else "the model has none"
            raise InputError(f"{user} needs a chat template, and {cause}")

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Without a template, the messages' contents are joined."""
        if self.template is None:
            prompt = "".join(message["content"] for message in messages)
        else:
            prompt = render_chat(self.template, messages, self.files.special_tokens())
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid UTF-8") from error
        with tokenizer_errors():
            ids = self.tokenizer.encode(prompt, add_special_tokens=self.template is None).ids
        if not ids:
            raise InputError("the prompt is empty")
        return ids


def check_prompt(ids: list[int], vocabulary: int | None, context: int | None) -> None:
    if vocabulary and max(ids) >= vocabulary:
        raise InputError(f"the model knows {vocabulary} tokens; the tokenizer has more")
    if context and len(ids) > context:
        raise InputError(f"the prompt has {len(ids)} tokens, and the model takes {context}")
