"""Memory on a card, through a stand-in for the driver."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxq.running.driver import Gpu


def test_any_thread_can_fill_copy_and_read_memory(fake_driver):
    gpu, out = Gpu(), np.empty(8, np.uint8)
    first, second = gpu.allocate(4), gpu.allocate(8)
    with ThreadPoolExecutor(1) as other:
        other.submit(gpu.write, first, np.uint8([1, 2, 3, 4])).result()
    gpu.copy(second + 2, first + 1, 3)
    gpu.read(second, out)
    assert out.tolist() == [0, 0, 2, 3, 4, 0, 0, 0]


def test_a_full_card_is_a_memory_error(fake_driver):
    with pytest.raises(MemoryError, match="cuMemAlloc"):
        Gpu().allocate(1 << 40)
