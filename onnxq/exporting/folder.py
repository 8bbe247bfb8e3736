"""The output folder: the model, and the tokenizer and configs that go with it."""

import filecmp
import os
import shutil
from pathlib import Path
from typing import Any

import onnx_ir as ir
import transformers

from onnxq.errors import InputError, warn
from onnxq.exporting.adapters import Adapter
from onnxq.exporting.quiet import first_line
from onnxq.hosts import genai
from onnxq.model import hub
from onnxq.model.config_files import (
    CHAT_TEMPLATES,
    NAMED_TEMPLATES,
    TOKENIZER_CONFIGS,
    VOCABULARIES,
    is_document,
    own_files,
    read_config,
)
from onnxq.model.shared_data import SharedStore, save_graphs

_EXTERNAL_FROM = 64_000_000  # bytes of weights; a smaller model is one file
_TOKENIZER = "tokenizer.json"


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


def save_configs(model: Any, scratch: Path) -> None:
    """Those of a model that was given as a module, and so has no files."""
    if isinstance(model, transformers.PreTrainedModel):
        model.config.to_json_file(scratch / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(scratch / "generation_config.json")


def copy_own_files(
    source: str, adapter: Adapter | None, scratch: Path, folder: Path, trust_remote_code: bool
) -> None:
    """Stage the source's tokenizer, configs and so on, byte for byte, on their way to `folder`."""
    files, tokenizer_source = own_files(source), source
    if adapter and adapter.source != source:
        if os.path.isdir(source) and folder.samefile(source):
            raise InputError(f"{folder} holds the adapter's base model: choose another folder")
        tuned = own_files(adapter.source)
        files = _overlaid(files, tuned)
        tokenizer_source = source if tuned.keys().isdisjoint(VOCABULARIES) else adapter.source
    files.pop(genai.CONFIG, None)  # it describes another graph

    for name, path in files.items():
        destination = folder / name
        if destination.exists() and destination.samefile(path):
            continue
        if is_document(name) and destination.exists():  # it may be the user's own writing
            if not filecmp.cmp(path, destination, shallow=False):
                warn(f"kept {destination}, which differs from the model's own {name}")
            continue
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, scratch / name)
    if _TOKENIZER not in files and not files.keys().isdisjoint(VOCABULARIES):
        _convert_tokenizer(tokenizer_source, scratch, trust_remote_code)

    for name, path in own_files(folder).items():
        is_stale = path == folder / name and name not in files and not (scratch / name).exists()
        is_ours = name == genai.CONFIG and genai.is_untouched(path)
        if is_stale and not is_document(name) and not is_ours:
            warn(f"{path} was there before, and does not come from {source}")


def _overlaid(base: dict[str, Path], tuned: dict[str, Path]) -> dict[str, Path]:
    """An adapter's files replace its base's. A tokenizer or a template is replaced as a whole."""
    templates = {*CHAT_TEMPLATES, *(name for name in base if name.startswith(NAMED_TEMPLATES))}
    replaced: set[str] = set()
    if not tuned.keys().isdisjoint(VOCABULARIES):
        replaced |= set(VOCABULARIES)
    if path := tuned.get("tokenizer_config.json"):
        replaced |= set(TOKENIZER_CONFIGS)
        replaced |= templates if "chat_template" in read_config(path, path.name) else set()
    if not tuned.keys().isdisjoint(CHAT_TEMPLATES):
        replaced |= templates
    kept = {name: path for name, path in base.items() if name not in replaced}
    return kept | {name: path for name, path in tuned.items() if name != "config.json"}


def _convert_tokenizer(source: str, scratch: Path, trust_remote_code: bool) -> None:
    """onnxq and most hosts read only a tokenizer.json, which transformers makes of older files."""
    place, options = hub.locate(source)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            place, trust_remote_code=trust_remote_code, **options
        )
        if tokenizer.is_fast:  # the others, such as Marian's, have no such form
            tokenizer.backend_tokenizer.save(str(scratch / _TOKENIZER))
    except Exception as error:  # each tokenizer class fails in its own way
        warn(f"transformers cannot make a {_TOKENIZER} for {source}: {first_line(error)}")
