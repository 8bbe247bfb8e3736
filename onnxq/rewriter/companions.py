"""The tokenizer and config files that belong with a model."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from onnxq.errors import warn

_GENAI_CONFIG = "genai_config.json"
_NAMES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    _GENAI_CONFIG,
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


def find_companions(model: Path) -> list[Path]:
    folder = Path(os.path.abspath(model)).parent
    # Hub repositories keep their models in onnx/ and these files one level up.
    folders = [folder.parent, folder] if folder.name == "onnx" else [folder]
    found = {name: place / name for place in folders for name in _NAMES if (place / name).is_file()}
    return list(found.values())


def copy_companions(files: Iterable[Path], model: Path, output: Path) -> list[str]:
    """Copy the files beside an output in another folder, and return their names."""
    if output.parent.samefile(model.parent):
        return []
    copied = []
    for file in files:
        content, destination = file.read_bytes(), output.parent / file.name
        if file.name == _GENAI_CONFIG:
            old, new = (json.dumps(path.name).encode() for path in (model, output))
            content = content.replace(old, new)
        if not destination.exists():
            write_whole(destination, content)
        elif not destination.is_file() or destination.read_bytes() != content:
            warn(f"kept {destination}, which differs from the model's own {file}")
            continue
        copied.append(file.name)
    return copied


def write_whole(path: Path, content: bytes) -> None:
    """Write a small file so that it is never seen half-written."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
