"""Write a model as its tensors are finished, so that no failure leaves a mismatched pair."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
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


def data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def _partial(path: Path) -> Path:
    # A fixed name, so that the next run replaces what a killed one left behind.
    return path.with_name(path.name + ".partial")


def check_output(path: Path, inputs: Iterable[Path], extra: Path | None = None) -> None:
    """Refuse an output that is not a plain file, or that would replace an input by any name."""
    try:
        path.name.encode()
    except UnicodeEncodeError:
        raise InputError(f"the output's name must be valid UTF-8; got {path.name}") from None
    protected = {_identity(file): file for file in inputs if file.exists()}
    for final in filter(None, (path, data_path(path), extra)):
        for written in (final, _partial(final)):
            # realpath also sees through a `..` that follows a folder which is yet to be made.
            real = Path(os.path.realpath(written))
            if not real.exists():
                continue
            if _identity(real) in protected:
                raise InputError(
                    f"writing {written} would overwrite the input {protected[_identity(real)]}"
                )
            if not real.is_file():
                raise InputError(f"{written} exists and is not a regular file")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Store]:
    """A store for `path`, to be passed to `commit`. Leaving without that removes all it wrote."""
    new_folders = [folder for folder in path.absolute().parents if not folder.exists()]
    partial = _partial(data_path(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _open_alone(partial, path) as file:
            try:
                yield Store(data_path(path).name, file)
            finally:
                if not file.closed:
                    for leftover in (partial, _partial(path)):
                        with contextlib.suppress(OSError):
                            leftover.unlink()
    except OSError as error:
        if error.filename is None:  # a failed write, as on a full disk, names no file
            error.filename = str(path)
        raise
    finally:
        for folder in new_folders:
            with contextlib.suppress(OSError):  # it stays if it now holds the output
                folder.rmdir()


def _open_alone(partial: Path, path: Path) -> BinaryIO:
    if partial.is_symlink():
        partial.unlink()
    file = partial.open("ab")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"another process is writing {path}") from None
        except OSError:
            pass  # the file system has no locks
    file.truncate(0)
    return file


def commit(model: onnx.ModelProto, store: Store, path: Path) -> None:
    """Put the model and its data file in place."""
    assert store.file is not None
    if model.ByteSize() > _PROTOBUF_LIMIT:
        raise InputError("the graph is over protobuf's limit of 2 GB, even without its weights")
    _partial(path).unlink(missing_ok=True)
    with _partial(path).open("xb") as file:
        file.write(model.SerializeToString(deterministic=True))
        for finished in (file, store.file):
            finished.flush()
            os.fsync(finished.fileno())
    if sys.platform == "win32":  # cannot rename an open file
        store.file.close()
    # The old model goes first and the new one comes last, so neither meets the other's data.
    path.unlink(missing_ok=True)
    os.replace(_partial(data_path(path)), data_path(path))
    if not store.size:
        data_path(path).unlink()
    os.replace(_partial(path), path)
    store.file.close()
