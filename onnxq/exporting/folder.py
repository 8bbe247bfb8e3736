"""The output folder: the model, and the tokenizer and configs that go with it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import transformers

from onnxq.data.tokenizer import companion_file
from onnxq.errors import InputError, warn
from onnxq.exporting.quiet import first_line

MODEL = "model.onnx"
DATA = f"{MODEL}.data"

_EXTERNAL_FROM = 64_000_000  # bytes of weights; a smaller model is one file
_COPIED = ("config.json", "generation_config.json", "preprocessor_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_READ_BY_GENERATE = ("tokenizer.json", "chat_template.jinja", "generation_config.json")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files reach `folder` only if all goes well."""
    anchor = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not anchor.is_dir():
        raise InputError(f"the output must be a folder, but {anchor} is a file")
    with tempfile.TemporaryDirectory(prefix=".onnxq-", dir=anchor) as scratch:
        yield Path(scratch)
        _publish(Path(scratch), folder)


def _publish(scratch: Path, folder: Path) -> None:
    names = sorted((path.name for path in scratch.iterdir()), key=lambda name: name == MODEL)
    if taken := [name for name in names if (folder / name).is_dir() and (scratch / name).is_file()]:
        raise InputError(f"{folder / taken[0]} is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    # The old graph goes first and the new one comes last, so none meets the other's weights.
    for name in (MODEL, DATA):
        (folder / name).unlink(missing_ok=True)
    for name in names:
        if (scratch / name).is_dir():
            shutil.copytree(scratch / name, folder / name, dirs_exist_ok=True)
        else:
            os.replace(scratch / name, folder / name)


def save_model(model: ir.Model, path: Path) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in weights if tensor is not None) >= _EXTERNAL_FROM
    ir.save(model, path, external_data=f"{path.name}.data" if large else None)


def save_companions(source: Any, scratch: Path, folder: Path, trust_remote_code: bool) -> None:
    """`source` is a folder, a hub id or a module."""
    if isinstance(source, transformers.PreTrainedModel):
        source.config.to_json_file(scratch / "config.json")
        if source.can_generate():
            source.generation_config.to_json_file(scratch / "generation_config.json")
    if not isinstance(source, str):
        return
    for name in _COPIED:
        if path := companion_file(source, name):
            shutil.copyfile(path, scratch / name)
    if any(companion_file(source, name) for name in _VOCABULARIES):
        _save_tokenizer(source, scratch, trust_remote_code)

    if folder.exists() and os.path.exists(source) and folder.samefile(source):
        for path in scratch.iterdir():  # the source's own files stay as they are
            if path.name not in (MODEL, DATA) and (folder / path.name).is_file():
                path.unlink()
        return
    for name in _READ_BY_GENERATE:
        if (folder / name).exists() and not (scratch / name).exists():
            warn(f"{folder / name} was there before, and does not come from {source}")


def _save_tokenizer(source: str, scratch: Path, trust_remote_code: bool) -> None:
    """Through transformers, which turns older vocabulary files into a tokenizer.json."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=trust_remote_code
        )
        tokenizer.save_pretrained(scratch)
    except Exception as error:  # each tokenizer class fails in its own way
        warn(f"transformers cannot load the tokenizer of {source}: {first_line(error)}")
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            if path := companion_file(source, name):
                shutil.copyfile(path, scratch / name)
