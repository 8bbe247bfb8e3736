"""The small files that come with a model: its tokenizer, configs and chat template."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxq.errors import InputError
from onnxq.model.hub import Source, download, is_hub_id

_NAMES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "genai_config.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def find_companions(source: Source) -> list[Path]:
    """All of them that lie in a folder, or beside a file."""
    return [path for name in _NAMES if (path := companion_file(Path(source), name))]


def companion_file(source: Source, name: str) -> Path | None:
    """The file `name` in a folder, beside a file or in a hub repository; None if there is none."""
    if is_hub_id(source):
        return download(str(source), name)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    folders = [path if path.is_dir() else path.parent]
    absolute = Path(os.path.abspath(folders[0]))
    if absolute.name == "onnx":  # hub repositories keep their graphs one level down
        folders.append(absolute.parent)
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def companion_json(source: Source, name: str) -> dict[str, Any]:
    """The object in a JSON `companion_file`; empty if there is no such file."""
    path = companion_file(source, name)
    try:
        content = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def preprocessor_config(source: Source, part: str) -> dict[str, Any]:
    """It has a file of its own, or is a `part` of the processor's config."""
    own = companion_json(source, "preprocessor_config.json")
    return own or companion_json(source, "processor_config.json").get(part) or {}


def audio_config(places: Iterable[Source]) -> dict[str, Any]:
    """That of the first of these to have one."""
    return next(filter(None, (preprocessor_config(p, "feature_extractor") for p in places)), {})
