"""Write several graphs that read one data file, in which equal tensors are stored once."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx

from onnxq.errors import some, warn
from onnxq.files import check_outputs, free_name, staged
from onnxq.graph import storage
from onnxq.graph.output import check_model_name, data_locations
from onnxq.graph.save import Store, save_proto

DATA = "shared.onnx.data"


class SharedStore(Store):
    def __init__(self, file: BinaryIO | None = None, name: str = DATA) -> None:
        super().__init__(name, file)
        self.graphs: dict[str, onnx.ModelProto] = {}  # the finished ones, by file name
        self._extents: dict[bytes, storage.Extent] = {}

    @property
    def total_size(self) -> int:
        return self.size + sum(proto.ByteSize() for proto in self.graphs.values())

    def _append(self, tensor: onnx.TensorProto, chunks: Iterable[bytes | memoryview]) -> None:
        chunks, digest = list(chunks), hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        if (known := self._extents.get(digest.digest())) is not None:
            storage.point_at(tensor, known)
        else:
            super()._append(tensor, chunks)
            self._extents[digest.digest()] = storage.extent(tensor)


@contextmanager
def staged_graphs(
    folder: Path, names: Sequence[str], inputs: Collection[Path] = ()
) -> Iterator[tuple[Path, SharedStore]]:
    """Like `staged`, with a store. The block must end its graphs with `save_graphs`."""
    for name in names:
        check_model_name(folder / name)
    check_outputs([folder / name for name in (*names, DATA)], inputs)
    outdated: list[Path] = []
    with staged(folder / names[0], outdated) as scratch:
        with (scratch / DATA).open("xb") as file:
            store = SharedStore(file)
            yield scratch, store
        # Chosen only now, as the user may have renamed the old graphs during a long run.
        data = _free_data_path(folder, names)
        check_outputs([data], inputs)
        if data.name != DATA:
            _rename_data(store, scratch, data.name)
        old = {folder / file for name in names for file in data_locations(folder / name)}
        unread = (file for file in folder.glob("shared.onnx*.data") if not _readers(file, names))
        outdated += [folder / name for name in names[1:]]
        outdated += [file for file in unread if file in old and file not in inputs]


def save_graphs(store: SharedStore, scratch: Path) -> None:
    assert store.file is not None
    store.file.flush()
    for name, proto in store.graphs.items():
        save_proto(proto, scratch / name)


def _free_data_path(folder: Path, names: Sequence[str]) -> Path:
    usual = folder / DATA
    chosen = free_name(usual, lambda data: not data.exists() or not _readers(data, names))
    if chosen != usual:
        readers = some(_readers(usual, names))
        warn(f"kept {usual}, which {readers} reads: {chosen.name} holds the new weights")
    return chosen


def _readers(data: Path, replaced: Sequence[str]) -> list[str]:
    others = (path for path in sorted(data.parent.iterdir()) if path.name not in replaced)
    return [path.name for path in others if data.name in data_locations(path)]


def _rename_data(store: SharedStore, scratch: Path, name: str) -> None:
    (scratch / DATA).rename(scratch / name)
    store.name = name
    for file, proto in store.graphs.items():
        for tensor, _ in storage.stored_tensors(proto):
            if storage.is_external(tensor):
                storage.point_at(tensor, storage.extent(tensor)._replace(location=name))
        save_proto(proto, scratch / file)
