"""The output folder: the model, and the tokenizer and configs that go with it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import transformers

from onnxq.errors import warn
from onnxq.exporting.quiet import first_line
from onnxq.files import staged
from onnxq.graph import load
from onnxq.graph.output import choose_data_path, outdated_data, usual_data_path
from onnxq.graph.save import rename_data, save_proto
from onnxq.model import hub
from onnxq.model.bundle import check_no_other_graphs
from onnxq.model.config_files import find_file, own_files
from onnxq.model.shared_data import SharedStore, save_graphs, staged_graphs

Save = Callable[[ir.Model, Path], None]

_EXTERNAL_FROM = 64_000_000  # bytes of weights; a smaller model is one file
_COPIED = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")


@contextmanager
def staged_model(folder: Path, names: list[str]) -> Iterator[tuple[Path, Save]]:
    """A scratch folder, and how to save a graph there. If the block succeeds, it all moves in."""
    if len(names) > 1:
        check_no_other_graphs(folder, names)
        with staged_graphs(folder, names) as (scratch, store):
            yield scratch, partial(_save_shared, store)
        return
    model = folder / names[0]
    outdated: list[Path] = []
    with staged(model, outdated) as scratch:
        yield scratch, _save_alone
        # Chosen only now, as the user may have renamed the old export meanwhile.
        _name_data(scratch / model.name, choose_data_path(model).name)
        outdated += outdated_data(model)


def _name_data(model: Path, name: str) -> None:
    """Give a staged model's data file, if it has one, this name."""
    data = usual_data_path(model)
    if data.name != name:
        proto = onnx.load(model, load_external_data=False)
        rename_data(proto, data, name)
        save_proto(proto, model)


def _save_alone(model: ir.Model, path: Path) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in weights if tensor is not None) >= _EXTERNAL_FROM
    ir.save(model, path, external_data=usual_data_path(path).name if large else None)


def _save_shared(store: SharedStore, model: ir.Model, path: Path) -> None:
    """The weights reach the store by way of a data file of the graph's own."""
    data = usual_data_path(path)
    ir.save(model, path, external_data=data.name)
    store.graphs[path.name] = load(path).proto
    store.adopt(store.graphs[path.name])
    data.unlink(missing_ok=True)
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
