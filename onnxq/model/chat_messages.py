"""A conversation's messages: their check, and the two forms of their content."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxq.errors import InputError

Message = Mapping[str, Any]

IMAGE_PART = {"type": "image"}  # all that a template is shown of an image

_MOST_BYTES = 4_000_000  # about a million tokens, and a tokenizer takes 200 bytes for each byte
_MOST_DEPTH = 100
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def plain_data(value: Any, what: str) -> Any:
    """A copy that holds only what JSON does, which is all that a template may see."""

    def convert(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, np.generic):
            return item.item()
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        if hasattr(item, "model_dump"):  # pydantic's models, such as an OpenAI client's tool calls
            return item.model_dump()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        text = json.dumps(value, default=convert, ensure_ascii=False)
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid UTF-8") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be JSON data: {error}") from error
    if size > _MOST_BYTES:
        raise InputError(f"{what} is over {_MOST_BYTES // 10**6} MB")
    copy = json.loads(text)
    if _is_deeper(copy, _MOST_DEPTH):
        raise InputError(f"{what} is nested over {_MOST_DEPTH} deep")
    return copy


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


def checked_messages(messages: Sequence[Message], *, images: bool = False) -> list[dict[str, Any]]:
    """A plain copy, with the keys that transformers would show a template.

    With `images`, a content's parts may include IMAGE_PART.
    """
    copy = plain_data(messages, "the prompt")
    if not isinstance(copy, list) or not copy:
        raise InputError("the prompt has no messages")
    return [_checked(each, f"message {number}", images) for number, each in enumerate(copy, 1)]


def _checked(message: Any, name: str, images: bool) -> dict[str, Any]:
    items = message.items() if isinstance(message, dict) else ()
    message = {key: value for key, value in items if value is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not message.keys() & {"content", "tool_calls"}:
        raise InputError(f'{name} must be a dict with a "role" and a "content" or "tool_calls"')
    if images:
        content = without_images(content)
    may_be_data = role in ("tool", "ipython")  # a tool's result may be any JSON
    if not may_be_data and content is not None and text_of(content) is None:
        parts = content if isinstance(content, list) else []
        kinds = [part.get("type") for part in parts if isinstance(part, dict)]
        if other := next((kind for kind in kinds if kind not in ("text", None)), None):
            readable = "text and images" if images else "text"
            raise InputError(
                f"{name} has a part of type {other!r:.40}; the model reads only {readable}"
            )
        raise InputError(
            f'{name}: "content" must be a text, or a list of {{"type": "text", "text": ...}}'
        )
    # Templates look for a turn's reasoning under different names.
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


def text_of(content: Any) -> str | None:
    """The text of a content, whether it is a string or a list of parts; None if it is neither."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    return None


def without_images(content: Any) -> Any:
    if isinstance(content, list):
        return [part for part in content if part != IMAGE_PART]
    return content


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )
