"""Write a bundle: its graphs, and the one data file that they read."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx

from onnxq.files import check_outputs, is_among, staged
from onnxq.graph import storage
from onnxq.graph.output import (
    SHARED_DATA,
    check_model_name,
    choose_data_path,
    fixed_data_path,
    outdated_data,
    usual_data_path,
)
from onnxq.graph.save import Store, rename_data, save_proto


class SharedStore(Store):
    """The data of a bundle's graphs. If it `shares`, equal tensors are stored once."""

    def __init__(
        self, name: str | None = SHARED_DATA, file: BinaryIO | None = None, *, shares: bool = True
    ) -> None:
        super().__init__(name, file)
        self.shares = shares
        self.graphs: dict[str, onnx.ModelProto] = {}  # the finished ones, by file name
        self._extents: dict[bytes, storage.Extent] = {}

    @property
    def total_size(self) -> int:
        return self.size + sum(proto.ByteSize() for proto in self.graphs.values())

    def clear(self) -> None:
        """Forget all that was stored, to start again in the same file."""
        if self.file:
            self.file.seek(0)
            self.file.truncate()
        self.size, self.graphs, self._extents = 0, {}, {}

    def _append(self, tensor: onnx.TensorProto, chunks: Iterable[bytes | memoryview]) -> None:
        if not self.shares:
            return super()._append(tensor, chunks)
        chunks, digest = list(chunks), hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        if (known := self._extents.get(digest.digest())) is not None:
            storage.point_at(tensor, known)
        else:
            super()._append(tensor, chunks)
            self._extents[digest.digest()] = storage.extent(tensor)


def check_graph_paths(paths: Sequence[Path], inputs: Collection[Path] = ()) -> None:
    """Refuse names that could not be read back, or that would replace an input."""
    for path in paths:
        check_model_name(path)
    check_outputs([*paths, usual_data_path(*paths)], inputs)


@contextmanager
def staged_graphs(
    folder: Path,
    names: Sequence[str],
    inputs: Collection[Path] = (),
    *,
    root: Path | None = None,
    data_name: str | None = None,
) -> Iterator[tuple[Path, SharedStore]]:
    """Like `staged`, with a store for the graphs' data. The block must call `save_graphs`.

    The graphs can then be opened in the scratch folder, to check them before they are moved.
    With a `data_name`, the data file has just that name, and is there even if it is empty.
    """
    paths = [folder / name for name in names]
    check_graph_paths(paths, inputs)
    outdated: list[Path] = []
    with staged(paths[0], outdated, root) as scratch:
        provisional = scratch / (data_name or usual_data_path(*paths).name)
        with provisional.open("xb") as file:
            store = SharedStore(provisional.name, file, shares=len(names) > 1)
            yield scratch, store
        # Chosen only now, as the user may have renamed the old graphs during a long run.
        data = fixed_data_path(data_name, *paths) if data_name else choose_data_path(*paths)
        check_outputs([data], inputs)
        if not store.size and not data_name:
            provisional.unlink()
        elif data.name != provisional.name:
            rename_data(store.graphs.values(), provisional, data.name)
            store.name = data.name
            save_graphs(store, scratch)
        outdated += paths[1:]
        outdated += [file for file in outdated_data(*paths) if not is_among(file, inputs)]


def save_graphs(store: SharedStore, scratch: Path) -> None:
    if store.file and not store.file.closed:
        store.file.flush()
    for name, proto in store.graphs.items():
        save_proto(proto, scratch / name)
