"""Offsets past 32 bits, in address space that takes almost no memory."""

import ctypes
import mmap
import os
import sys

import numpy as np
import pytest
import torch

import onnxq
from onnxq import reference
from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.running.binding import Context, Gather, Library, Round, Weight

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's mmap")

MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000
FLOAT32, FLOAT16 = ONNX_TYPES["float32"], ONNX_TYPES["float16"]


def untouched(shape, dtype):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return np.frombuffer(pages, dtype).reshape(shape)


def fold_first_4_gib(array):
    """Make them one small file over and over, so that a kernel may pass through them cheaply."""
    piece, file = 2**24, os.memfd_create("folded")
    os.ftruncate(file, piece)
    libc_mmap = ctypes.CDLL(None).mmap
    libc_mmap.restype = ctypes.c_void_p
    libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | MAP_FIXED
    for address in range(array.ctypes.data, array.ctypes.data + 2**32, piece):
        assert libc_mmap(address, piece, access, flags, file, 0) == address
    os.close(file)


def test_a_lookup_reaches_past_4_gib():
    n, k = 2**20 + 1, 4096
    codes, scales = untouched((n, k // 128, 128), np.uint8), untouched((n, k // 128), np.float16)
    codes[-1], scales[-1] = np.arange(128), 0.5
    index, row = np.array([n - 1], np.int32), np.empty(k, np.float32)
    weight = Weight(codes.ctypes.data, scales.ctypes.data, None, n, k, 8, 128, FLOAT16)
    op = Gather(weight, index.ctypes.data, row.ctypes.data, 1, 4, FLOAT32)
    Library(onnxq.library_path()).run(op, Context())
    np.testing.assert_array_equal(row, (np.arange(k) % 128 - 128) / 2)


def test_rounding_reaches_past_two_billion_elements():
    rows, columns = 2**19 + 1, 4096
    x, y = untouched((rows, columns), np.float16), untouched((rows, columns), np.float16)
    fold_first_4_gib(x)
    fold_first_4_gib(y)
    x[-1] = np.random.default_rng(0).normal(size=columns)
    op = Round(x.ctypes.data, y.ctypes.data, rows, columns, columns, bits=4, type=FLOAT16)
    Library(onnxq.library_path()).run(op, Context(threads=2))
    np.testing.assert_array_equal(y[-1], reference.quantize_dequantize(torch.tensor(x[-1]), bits=4))
