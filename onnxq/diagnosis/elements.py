"""The three element types. Values travel as float32 arrays, since numpy has no bfloat16."""

import numpy as np

ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}
DTYPES = tuple(ONNX_TYPES)
STORAGE = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}
STORAGE |= {"int8": np.int8, "int64": np.int64}  # of the outputs that are not T
ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """The array that a kernel reads, rounded to nearest even."""
    single = np.asarray(values, np.float32)
    if dtype != "bfloat16":
        return single.astype(STORAGE[dtype])
    bits = single.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)


def decode(stored: np.ndarray) -> np.ndarray:
    if stored.dtype == np.uint16:
        return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def representable(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values that the type can hold, as float32."""
    return decode(encode(values, dtype))
