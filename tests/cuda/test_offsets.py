"""Tensors past 4 GB, in address space that is never touched: only a grid's last cluster runs."""

import mmap

import numpy as np
import pytest

from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.running.binding import (
    Context,
    ExpertMatMul,
    Gather,
    KernelError,
    QuantMatMul,
    Round,
    Weight,
)

CUDA, FLOAT16, MAP_NORESERVE = Context(device=1), ONNX_TYPES["float16"], 0x4000


def vast(dtype, *shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return np.frombuffer(memory, dtype).reshape(shape)


def weight_with_last_row(n, k):
    """A weight whose last row is 0.5 (3 − 8, 12 − 8, ...), and the arrays that hold it."""
    codes, scales = vast(np.uint8, n, k // 2), vast(np.float16, n, k // 32)
    codes[-1], scales[-1] = 0xC3, 0.5
    weight = Weight(codes.ctypes.data, scales.ctypes.data, None, n, k, 4, 32, FLOAT16)
    return weight, (codes, scales)


@pytest.mark.parametrize("card", ["vast-h100", "a100", "t4"])
@pytest.mark.parametrize(
    ("m", "n"), [(1, 2**28 + 3), (40, 2**28 + 3), (2**26 + 1, 68), (2**17 + 1, 2**16)]
)
def test_a_product(emulated, emulate, card, m, n):
    emulate(card=card, tail=1)
    k = 512
    weight, _held = weight_with_last_row(n, k)
    a, residual, y = vast(np.float16, m, k), vast(np.float16, m, n), vast(np.float16, m, n)
    a[-1], residual[-1, -1] = 1, 7
    addresses = (a.ctypes.data, None, residual.ctypes.data, (y.ctypes.data,))
    emulated.run(QuantMatMul(weight, *addresses, (n,), m, FLOAT16), CUDA)
    assert y[-1, -1] == 7 - k / 4


@pytest.mark.parametrize("card", ["a100", "t4"])
def test_the_last_expert(emulated, emulate, card):
    emulate(card=card)
    experts, tokens, n, k = 2**28, 3, 4, 512
    weight, _held = weight_with_last_row(experts * n, k)
    weight.n = n
    a, bias = np.ones((tokens, k), np.float16), vast(np.float16, experts, n)
    chosen, y = np.full(tokens, experts - 1), np.ones((tokens, n), np.float16)
    bias[-1, -1] = 7
    addresses = (a.ctypes.data, chosen.ctypes.data, bias.ctypes.data, None, y.ctypes.data)
    op = ExpertMatMul(weight, *addresses, tokens, 1, experts, type=FLOAT16)
    workspace = np.empty(emulated.workspace_bytes(op), np.uint8)
    emulated.run(op, Context(1, 0, None, workspace.ctypes.data, workspace.size))
    assert y.tolist() == [[0, 0, 0, 7 - k / 4]] * tokens


def test_a_lookup(emulated):
    n, k = 2**28 + 3, 512
    weight, _held = weight_with_last_row(n, k)
    indices, y = np.array([n - 1, -1], np.int32), np.zeros((2, k), np.float16)
    emulated.run(Gather(weight, indices.ctypes.data, y.ctypes.data, 2, 4, FLOAT16), CUDA)
    assert (y.reshape(-1, 2) == [-2.5, 2]).all()


def test_rounding(emulated, emulate):
    emulate(tail=1)
    rows, columns = 8000, 2**20
    x, y = vast(np.float16, rows, columns), vast(np.float16, rows, columns)
    x[-1, -2:] = [2.4, 7]
    op = Round(x.ctypes.data, y.ctypes.data, rows, columns, columns, bits=4, type=FLOAT16)
    emulated.run(op, CUDA)
    assert y[-1, -2:].tolist() == [2, 7]


def test_more_tiles_than_a_grid_can_hold_is_an_error(emulated, emulate):
    emulate(card="t4")
    weight, (codes, _) = weight_with_last_row(2**24, 32)
    anywhere = codes.ctypes.data
    with pytest.raises(KernelError, match="too many tiles"):
        emulated.run(
            QuantMatMul(weight, anywhere, None, None, (anywhere,), (2**24,), 2**24, 1), CUDA
        )
