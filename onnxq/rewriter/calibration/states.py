"""The samples on their way through a model, in memory that does not grow with their number."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO

import numpy as np

from onnxq.running.interface import Interface, Sample
from onnxq.running.probing.pieces import Values
from onnxq.threads import in_parallel

_MOST_HELD_BYTES = 320 << 20  # what is over this waits in a temporary file


class States:
    """Each sample's tensors at one point of the model."""

    def __init__(self, make: Callable[[int], Values], count: int) -> None:
        self._lock = threading.Lock()
        self._room = _MOST_HELD_BYTES
        self._file: IO[bytes] | None = None
        self._places = in_parallel(lambda index: self._keep(make(index)), range(count))

    @staticmethod
    def of(samples: Sequence[Sample], interface: Interface) -> "States":
        """Before the first node."""
        return States(lambda index: interface.feeds(samples[index]), len(samples))

    def after(self, run: Callable[[Values], Values]) -> "States":
        return States(lambda index: run(self[index]), len(self._places))

    def __iter__(self) -> Iterator[Values]:
        return map(self.__getitem__, range(len(self._places)))

    def __getitem__(self, index: int) -> Values:
        place = self._places[index]
        if not isinstance(place, int):
            return place
        assert self._file
        with self._lock:
            self._file.seek(place)
            return pickle.load(self._file)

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
                remedy = f"{error.strerror}. Calibration keeps activations there; TMPDIR moves them"
                raise OSError(error.errno, remedy, tempfile.gettempdir()) from error

    def _write(self, values: Values) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="onnxq-")  # noqa: SIM115
            weakref.finalize(self, _discard, self._file)
        place = self._file.seek(0, 2)
        pickle.dump(values, self._file, protocol=5)
        self._file.flush()
        return place


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
