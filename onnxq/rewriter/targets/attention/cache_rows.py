"""The rows of Attention's cache, with standard ops. See "The cache" in docs/ops.md."""

import math

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder

_SMALLEST_SCALE = 2.0**-119
# More than the error of a logarithm. If it lifts an exponent too high, the scale lies so close
# under a power of two that it rounds up to that anyway.
_LOG_MARGIN = 1e-3


def to_cache(b: Builder, rows: Tensor, form: AttentionForm, dtype: np.dtype) -> Tensor:
    """From float32."""
    if form.cache != "int8":
        return b.cast(rows, np.float32, form.cache_type(dtype))
    wanted = b.op("Div", b.reduce_last("ReduceMax", b.op("Abs", rows)), 127.0)
    wanted = b.op("Max", wanted, _SMALLEST_SCALE)
    log2 = b.op("Mul", b.op("Log", wanted), 1 / math.log(2))
    exponent = b.op("Floor", b.op("Add", log2, _LOG_MARGIN - 7))
    power = b.op("Pow", 2.0, exponent)
    mantissa = b.op("Ceil", b.op("Div", wanted, power))
    codes = b.op("Round", b.op("Div", rows, b.op("Mul", mantissa, power)))

    carries = b.op("Greater", mantissa, 255.0)
    fraction = b.op("Where", carries, 0.0, b.op("Sub", mantissa, 128.0))
    exponent = b.op("Where", carries, b.op("Add", exponent, 1.0), exponent)
    zero = b.reduce_last("ReduceSum", b.op("Sub", rows, rows))  # NaN unless the row is finite
    stored = b.op("Concat", codes, fraction, exponent, zero, zero, axis=-1)
    infinite = np.array([0] * form.head_size + [0, 127, 0, 0], np.float32)
    return b.cast(b.op("Where", b.op("IsNaN", zero), infinite, stored), np.float32, np.int8)


def from_cache(b: Builder, stored: Tensor, form: AttentionForm, dtype: np.dtype) -> Tensor:
    """To float32."""
    rows = b.cast(stored, form.cache_type(dtype), np.float32)
    if form.cache != "int8":
        return rows
    size = form.head_size
    fraction, exponent = (b.slice(rows, -1, column, column + 1) for column in (size, size + 1))
    scale = b.op("Mul", b.op("Add", fraction, 128.0), b.op("Pow", 2.0, exponent))
    return b.op("Mul", b.slice(rows, -1, 0, size), scale)
