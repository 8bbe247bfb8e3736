"""The ways in which the CUDA kernels can launch a product, for sweeps and tests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p

from onnxq.running.binding import Library, QuantMatMul


def list_plans(library: Library, op: QuantMatMul) -> list[str]:
    """Each is a kernel, then its tokens, features, splits, warps, stages and stages of tokens.

    The first is the one that the library chooses.
    """
    lines = c_char_p()
    library.call("onnxq_cuda_plans", byref(op), byref(lines))
    return (lines.value or b"").decode().splitlines()


@contextmanager
def forced_plan(index: int) -> Iterator[None]:
    """Every product in this process takes that one of its plans meanwhile."""
    os.environ["ONNXQ_CUDA_PLAN"] = str(index)
    try:
        yield
    finally:
        del os.environ["ONNXQ_CUDA_PLAN"]
