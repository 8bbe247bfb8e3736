"""The TurboMind operations through the C entry point, set against `onnxq.layouts`."""

from ctypes import c_int32, c_int64, c_void_p

import ml_dtypes
import numpy as np

from onnxq import layouts
from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.errors import CheckFailed

_GUARD_BYTES = 64


def _call(library, memory, name, expected, inputs, numbers):
    """Calls name(outputs, inputs, numbers, stream), and requires each output's bits and guard."""
    blanks = [np.full(array.nbytes + _GUARD_BYTES, 0xFF, np.uint8) for array in expected]
    arrays = [*blanks, *(array.reshape(-1).view(np.uint8) for array in inputs)]
    addresses = [memory.upload(array) for array in arrays]
    try:
        library.call(f"onnxq_{name}", *map(c_void_p, addresses), *numbers, None)
        for address, blank, array in zip(addresses, blanks, expected, strict=False):
            got = memory.download(address, blank.size).tobytes()
            if got != array.tobytes() + blank[:_GUARD_BYTES].tobytes():
                raise CheckFailed(f"{name} differs from onnxq.layouts for {list(inputs[0].shape)}")
    finally:
        for address in addresses:
            memory.free(address)


def check_turbomind(library, memory, k, n, head_size, groups):
    rng = np.random.default_rng([k, n])

    def words(*shape):
        return rng.integers(0, 2**32, shape, np.uint32)

    def check(name, inputs, numbers, *arguments):
        expected = getattr(layouts, name)(*inputs, *arguments)
        expected = expected if isinstance(expected, tuple) else (expected,)
        _call(library, memory, name, expected, inputs, numbers)

    weight, sizes = words(k, n // 8), (c_int64(k), c_int64(n))
    check("reformat_s4_k_m8", [weight], sizes)
    check("reformat_s4_k8_m", [words(k // 8, n)], sizes)
    check("transpose_qk_s4_k_m8_hf", [weight], (*sizes, c_int64(head_size)), head_size)
    check("fuse_w1_w3_s4_k_m8", [weight, words(k, n // 8)], sizes)
    for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
        element = c_int32(ONNX_TYPES[dtype.name])
        inputs = [weight, rng.normal(size=(groups, n)).astype(dtype), words(groups, n // 8)]
        check("convert_s4_k_m8", inputs, (*sizes, c_int64(groups), element))
        check("dequantize_s4", [weight], (c_int64(weight.size), element), dtype)


# k, n, head size and groups
TURBOMIND_SHAPES = [(32, 32, 2, 1), (96, 160, 10, 3), (64, 384, 128, 2), (288, 576, 64, 9)]
