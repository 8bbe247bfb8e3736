"""The samples on their way through a model, in memory that does not grow with their number."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO

import numpy as np

from onnxq.running.probing.pieces import Values, numbered
from onnxq.threads import in_parallel

_MOST_HELD_BYTES = 320 << 20  # what is over this waits in a temporary file


class States:
    """Each sample's tensors at one point of the model, which at first is its inputs."""

    def __init__(self, feeds: Sequence[Values]) -> None:
        self._feeds = numbered(feeds)  # arrays are never copied, as samples may share one
        self._places: list[Values | int] = [{} for _ in feeds]
        self._lock = threading.Lock()
        self._room = _MOST_HELD_BYTES
        self._file: IO[bytes] | None = None

    def after(self, run: Callable[[Values], Values], *, in_turn: bool = False) -> "States":
        """Samples run on several threads, or `in_turn` if `run` has threads of its own."""
        later = States(self._feeds)

        def advance(index: int) -> Values | int:
            values, given = run(self[index]), self._feeds[index]
            return later._keep({name: values[name] for name in values if name not in given})

        indices = range(len(self._feeds))
        later._places = list(map(advance, indices)) if in_turn else in_parallel(advance, indices)
        return later

    def __iter__(self) -> Iterator[Values]:
        return map(self.__getitem__, range(len(self._feeds)))

    def __getitem__(self, index: int) -> Values:
        place = self._places[index]
        return {**self._feeds[index], **(self._read(place) if isinstance(place, int) else place)}

    def _keep(self, values: Values) -> Values | int:
        """The values themselves, or where they are in the file."""
        size = sum(array.nbytes for array in values.values() if isinstance(array, np.ndarray))
        with self._lock:
            if size <= self._room:
                self._room -= size
                return values
            try:
                return self._write(values)
            except OSError as error:
                # Not an InputError, as that would discard the work that a rerun can resume.
                remedy = f"{error.strerror}. onnxq keeps activations there; TMPDIR moves them"
                raise OSError(error.errno, remedy, tempfile.gettempdir()) from error

    def _read(self, place: int) -> Values:
        assert self._file
        with self._lock:
            self._file.seek(place)
            return pickle.load(self._file)

    def _write(self, values: Values) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="onnxq-")  # noqa: SIM115
            weakref.finalize(self, _discard, self._file)
        place = self._file.seek(0, os.SEEK_END)
        pickle.dump(values, self._file, protocol=5)
        self._file.flush()
        return place


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
