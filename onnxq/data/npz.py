"""The arrays of a .npz file, read a few examples at a time."""

import math
import os
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib import format as npy

from onnxq.errors import InputError


class StoredArray:
    """An array that stays in its archive. Reading its slices in order takes one pass."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._path = archive.filename
        self._file = archive.open(member)
        weakref.finalize(self, self._file.close)
        is_short = npy.read_magic(self._file) == (1, 0)
        header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        self.shape, self._by_columns, self.dtype = header(self._file)
        self.ndim, self._start = len(self.shape), self._file.tell()
        if self.dtype.hasobject:
            raise ValueError(f"{member} holds Python objects")
        if archive.getinfo(member).file_size < self._start + self.nbytes:
            raise ValueError(f"{member} is cut short")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def whole(self) -> np.ndarray:
        order: Any = "F" if self._by_columns else "C"
        return self._read(0, self.nbytes).reshape(self.shape, order=order)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._by_columns:  # its rows are scattered all over the file
            return self.whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        stride = self.nbytes // self.shape[0]
        values = self._read(start * stride, (stop - start) * stride)
        return values.reshape(stop - start, *self.shape[1:])

    def _read(self, offset: int, size: int) -> np.ndarray:
        with _reading(self._path):
            self._file.seek(self._start + offset)
            return np.frombuffer(self._file.read(size), self.dtype)


def open_npz(path: str | os.PathLike[str]) -> dict[str, StoredArray]:
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .npz file; write one with numpy.savez(path, name=array)")
    # The file stays open for as long as one of its members is.
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        return {name.removesuffix(".npy"): StoredArray(archive, name) for name in members}


@contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} does not hold plain numeric arrays: {error}") from error
