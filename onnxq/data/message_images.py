"""The images in a conversation's messages, in the forms that transformers and chat APIs take."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from onnxq.data.images import UNREADABLE, as_shown, read_image
from onnxq.errors import InputError
from onnxq.model.chat_messages import IMAGE_PART, Message, as_parts

ImageSource = str | os.PathLike | bytes | Image.Image  # a text is a path or a data: URL
ImageSources = ImageSource | Sequence[ImageSource]

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "path", "url", "image_url")
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_MOST_BYTES = 500_000_000


class Picture(NamedTuple):
    """An image as it was when it was given. Its file may change, or go, afterwards."""

    name: str  # for messages
    digest: bytes
    content: bytes | Image.Image

    def decoded(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        try:
            return read_image(io.BytesIO(self.content))
        except Image.UnidentifiedImageError:
            raise InputError("it is not in an image format that Pillow reads") from None
        except UNREADABLE as error:
            raise InputError(f"it cannot be read: {error}") from error


class _ReadPart(dict[str, Any]):
    """An image's part of a message, which looks as it was given and holds the picture too."""

    source: Any
    picture: Picture


def as_sources(images: Any) -> list[Any]:
    """One image, several or None, as a list."""
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]


def with_images(messages: Sequence[Message], images: Sequence[ImageSource]) -> list[Message]:
    """The images fill the parts that are a bare {"type": "image"}, or else open the last turn."""
    if not images:
        return list(messages)
    empty = [part for part in _image_parts(messages) if _source_of(part) is None]
    if empty and len(empty) != len(images):
        raise InputError(f"the messages have places for {len(empty)} images; got {len(images)}")
    if empty:
        rest = iter(images)
        return _changed(messages, lambda p: _part(next(rest)) if _source_of(p) is None else p)
    for at, message in reversed(list(enumerate(messages))):
        if isinstance(message, Mapping) and message.get("role") == "user":
            return [*messages[:at], _opened_by(images, message), *messages[at + 1 :]]
    raise InputError("an image needs a message of the user's to go with")


def has_images(messages: Sequence[Message]) -> bool:
    return bool(_image_parts(messages))


def with_pictures(messages: Sequence[Message]) -> list[Message]:
    """A copy whose images have been read, so that it no longer depends on their files."""
    return _changed(messages, _read_part)


def split_pictures(messages: Sequence[Message]) -> tuple[list[Message], list[Picture]]:
    """The messages as a chat template takes them, and their images in order."""
    read = with_pictures(messages)
    pictures = [part.picture for part in _image_parts(read)]
    return _changed(read, lambda _: IMAGE_PART), pictures


def relative_to(folder: Path, item: Any) -> Any:
    """A file's messages, or a record of it, with the images' paths leading from its `folder`."""

    def moved(source: Any) -> Any:
        is_path = isinstance(source, str) and source and not _URL.match(source)
        return str(folder / source) if is_path else source

    if isinstance(item, list):
        return _changed(item, lambda part: _part(moved(_source_of(part))))
    if not isinstance(item, dict):
        return item
    record = {key: relative_to(folder, item[key]) for key in ("messages", "prompt") if key in item}
    for key in item.keys() & {"image", "images"}:
        record[key] = [moved(source) for source in as_sources(item[key])]
    return item | record


def _part(source: Any) -> dict[str, Any]:
    return {"type": "image", "image": source}


def _opened_by(images: Sequence[Any], message: Message) -> dict[str, Any]:
    content = message.get("content")
    parts = as_parts(content) if isinstance(content, str) else as_sources(content)
    return {**message, "content": [*map(_part, images), *parts]}


def _changed(messages: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
    """A copy with each image's part changed. What is malformed is left for the messages' check."""

    def changed(message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        if images := as_sources(message.get("images")):  # as Ollama has them
            message = _opened_by(images, message)
            del message["images"]
        if not isinstance(content := message.get("content"), list | tuple):
            return message
        return {**message, "content": [change(p) if _is_image(p) else p for p in content]}

    return list(map(changed, messages))


def _image_parts(messages: Sequence[Message]) -> list[Any]:
    parts: list[Any] = []
    _changed(messages, parts.append)
    return parts


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def _source_of(part: Mapping[str, Any]) -> Any:
    if part.get("base64"):
        return f"data:;base64,{part['base64']}"
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _read_part(part: Mapping[str, Any]) -> _ReadPart:
    source, read = _source_of(part), _ReadPart(part)
    if isinstance(part, _ReadPart) and (part.source is source or part.source == source):
        read.source, read.picture = source, part.picture
    else:
        read.source, read.picture = source, _picture(source)
    return read


def _picture(source: Any) -> Picture:
    if isinstance(source, Image.Image):
        return _copied_picture(source)
    if isinstance(source, bytes):
        name, content = "the image", source
    elif isinstance(source, str) and _URL.match(source):
        name, content = "the image of a data: URL", _url_content(source)
    elif isinstance(source, str | os.PathLike):
        name, content = os.fspath(source), _file_content(Path(source))
    elif source is None:
        raise InputError('a part of type "image" names none: give it an "image", such as a path')
    else:
        raise InputError(f"an image is a path, a file's bytes or a PIL image; got {source!r:.40}")
    return Picture(name, hashlib.sha256(content).digest(), content)


def _copied_picture(image: Image.Image) -> Picture:
    try:
        copy = as_shown(image)
    except UNREADABLE as error:
        raise InputError(f"the image cannot be read: {error}") from error
    digest = hashlib.sha256(repr((copy.mode, copy.size)).encode() + copy.tobytes())
    return Picture("the image", digest.digest(), copy)


def _url_content(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not head.lower().startswith("data:"):
        raise InputError(f"onnxq fetches no URL: download {url:.100} and give the file's path")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise InputError(f"an image's data: URL is not in base64: {error}") from error


def _file_content(path: Path) -> bytes:
    if not os.path.isfile(path):
        cause = "is not a regular file" if os.path.exists(path) else "no such image file"
        raise InputError(f"{path!s:.300}: {cause}")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES // 10**6} MB, too large for an image")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
