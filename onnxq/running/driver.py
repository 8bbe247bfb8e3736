"""NVIDIA's driver through ctypes: enough to find a card and to hold memory on it."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import CheckFailed, InputError

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_MULTIPROCESSOR_COUNT = 16  # another attribute
_DRIVER_BUILD = Path("/proc/driver/nvidia/version")
_OUT_OF_MEMORY = 2


class Gpu:
    """One card, as a `harness.Memory`. Raises InputError, with the cause, if it cannot be had."""

    device = "cuda"

    def __init__(self, index: int = 0) -> None:
        try:
            self._driver = ctypes.CDLL(DRIVER)
        except OSError as error:
            raise InputError(f"there is no NVIDIA driver ({DRIVER} did not load)") from error
        self._card = c_int()
        try:
            self._call("cuInit", 0)
            self._call("cuDeviceGet", byref(self._card), index)
        except (CheckFailed, MemoryError) as error:
            raise InputError(f"the NVIDIA driver offers no GPU {index} ({error})") from error

    def describe(self) -> dict[str, str]:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._card)
        major, minor = (
            self._integer("cuDeviceGetAttribute", attribute, self._card)
            for attribute in _CAPABILITY_ATTRIBUTES
        )
        version = self._integer("cuDriverGetVersion")
        return {
            "name": name.value.decode(errors="replace"),
            "capability": f"{major}.{minor}",
            "driver": f"{version // 1000}.{version % 1000 // 10}",
        }

    @property
    def multiprocessors(self) -> int:
        return self._integer("cuDeviceGetAttribute", _MULTIPROCESSOR_COUNT, self._card)

    def driver_build(self) -> str:
        """Tells apart the drivers of one CUDA version, on Linux. It is empty elsewhere."""
        return _DRIVER_BUILD.read_text() if _DRIVER_BUILD.exists() else ""

    def make_current(self) -> None:
        """The library's kernels then run on this card when this thread calls them."""
        self._call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        """The address of `size` zero bytes. Raises MemoryError if the card is full."""
        address = c_uint64()
        with self._entered():
            self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        self._transfer("cuMemsetD8_v2", address, c_ubyte(0), size)
        return address.value

    def write(self, address: int, data: np.ndarray) -> None:
        """`data` is contiguous, as is the `out` of `read`."""
        self._transfer(
            "cuMemcpyHtoD_v2", c_uint64(address), c_void_p(data.ctypes.data), data.nbytes
        )

    def read(self, address: int, out: np.ndarray) -> None:
        self._transfer("cuMemcpyDtoH_v2", c_void_p(out.ctypes.data), c_uint64(address), out.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._transfer("cuMemcpyDtoD_v2", c_uint64(destination), c_uint64(source), size)

    def free(self, address: int) -> None:
        # After a kernel's fault this fails too, and that fault is the news.
        with suppress(CheckFailed), self._entered():
            self._call("cuMemFree_v2", c_uint64(address))

    def upload(self, data: np.ndarray) -> int:
        address = self.allocate(data.nbytes)
        self.write(address, data)
        return address

    def download(self, address: int, size: int) -> np.ndarray:
        """Waits for the work of every stream first."""
        data = np.empty(size, np.uint8)
        with self._entered():
            self._call("cuCtxSynchronize")
        self.read(address, data)
        return data

    def _transfer(self, function: str, destination: Any, source: Any, size: int) -> None:
        """Returns once the bytes have landed, so that work on any stream may follow."""
        with self._entered():
            self._call(function, destination, source, c_size_t(size))
            self._call("cuStreamSynchronize", None)

    @cached_property
    def _context(self) -> c_void_p:
        """The card's primary context, which is the one that the CUDA runtime launches in."""
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._card)
        return context

    @contextmanager
    def _entered(self) -> Iterator[None]:
        """Leaves the thread's current card as it was, since other libraries rely on it."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _integer(self, function: str, *arguments: Any) -> int:
        value = c_int()
        self._call(function, byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            kind = MemoryError if status == _OUT_OF_MEMORY else CheckFailed
            raise kind(f"{function}: {name.value.decode() if name.value else status}")
