"""Name a model's files so that they can be read back, and so that no other model is harmed."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from onnxq.errors import InputError, some, warn
from onnxq.files import free_name
from onnxq.graph import storage, wire
from onnxq.graph.locate import starts_as_model

SHARED_DATA = "shared.onnx.data"


def is_model_name(path: Path) -> bool:
    """Whether its suffix is one that onnx or ONNX Runtime knows a model's format by."""
    suffix = f".{path.name.rpartition('.')[2].lower()}" if "." in path.name else ""
    known = onnx.serialization.registry.get_format_from_file_extension(suffix)
    return bool(known) or suffix == ".ort"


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


def usual_data_path(*graphs: Path) -> Path:
    """A lone graph's data file is named after it. Several graphs share one."""
    return graphs[0].with_name(f"{graphs[0].name}.data" if len(graphs) == 1 else SHARED_DATA)


def choose_data_path(*graphs: Path) -> Path:
    """The usual one, unless a renamed or copied model still reads it, or it is no model's."""

    def is_free(data: Path) -> bool:
        # `train.data` could be anything, but `train.onnx.data` is what a deleted model left.
        holds_weights = graphs[0].suffix == ".onnx" or data.name in data_locations(graphs[0])
        return not data.exists() or (holds_weights and not _other_readers(data, graphs))

    usual = usual_data_path(*graphs)
    chosen = free_name(usual, is_free)
    if chosen != usual:
        readers = some([path.name for path in _other_readers(usual, graphs)])
        content = f"holds the weights of {readers}" if readers else "may be a file of your own"
        warn(f"kept {usual}, which {content}: {chosen.name} holds the new weights")
    return chosen


def fixed_data_path(name: str, *graphs: Path) -> Path:
    """For a data file that cannot take another name. Refused if another model still reads it."""
    data = graphs[0].with_name(name)
    if readers := [path.name for path in _other_readers(data, graphs)]:
        raise InputError(f"{data} holds the weights of {some(readers)}: choose another folder")
    return data


def outdated_data(*graphs: Path) -> list[Path]:
    """The data files that onnxq made for the graphs now at these paths, and that no other reads."""
    prefix = usual_data_path(*graphs).name.removesuffix("data")
    ours = {
        graph.with_name(name)
        for graph in graphs
        for name in data_locations(graph)
        if name.startswith(prefix) and name.endswith(".data") and "/" not in name
    }
    return [data for data in sorted(ours) if data.is_file() and not _other_readers(data, graphs)]


def _other_readers(data: Path, graphs: Sequence[Path]) -> list[Path]:
    if not data.exists():
        return []
    names = {graph.name for graph in graphs}
    own = {os.path.join(os.path.realpath(data.parent), name) for name in names}
    # A symbolic link to a graph follows it, so it is no other model.
    others = (
        path
        for path in sorted(data.parent.iterdir())
        if path.name not in names and os.path.realpath(path) not in own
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
