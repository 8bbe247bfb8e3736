"""The TurboMind kernels under the emulator."""

from ctypes import c_int32, c_int64, c_void_p

import numpy as np
import pytest

from onnxq.diagnosis.harness import Host
from onnxq.running.binding import KernelError
from tests.cuda.turbomind import TURBOMIND_SHAPES, check_turbomind

OUTPUT, INPUT = np.zeros(4096, np.uint32), np.zeros(4096, np.uint32)
OUT, IN = c_void_p(OUTPUT.ctypes.data), c_void_p(INPUT.ctypes.data)


@pytest.mark.parametrize("shape", TURBOMIND_SHAPES)
def test_the_kernels_give_the_bits_of_the_numpy_forms(emulated, emulate, shape):
    emulate(card="small-h100", order="shuffled")  # whose grids are small enough to stride
    check_turbomind(emulated, Host("cuda"), *shape)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("reformat_s4_k_m8", (OUT, IN, 32, 40), "multiples of 32"),
        ("reformat_s4_k8_m", (OUT, IN, -32, 32), "negative"),
        ("reformat_s4_k_m8", (OUT, IN, 2**40, 2**40), "too large"),
        ("reformat_s4_k_m8", (None, IN, 32, 32), "null"),
        ("reformat_s4_k_m8", (IN, IN, 32, 32), "overlaps"),
        ("reformat_s4_k_m8", (c_void_p(OUT.value + 2), IN, 32, 32), "not aligned"),
        ("transpose_qk_s4_k_m8_hf", (OUT, IN, 4, 64, 48), "head_size"),
        ("transpose_qk_s4_k_m8_hf", (OUT, IN, 4, 64, 0), "head_size"),
        ("fuse_w1_w3_s4_k_m8", (OUT, IN, IN, 4, 12), "multiple of 8"),
        ("dequantize_s4", (OUT, IN, 4, c_int32(1)), "float16 or bfloat16"),
        ("convert_s4_k_m8", (OUT, OUT, IN, IN, IN, 32, 32, 1, c_int32(10)), "overlaps"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(emulated, name, arguments, message):
    INPUT[:] = 0x12345678
    typed = [c_int64(value) if isinstance(value, int) else value for value in arguments]
    with pytest.raises(KernelError, match=message):
        emulated.call(f"onnxq_{name}", *typed, None)
    assert not OUTPUT.any()
