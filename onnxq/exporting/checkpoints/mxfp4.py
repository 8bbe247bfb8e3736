"""GPT-OSS's experts. Doubled, the values of its 4-bit floats are integers that 5 bits hold."""

import numpy as np

from onnxq.errors import InputError
from onnxq.quant import Packing, QuantizedWeight

_BITS, _BLOCK = 5, 32
_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_CODES = (2 ** (_BITS - 1) + np.concatenate([_DOUBLED, -_DOUBLED])).astype(np.uint8)
_EXPONENT_BIAS, _NAN = 127, 255


def read_mxfp4(blocks: np.ndarray, exponents: np.ndarray, n: int, k: int) -> QuantizedWeight:
    """One expert's matrix, with every value as it was."""
    grid = (n, k // _BLOCK)
    if k % _BLOCK or (blocks.shape, exponents.shape) != ((*grid, _BLOCK // 2), grid):
        raise InputError(f"its blocks are {list(blocks.shape)}; the model needs {[n, k]} values")
    if blocks.dtype != np.uint8 or exponents.dtype != np.uint8:
        raise InputError("its blocks and scales are not bytes")
    if (exponents == _NAN).any():
        raise InputError("its scales are not all finite numbers")
    codes = _CODES[Packing(4).unpack(blocks.reshape(n, -1), k)]
    scales = np.ldexp(np.float32(0.5), exponents.astype(np.int32) - _EXPONENT_BIAS)
    # An empty block has the least scale, which would keep all the others out of float16.
    scales[(codes.reshape(*grid, _BLOCK) == _CODES[0]).all(-1)] = 0
    return QuantizedWeight(codes, scales, None, _BITS, _BLOCK, k)
