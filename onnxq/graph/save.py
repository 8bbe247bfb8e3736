"""Write a model and its data file, a tensor at a time as they are finished."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.graph import storage

_ALIGNMENT = 64  # runtimes map each tensor where it lies, and kernels like whole cache lines
_EXTERNAL_FROM_BYTES = 1024  # smaller tensors stay in the model, where shape inference reads them
_PROTOBUF_LIMIT = 2**31 - 1


class Store:
    """Lays out a model's data file. With no `file` it only counts; with no `name` all is inline."""

    def __init__(self, name: str | None = None, file: BinaryIO | None = None) -> None:
        self.name, self.file = name, file
        self.size = 0

    def tensor(
        self, name: str, data_type: int, dims: Sequence[int], data: np.ndarray
    ) -> onnx.TensorProto:
        """A new tensor whose raw bytes are those of `data`."""
        tensor = onnx.TensorProto(name=name, data_type=data_type, dims=dims)
        if self.name is None or data.nbytes < _EXTERNAL_FROM_BYTES:
            tensor.raw_data = data.tobytes()
        else:
            self._append(tensor, [np.ascontiguousarray(data).reshape(-1).view(np.uint8).data])
        return tensor

    def adopt(self, model: onnx.ModelProto) -> None:
        """Bring in every tensor that is still held by the source model or its files."""
        for tensor, movable in storage.stored_tensors(model):
            external = storage.is_external(tensor)
            if external and storage.extent(tensor).location == self.name:
                continue
            is_large = storage.byte_size(tensor) >= _EXTERNAL_FROM_BYTES
            if self.name and movable and is_large and (external or tensor.HasField("raw_data")):
                self._append(tensor, storage.raw_chunks(tensor))
            elif external:
                storage.hold_inline(tensor)

    def _append(self, tensor: onnx.TensorProto, chunks: Iterable[bytes | memoryview]) -> None:
        assert self.name is not None
        padding, length = -self.size % _ALIGNMENT, storage.byte_size(tensor)
        if self.file:
            self.file.write(bytes(padding))
            self.file.writelines(chunks)
        storage.point_at(tensor, storage.Extent(self.name, self.size + padding, length))
        self.size += padding + length


@contextmanager
def store_at(path: Path) -> Iterator[Store]:
    """A store that fills a new data file. One that stays empty is removed."""
    with path.open("xb") as file:
        store = Store(path.name, file)
        yield store
    if not store.size:
        path.unlink()


def rename_data(models: Iterable[onnx.ModelProto], data: Path, name: str) -> None:
    """Give the data file that a store filled for these graphs another name in its folder."""
    data.rename(data.with_name(name))
    for model in models:
        for tensor, _ in storage.stored_tensors(model):
            if storage.is_external(tensor):
                storage.point_at(tensor, storage.extent(tensor)._replace(location=name))


def save_proto(model: onnx.ModelProto, path: Path) -> None:
    if model.ByteSize() > _PROTOBUF_LIMIT:
        raise InputError("the graph is over protobuf's limit of 2 GB, even without its weights")
    path.write_bytes(model.SerializeToString(deterministic=True))
