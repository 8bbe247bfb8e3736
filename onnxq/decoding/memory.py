"""Tensors at fixed addresses, on the host or on a GPU."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from onnx import helper

from onnxq.running.driver import Gpu
from onnxq.running.runtime import Device

Layout = Mapping[str, tuple[np.dtype, Sequence[int]]]

_ALIGNMENT = 256  # as cudaMalloc's, which kernels may count on


# While ONNX Runtime captures a CUDA graph, an allocation or a copy in any other thread fails, and
# spoils the capture. So the loops of a process take turns at their GPUs.
_GPU_TURN = threading.RLock()


def turn_at(device_kind: str) -> AbstractContextManager:
    return _GPU_TURN if device_kind == "cuda" else nullcontext()


class OnDevice:
    """A holder of sessions, which it runs in its `_turn`, and closes in one."""

    _turn: AbstractContextManager = nullcontext()

    def __init__(self, device: Device) -> None:
        self._turn = turn_at(device.kind)

    def __del__(self) -> None:
        with self._turn:
            vars(self).clear()


def _in_turn(call: Callable[..., Any], *arguments: Any) -> Any:
    with _GPU_TURN:
        return call(*arguments)


class Block:
    """Tensors that start as zeros and share one allocation, so that one copy moves them all.

    `arrays` are on the host, and the methods take views of them. On the CPU they are the tensors
    themselves. On a GPU they mirror the tensors, and take no memory until they are touched.

    A GPU's memory comes from the driver. ONNX Runtime would draw it from an arena that never
    shrinks, where a cache that grows ends up holding several times its size.
    """

    def __init__(self, device: Device, layout: Layout) -> None:
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layout.values()]
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        roomy = np.zeros(starts[-1] + _ALIGNMENT, np.uint8)
        self._bytes = roomy[-roomy.ctypes.data % _ALIGNMENT :][: starts[-1]]
        self.arrays = {
            name: np.ndarray(shape, dtype, self._bytes, start)
            for (name, (dtype, shape)), start in zip(layout.items(), starts, strict=False)
        }
        self._device, self._gpu = device, None
        self._start = self._host_start = self._bytes.ctypes.data
        if device.kind == "cuda" and self._bytes.size:
            self._gpu = Gpu(device.number)
            self._start = _in_turn(self._gpu.allocate, self._bytes.size)
            weakref.finalize(self, _in_turn, self._gpu.free, self._start).atexit = False

    @classmethod
    def of(cls, device: Device, arrays: Mapping[str, np.ndarray]) -> "Block":
        block = cls(device, {name: (array.dtype, array.shape) for name, array in arrays.items()})
        for name, array in arrays.items():
            block.arrays[name][...] = array
        block.upload()
        return block

    def place(self, view: np.ndarray) -> tuple[Any, ...]:
        """What I/O binding needs to know of a tensor, after its name."""
        element = helper.np_dtype_to_tensor_dtype(view.dtype)
        return *self._device, element, view.shape, self._address(view)

    def upload(self, view: np.ndarray | None = None) -> None:
        """Returns once the copy has landed, so a run on any stream may follow."""
        if self._gpu:
            part = self._bytes if view is None else view.reshape(-1).view(np.uint8)
            _in_turn(self._gpu.write, self._address(part), part)

    def download(self) -> None:
        if self._gpu:
            _in_turn(self._gpu.read, self._start, self._bytes)

    def copy(self, target: np.ndarray, other: "Block", source: np.ndarray) -> None:
        """Copy a view of `other` to one of this block. Each is contiguous past its first axis."""
        if not self._gpu:
            target[...] = source
            return
        for to, part in zip(target, source, strict=True):
            _in_turn(self._gpu.copy, self._address(to), other._address(part), part.nbytes)

    def _address(self, view: np.ndarray) -> int:
        return self._start + view.ctypes.data - self._host_start
