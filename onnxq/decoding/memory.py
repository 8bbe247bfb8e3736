"""Tensors at fixed addresses, on the host or on a GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from onnxq.errors import require
from onnxq.running.runtime import Device

Layout = Mapping[str, tuple[np.dtype, Sequence[int]]]

_ALIGNMENT = 256  # as cudaMalloc's, which kernels may count on


class Block:
    """Tensors that start as zeros and share one allocation, so that one copy moves them all.

    `arrays` are on the host. On the CPU they are the tensors themselves, and nothing is copied.
    """

    def __init__(self, device: Device, layout: Layout) -> None:
        self._device, self._on_host = device, device.kind == "cpu"
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layout.values()]
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        roomy = np.zeros(starts[-1] + _ALIGNMENT, np.uint8)
        self._bytes = roomy[-roomy.ctypes.data % _ALIGNMENT :][: starts[-1]]
        self._starts = dict(zip(layout, starts, strict=False))
        self.arrays = {
            name: np.ndarray(shape, dtype, self._bytes, self._starts[name])
            for name, (dtype, shape) in layout.items()
        }
        self._value = require("onnxruntime", "cpu").OrtValue.ortvalue_from_numpy(
            self._bytes, *device
        )

    @classmethod
    def of(cls, device: Device, arrays: Mapping[str, np.ndarray]) -> "Block":
        block = cls(device, {name: (array.dtype, array.shape) for name, array in arrays.items()})
        for name, array in arrays.items():
            block.arrays[name][...] = array
        block.upload()
        return block

    def place(self, name: str) -> tuple[Any, ...]:
        """What I/O binding needs to know of a tensor, after its name."""
        array = self.arrays[name]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return *self._device, element, array.shape, self._value.data_ptr() + self._starts[name]

    def upload(self) -> None:
        """Returns once the copy has landed, so a run on any stream may follow."""
        if not self._on_host:
            self._value.update_inplace(self._bytes)

    def download(self) -> None:
        if not self._on_host:
            self._bytes[:] = self._value.numpy()
