"""The output folder: the model, and the tokenizer and configs that go with it."""

import os
import shutil
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import transformers

from onnxq.errors import warn
from onnxq.exporting.quiet import first_line
from onnxq.graph import load
from onnxq.graph.output import usual_data_path
from onnxq.graph.save import rename_data, save_proto
from onnxq.model import hub
from onnxq.model.config_files import find_file, own_files
from onnxq.model.shared_data import SharedStore

MODEL = "model.onnx"

_EXTERNAL_FROM = 64_000_000  # bytes of weights; a smaller model is one file
_COPIED = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")


def name_data(model: Path, name: str) -> None:
    """Give a staged model's data file, if it has one, this name."""
    data = usual_data_path(model)
    if data.name != name:
        proto = onnx.load(model, load_external_data=False)
        rename_data(proto, data, name)
        save_proto(proto, model)


def save_model(model: ir.Model, path: Path) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in weights if tensor is not None) >= _EXTERNAL_FROM
    ir.save(model, path, external_data=usual_data_path(path).name if large else None)


def add_graph(model: ir.Model, path: Path, store: SharedStore) -> None:
    """Move a graph's weights into the store, by way of a file at `path`."""
    data = usual_data_path(path)
    ir.save(model, path, external_data=data.name)
    store.graphs[path.name] = load(path).proto
    store.adopt(store.graphs[path.name])
    data.unlink(missing_ok=True)


def save_companions(source: Any, scratch: Path, folder: Path, trust_remote_code: bool) -> None:
    """`source` is a folder, a hub id or a module."""
    if isinstance(source, transformers.PreTrainedModel):
        source.config.to_json_file(scratch / "config.json")
        if source.can_generate():
            source.generation_config.to_json_file(scratch / "generation_config.json")
    if not isinstance(source, str):
        return
    for name in _COPIED:
        if path := find_file(source, name):
            shutil.copyfile(path, scratch / name)
    if any(find_file(source, name) for name in _VOCABULARIES):
        _save_tokenizer(source, scratch, trust_remote_code)

    if os.path.exists(source) and folder.samefile(source):
        for path in scratch.iterdir():  # the source's own files stay as they are
            if (folder / path.name).is_file():
                path.unlink()
        return
    for path in own_files(folder).values():
        if path.parent == folder and not (scratch / path.name).exists():
            warn(f"{path} was there before, and does not come from {source}")


def _save_tokenizer(source: str, scratch: Path, trust_remote_code: bool) -> None:
    """Through transformers, which turns older vocabulary files into a tokenizer.json."""
    place, options = hub.locate(source)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            place, trust_remote_code=trust_remote_code, **options
        )
        tokenizer.save_pretrained(scratch)
    except Exception as error:  # each tokenizer class fails in its own way
        warn(f"transformers cannot load the tokenizer of {source}: {first_line(error)}")
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            if path := find_file(source, name):
                shutil.copyfile(path, scratch / name)
