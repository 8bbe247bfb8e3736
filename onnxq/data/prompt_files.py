"""The files that hold prompts, messages and tools, and folders of recordings."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxq.data.listing import files_of_kind
from onnxq.data.message_images import relative_to
from onnxq.data.recordings import AUDIO_SUFFIXES
from onnxq.data.text import is_one_list, read_lines
from onnxq.errors import InputError
from onnxq.model.config_files import Source


class PromptFile:
    """A prompt a line: a text, or in a JSON file a string, messages or a record with either.

    The file is read as it is iterated. A line that is not JSON gives an InputError in its place.
    The paths of images lead from the file's folder.
    """

    def __init__(self, path: Path) -> None:
        _check_file(path)
        if path.suffix.lower() in (".csv", ".tsv"):
            raise InputError(f"{path} is a table. Save its prompts as lines of text, or as JSONL")
        self._path = path
        self._count = sum(1 for _ in self)
        if not self._count:
            raise InputError(f"{path} holds no prompt")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (relative_to(self._path.parent, item) for item in self._items())

    def _items(self) -> Iterator[Any]:
        is_json = self._path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        if is_json and is_one_list(self._path):
            items = read_json(self._path)
            is_conversation = any(isinstance(item, dict) and "role" in item for item in items)
            yield from [items] if is_conversation else items
            return
        for number, line in enumerate(read_lines(self._path), 1):
            if line.strip():
                yield (
                    _parsed(line, f"{self._path}, line {number}") if is_json else line.rstrip("\n")
                )


def read_json(path: Path) -> Any:
    _check_file(path)
    value = _parsed("".join(read_lines(path)), str(path))
    if isinstance(value, InputError):
        raise value
    return value


def read_list(path: Path, key: str) -> list[Any]:
    """A JSON file's list, which may stand under `key`, as it does in a request to a chat API."""
    value = read_json(path)
    value = value.get(key) if isinstance(value, dict) else value
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f'{path} must hold a list of objects, or have one under "{key}"')
    return relative_to(path.parent, value) if key == "messages" else value


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path}: {'is not a regular file' if path.exists() else 'no such file'}")


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return InputError(f"{place} is not JSON ({error})")


def recordings(audio: Source | Iterable[Source]) -> list[Source]:
    """Those in and under a folder, in order of name; or the files as they are given."""
    if not isinstance(audio, str | os.PathLike):
        return list(audio)
    return [*files_of_kind(audio, AUDIO_SUFFIXES, "audio")] if os.path.isdir(audio) else [audio]
