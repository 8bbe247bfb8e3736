"""Read and check a model. Weights stay in their files."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxq.errors import InputError
from onnxq.graph import storage, wire
from onnxq.graph.functions import inline_weight_holders
from onnxq.graph.locate import find_model_file, is_lfs_pointer, why_not_a_model
from onnxq.graph.model import Model

ModelSource = str | os.PathLike[str] | onnx.ModelProto


def load(source: ModelSource) -> Model:
    """Load a file, a folder that holds one model, or a proto, which is never changed.

    Local functions that hide a weight are inlined.
    """
    if isinstance(source, onnx.ModelProto):
        _check_in_memory(source)
        return Model(inline_weight_holders(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path or an onnx.ModelProto; got {type(source).__name__}")
    path = find_model_file(source)
    proto = _parse(path)
    files = _link_data(proto, path.absolute())
    return Model(inline_weight_holders(proto), path, files)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            proto = wire.parse_model(file, path.stat().st_size)
    except DecodeError:
        proto = onnx.ModelProto()
    if not _is_whole(proto):
        raise InputError(f"{path} {why_not_a_model(path)}")
    return proto


def _is_whole(proto: onnx.ModelProto) -> bool:
    # A file cut between two fields still parses. Opset imports follow the graph, from IR 3 on.
    return proto.HasField("graph") and (len(proto.opset_import) > 0 or proto.ir_version < 3)


def _check_in_memory(proto: onnx.ModelProto) -> None:
    if not _is_whole(proto):
        raise InputError("the model has no graph or no opset imports")
    for tensor, _ in storage.stored_tensors(proto):
        if storage.is_external(tensor):
            raise InputError(
                f"the data of tensor '{tensor.name}' was not loaded: pass the model's path instead"
            )
        storage.check_size(tensor)


def _link_data(proto: onnx.ModelProto, path: Path) -> list[Path]:
    """Check every tensor, point external ones at absolute paths, and return the model's files."""
    sizes = {path: path.stat().st_size}
    for tensor, _ in storage.stored_tensors(proto):
        storage.check_size(tensor)
        if not storage.is_external(tensor):
            continue
        where = storage.extent(tensor)
        is_inline = where.location == wire.OWN_FILE
        file = path if is_inline else storage.resolve_location(tensor, path.parent)
        if file not in sizes:
            sizes[file] = _data_file_size(file)
        if where.offset + where.length > sizes[file]:
            raise InputError(
                f"data file {file} is too short: it has {sizes[file]:,} bytes, and tensor "
                f"'{tensor.name}' ends at {where.offset + where.length:,}"
            )
        storage.point_at(tensor, where._replace(location=storage.path_text(file)))
    return list(sizes)


def _data_file_size(file: Path) -> int:
    if not file.is_file():
        raise InputError(f"data file {file} is {'not a file' if file.exists() else 'missing'}")
    if is_lfs_pointer(file):
        raise InputError(f"data file {file} is a Git LFS pointer: run `git lfs pull`")
    return file.stat().st_size
