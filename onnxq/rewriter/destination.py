"""Where a rewrite's files go, and writing them there."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import onnx

from onnxq.errors import InputError, warn
from onnxq.files import PathLike, check_outputs, free_name, staged
from onnxq.graph import Model
from onnxq.graph.output import check_model_name, choose_data_path, outdated_data, usual_data_path
from onnxq.graph.save import Store, rename_data, save_proto, store_at
from onnxq.model.config_files import find_companions
from onnxq.rewriter.recipes import is_untouched, stamped

_GENAI_CONFIG = "genai_config.json"


def checked_output(model: Model, output: PathLike | None, inputs: Sequence[Path]) -> Path | None:
    """The output's path, or None if the result stays in memory. Refusals come before the work."""
    path = _output_path(model, output)
    if path is not None:
        check_model_name(path)
        check_outputs([path, usual_data_path(path)], inputs)
    return path


def write_output(
    path: Path,
    make: Callable[[Store], onnx.ModelProto],
    recipe: str | None,
    source: Path | None,
    inputs: Sequence[Path],
) -> dict[str, object]:
    """Write the model that `make` returns, and what goes with it. Returns the summary's entries."""
    entries: dict[str, object] = {}
    outdated: list[Path] = []
    with staged(path, outdated) as scratch:
        provisional = scratch / usual_data_path(path).name
        with store_at(provisional) as store:
            proto = make(store)
        # Chosen only now, as the user may have renamed the old output during a long run.
        data = choose_data_path(path)
        check_outputs([data], inputs)
        rename_data(proto, provisional, data.name)
        outdated += [file for file in outdated_data(path) if not _is_among(file, inputs)]
        save_proto(proto, scratch / path.name)
        entries["output_bytes"] = proto.ByteSize() + store.size
        if source:
            entries["copied"] = copy_companions(source, path, scratch)
        if recipe:
            place = _recipe_path(path, inputs)
            (scratch / place.name).write_bytes(stamped(recipe).encode())
            entries["recipe"] = str(place)
    return entries


def _is_among(file: Path, others: Iterable[Path]) -> bool:
    return any(other.exists() and file.samefile(other) for other in others)


def _output_path(model: Model, output: PathLike | None) -> Path | None:
    name = f"{model.path.stem if model.path else 'model'}.int4.onnx"
    if output is None:
        return model.path.with_name(name) if model.path else None
    if not os.fspath(output):
        raise InputError("the output's path is empty")
    is_folder = Path(output).is_dir() or os.fspath(output).endswith(("/", os.sep))
    return Path(output) / name if is_folder else Path(output)


def _recipe_path(model: Path, inputs: Sequence[Path]) -> Path:
    def is_free(path: Path) -> bool:
        return not path.exists() or (is_untouched(path) and not _is_among(path, inputs))

    usual = model.with_suffix(".recipe.toml")
    chosen = free_name(usual, is_free)
    if chosen != usual:
        warn(f"kept {usual}, which may hold your own work: the new recipe is {chosen.name}")
    return chosen


def copy_companions(model: Path, output: Path, scratch: Path) -> list[str]:
    """Stage the tokenizer and config files that the output lacks. Returns those that it has."""
    if output.parent.samefile(model.parent):
        return []
    copied = []
    for file in find_companions(model):
        content, destination = file.read_bytes(), output.parent / file.name
        if file.name == _GENAI_CONFIG:
            old, new = (json.dumps(path.name).encode() for path in (model, output))
            content = content.replace(old, new)
        if not destination.exists():
            (scratch / file.name).write_bytes(content)
        elif not destination.is_file() or destination.read_bytes() != content:
            warn(f"kept {destination}, which differs from the model's own {file}")
            continue
        copied.append(file.name)
    return copied
