"""Activation rounding in standard ONNX nodes; docs/ops.md has the formulas."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.quant.activation import FLOAT8_MAX, ActivationFormat

FLOAT8_TYPES = {"e4m3": TensorProto.FLOAT8E4M3FN, "e5m2": TensorProto.FLOAT8E5M2}
_DEEPSPEED_EPSILON = 1e-5

Reduce = Callable[[str, Tensor], Tensor]  # applies ReduceMin or ReduceMax to each group


def needed_opset(format: ActivationFormat) -> int:
    return 11 if format.format == "int" else 19


def round_with_standard_ops(
    b: Builder, x: Tensor, dtype: np.dtype, format: ActivationFormat
) -> Tensor:
    def reduce(op: str, values: Tensor) -> Tensor:
        return (
            b.op(op, values, keepdims=0) if format.group == "tensor" else b.reduce_last(op, values)
        )

    def round_groups(groups: Tensor) -> Tensor:
        if format.grid == "deepspeed":
            return _deepspeed_grid(b, groups, format, reduce)
        return _standard_grid(b, groups, format, reduce)

    x = b.cast(x, dtype, np.float32)
    if isinstance(format.group, int):
        y = as_rows(b, x, format.group, round_groups)
    else:
        y = round_groups(x)
    return b.cast(y, np.float32, dtype)


def as_rows(b: Builder, x: Tensor, group: int | None, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to a matrix with one group of x, or else one token, in each row."""
    tokens = b.op("Flatten", x, axis=-1)
    if group is None:
        return _reshape_like(b, apply(tokens), x)
    width = b.slice(b.op("Shape", tokens), 0, 1, 2)
    size = b.op("Min", width, [group]) if b.opset >= 12 else b.constant(np.array([group], np.int64))
    missing = b.op("Mod", b.op("Sub", size, b.op("Mod", width, size)), size)
    # Repeating the last value fills a short group without changing its range.
    padded = b.op("Pad", tokens, b.op("Concat", [0, 0, 0], missing, axis=0), mode="edge")
    rows = apply(b.op("Reshape", padded, b.op("Concat", [-1], size, axis=0)))
    return _reshape_like(b, b.op("Slice", _reshape_like(b, rows, padded), [0], width, [1]), x)


def _reshape_like(b: Builder, values: Tensor, like: Tensor) -> Tensor:
    keep_empty_axes = {"allowzero": 1} if b.opset >= 14 else {}
    return b.op("Reshape", values, b.op("Shape", like), **keep_empty_axes)


def top_code(format: ActivationFormat) -> float:
    """The largest level of a standard grid."""
    if format.format != "int":
        return FLOAT8_MAX[format.format]
    return float(2 ** (format.bits if format.asymmetric else format.bits - 1) - 1)


def standard_step(
    b: Builder, x: Tensor, format: ActivationFormat, reduce: Reduce
) -> tuple[Tensor, Tensor | None]:
    """Each group's step, and its zero point if the grid is asymmetric."""
    if format.asymmetric:
        low = b.op("Min", reduce("ReduceMin", x), 0.0)
        span = b.op("Sub", b.op("Max", reduce("ReduceMax", x), 0.0), low)
    else:
        span = reduce("ReduceMax", b.op("Abs", x))
    step = b.op("Div", span, top_code(format))
    step = b.op("Where", b.op("Equal", step, 0.0), 1.0, step)
    return step, b.op("Round", b.op("Div", b.op("Neg", low), step)) if format.asymmetric else None


def _standard_grid(b: Builder, x: Tensor, format: ActivationFormat, reduce: Reduce) -> Tensor:
    step, zero = standard_step(b, x, format, reduce)
    steps, top = b.op("Div", x, step), top_code(format)
    if format.format != "int":
        narrow = b.op("Cast", steps, to=FLOAT8_TYPES[format.format])
        levels = b.op("Cast", narrow, to=TensorProto.FLOAT)
    elif zero is None:
        levels = b.op("Clip", b.op("Round", steps), -top, top)
    else:
        levels = b.op("Sub", b.op("Clip", b.op("Add", b.op("Round", steps), zero), 0.0, top), zero)
    return b.op("Mul", levels, step)


def _deepspeed_grid(b: Builder, x: Tensor, format: ActivationFormat, reduce: Reduce) -> Tensor:
    count = float(2**format.bits)
    if not format.asymmetric:
        span = b.op("Mul", reduce("ReduceMax", b.op("Abs", x)), 2.0)
        scale = b.op("Div", count, b.op("Add", span, _DEEPSPEED_EPSILON))
        levels = b.op("Clip", b.op("Round", b.op("Mul", x, scale)), -count / 2, count / 2 - 1)
        return b.op("Div", levels, scale)
    low = reduce("ReduceMin", x)
    span = b.op("Sub", reduce("ReduceMax", x), low)
    step = b.op("Div", b.op("Add", span, _DEEPSPEED_EPSILON), count)
    nearest = b.op("Floor", b.op("Add", b.op("Div", b.op("Sub", x, low), step), 0.5))
    return b.op("Add", b.op("Mul", b.op("Clip", nearest, 0.0, count - 1), step), low)
