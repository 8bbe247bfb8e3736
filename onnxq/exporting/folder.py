"""The output folder: the model, and the tokenizer and configs that go with it."""

import os
import shutil
from pathlib import Path
from typing import Any

import onnx_ir as ir
import transformers

from onnxq.errors import warn
from onnxq.exporting.quiet import first_line
from onnxq.model import hub
from onnxq.model.config_files import find_file, own_files
from onnxq.model.shared_data import SharedStore, save_graphs

_EXTERNAL_FROM = 64_000_000  # bytes of weights; a smaller model is one file
_COPIED = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")


def save_graph(model: ir.Model, path: Path, store: SharedStore) -> None:
    """Write a graph at `path`, and its weights to the store, one at a time."""
    values = model.graph.initializers.values()
    weights = [(value, value.const_value) for value in values if value.const_value is not None]
    if store.shares or sum(tensor.nbytes for _, tensor in weights) >= _EXTERNAL_FROM:
        for value, tensor in weights:
            dims = tensor.shape.numpy()
            stored = store.tensor(str(value.name), tensor.dtype, dims, tensor.numpy())
            value.const_value = ir.serde.deserialize_tensor(stored)
    store.graphs[path.name] = ir.to_proto(model)
    save_graphs(store, path.parent)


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
