"""Where a rewrite's files go. Whatever must be refused is refused before the work starts."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onnxq.errors import InputError, warn
from onnxq.files import PathLike, check_outputs, free_name
from onnxq.graph import Model
from onnxq.graph.output import check_model_name, choose_data_path, outdated_data, usual_data_path
from onnxq.rewriter.recipes import is_untouched

_GENAI_CONFIG = "genai_config.json"


@dataclass(frozen=True)
class Destination:
    model: Path
    data: Path
    recipe: Path | None
    outdated: list[Path]  # the data of the output that is replaced


def choose_destination(
    model: Model, output: PathLike | None, inputs: Iterable[PathLike], with_recipe: bool
) -> Destination | None:
    """None if the result stays in memory."""
    path = _output_path(model, output)
    if path is None:
        return None
    check_model_name(path)
    inputs = [file for file in inputs if os.path.exists(file)]
    check_outputs([path, usual_data_path(path)], inputs)
    data = choose_data_path(path)
    recipe = _recipe_path(path) if with_recipe else None
    check_outputs(filter(None, (data, recipe)), inputs)
    outdated = [file for file in outdated_data(path) if not any(map(file.samefile, inputs))]
    return Destination(path, data, recipe, outdated)


def _output_path(model: Model, output: PathLike | None) -> Path | None:
    name = f"{model.path.stem if model.path else 'model'}.int4.onnx"
    if output is None:
        return model.path.with_name(name) if model.path else None
    if not os.fspath(output):
        raise InputError("the output's path is empty")
    is_folder = Path(output).is_dir() or os.fspath(output).endswith(("/", os.sep))
    return Path(output) / name if is_folder else Path(output)


def _recipe_path(model: Path) -> Path:
    usual = model.with_suffix(".recipe.toml")
    chosen = free_name(usual, lambda path: not path.exists() or is_untouched(path))
    if chosen != usual:
        warn(f"kept {usual}, which may hold your own work: the new recipe is {chosen.name}")
    return chosen


def copy_companions(files: Iterable[Path], model: Path, output: Path, scratch: Path) -> list[str]:
    """Stage the files that an output in another folder lacks. Returns the names that it has."""
    if output.parent.samefile(model.parent):
        return []
    copied = []
    for file in files:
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
