"""Name a model's files so that they can be read back, and so that no other model is harmed."""

import os
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from onnxq.errors import InputError, some, warn
from onnxq.files import free_name
from onnxq.graph import storage, wire
from onnxq.graph.locate import starts_as_model


def check_model_name(path: Path) -> None:
    """Refuse a name under which onnx or ONNX Runtime would not read the model or find its data."""
    name = path.name
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(f"the output's path must be valid UTF-8; got {path}") from None
    if "\0" in str(path):
        raise InputError("the output's path holds a NUL character")
    suffix = os.path.splitext(name)[1]
    format = onnx.serialization.registry.get_format_from_file_extension(suffix)
    if format not in (None, "protobuf") or name.lower().endswith(".ort"):
        raise InputError(f"{name} would be read as another format: end the output's name in .onnx")
    if "\\" in name or ".." in f"{name}." or name.startswith("#") or PureWindowsPath(name).drive:
        raise InputError(
            f"runtimes would not find the data file of '{name}': the output's name cannot hold "
            "a backslash or '..', end in a dot, or start with '#' or a drive letter"
        )


def usual_data_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def choose_data_path(model: Path) -> Path:
    """The usual one, unless a renamed or copied model still reads it, or it is no model's."""

    def is_free(data: Path) -> bool:
        # `train.data` could be anything, but `train.onnx.data` is what a deleted model left.
        holds_weights = model.suffix == ".onnx" or data.name in data_locations(model)
        return not data.exists() or (holds_weights and not _other_readers(data, model))

    usual = usual_data_path(model)
    chosen = free_name(usual, is_free)
    if chosen != usual:
        readers = some([path.name for path in _other_readers(usual, model)])
        content = f"holds the weights of {readers}" if readers else "may be a file of your own"
        warn(f"kept {usual}, which {content}: {chosen.name} holds the new weights")
    return chosen


def outdated_data(model: Path) -> list[Path]:
    """The data files that onnxq made for the model now at this path, and that no other reads."""
    ours = (
        model.with_name(name)
        for name in data_locations(model)
        if name.startswith(f"{model.name}.") and name.endswith(".data") and "/" not in name
    )
    return [data for data in ours if data.is_file() and not _other_readers(data, model)]


def _other_readers(data: Path, model: Path) -> list[Path]:
    if not data.exists():
        return []
    own = os.path.join(os.path.realpath(model.parent), model.name)
    # A symbolic link to the model follows it, so it is no other model.
    others = (
        path
        for path in sorted(data.parent.iterdir())
        if path.name != model.name and os.path.realpath(path) != own
    )
    return [path for path in others if data.name in data_locations(path)]


def data_locations(path: Path) -> set[str]:
    """The data files that a file names; none if it is not a model that can be read."""
    try:
        if not path.is_file() or not starts_as_model(path):
            return set()
        with path.open("rb") as file:
            proto = wire.parse_model(file, path.stat().st_size)
        tensors = (tensor for tensor, _ in storage.stored_tensors(proto))
        return {str(storage.extent(t).location) for t in tensors if storage.is_external(t)}
    except (OSError, DecodeError, InputError):
        return set()
