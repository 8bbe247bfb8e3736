"""NVIDIA's driver through ctypes: enough to find a card and to hold memory on it."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from onnxq.errors import CheckFailed, InputError

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Gpu:
    """One card, as a `harness.Memory`. Raises InputError, with the cause, if it cannot be had."""

    device = "cuda"

    def __init__(self, index: int = 0) -> None:
        try:
            self._driver = ctypes.CDLL(DRIVER)
        except OSError as error:
            raise InputError(f"there is no NVIDIA driver ({DRIVER} did not load)") from error
        self._card = c_int()
        self._context = c_void_p()
        try:
            self._call("cuInit", 0)
            self._call("cuDeviceGet", byref(self._card), index)
        except CheckFailed as error:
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

    def upload(self, data: np.ndarray) -> int:
        if not self._context:  # the primary context is the one that the CUDA runtime launches in
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._card)
        self._call("cuCtxSetCurrent", self._context)
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(data.nbytes))
        self._call("cuMemcpyHtoD_v2", address, c_void_p(data.ctypes.data), c_size_t(data.nbytes))
        self._call("cuCtxSynchronize")  # the copy may still be in flight, and streams need not wait
        return address.value

    def download(self, address: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        self._call("cuCtxSynchronize")
        self._call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), c_uint64(address), c_size_t(size))
        return data

    def free(self, address: int) -> None:
        self._driver.cuMemFree_v2(c_uint64(address))  # unchecked: a kernel's fault is the news

    def _integer(self, function: str, *arguments: Any) -> int:
        value = c_int()
        self._call(function, byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise CheckFailed(f"{function}: {name.value.decode() if name.value else status}")
