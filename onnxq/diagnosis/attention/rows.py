"""Rows of the cache in numpy. An 8-bit row travels as its bytes' signed values."""

import numpy as np

from onnxq.diagnosis.elements import representable

SCALE_BYTES = 4


def write_rows(values: np.ndarray, kind: str) -> np.ndarray:
    """The rows as a cache of that type stores them, in float32."""
    if kind != "int8":
        return representable(values, kind)
    finite = np.isfinite(values).all(-1, keepdims=True)
    values = np.where(finite, values, 0).astype(np.float32)
    least = np.maximum(np.abs(values).max(-1, keepdims=True) / np.float32(127), 2.0**-119)
    # The least exponent at which 255 steps are enough.
    exponent = np.ceil(np.log2(least.astype(np.float64) / 255))
    mantissa = np.ceil(least / 2**exponent)
    codes = np.rint(values / (mantissa * 2**exponent).astype(np.float32))
    word = [mantissa - 128, np.where(finite, exponent, 127), 0 * exponent, 0 * exponent]
    return np.concatenate([codes, *word], -1).astype(np.float32)


def row_scales(rows: np.ndarray) -> np.ndarray:
    mantissa, exponent = rows[..., -4:-3], rows[..., -3:-2]
    return np.ldexp(128 + mantissa.astype(np.float32), exponent.astype(np.int32))


def read_rows(rows: np.ndarray, kind: str) -> np.ndarray:
    values = rows.astype(np.float64)
    return values[..., :-SCALE_BYTES] * row_scales(rows) if kind == "int8" else values
