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
Snap = Callable[[Builder, Tensor, ActivationFormat], Tensor]  # from steps to a grid's levels


def needed_opset(format: ActivationFormat) -> int:
    return 11 if format.format == "int" else 19


def _nearest_level(b: Builder, steps: Tensor, format: ActivationFormat) -> Tensor:
    if format.format != "int":
        narrow = b.op("Cast", steps, to=FLOAT8_TYPES[format.format])
        return b.op("Cast", narrow, to=TensorProto.FLOAT)
    return b.op("Clip", steps if format.asymmetric else b.op("Round", steps), *level_range(format))


def round_with_standard_ops(
    b: Builder, x: Tensor, dtype: np.dtype, format: ActivationFormat, snap: Snap = _nearest_level
) -> Tensor:
    def reduce(op: str, values: Tensor) -> Tensor:
        if format.group == "tensor":
            return b.op(op, values, keepdims=0)
        return b.reduce_last(op, values)

    def round_groups(groups: Tensor) -> Tensor:
        if format.grid == "deepspeed":
            return _deepspeed_grid(b, groups, format, reduce)
        return _standard_grid(b, groups, format, reduce, snap)

    x = b.cast(x, dtype, np.float32)
    if isinstance(format.group, int):
        y = _in_groups(b, x, format.group, round_groups)
    else:
        y = round_groups(x)
    return b.cast(y, np.float32, dtype)


def _in_groups(b: Builder, x: Tensor, group: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to a matrix that has one group of x in each row."""
    tokens = b.op("Flatten", x, axis=-1)
    width = b.slice(b.op("Shape", tokens), 0, 1, 2)
    if b.opset >= 12:  # a group longer than the row would only be padding
        size: Tensor = b.op("Max", b.op("Min", width, [group]), [1])
    else:
        size = b.constant(np.array([group], np.int64))
    missing = b.op("Mod", b.op("Sub", size, b.op("Mod", width, size)), size)
    # Repeating the last value fills a short group without changing its range.
    padded = b.op("Pad", tokens, b.op("Concat", [0, 0, 0], missing, axis=0), mode="edge")
    rows = apply(b.op("Reshape", padded, b.op("Concat", [-1], size, axis=0)))
    whole = b.reshape(rows, b.op("Shape", padded))
    return b.reshape(b.op("Slice", whole, [0], width, [1]), b.op("Shape", x))


def level_range(format: ActivationFormat) -> tuple[float, float]:
    """The lowest and highest level of a standard grid."""
    if format.asymmetric:
        return 0.0, 2.0**format.bits - 1
    top = FLOAT8_MAX.get(format.format, 2.0 ** (format.bits - 1) - 1)
    return -top, top


def _standard_grid(
    b: Builder, x: Tensor, format: ActivationFormat, reduce: Reduce, snap: Snap
) -> Tensor:
    if format.asymmetric:
        low = b.op("Min", reduce("ReduceMin", x), 0.0)
        span = b.op("Sub", b.op("Max", reduce("ReduceMax", x), 0.0), low)
    else:
        span = reduce("ReduceMax", b.op("Abs", x))
    step = b.op("Div", span, level_range(format)[1])
    step = b.op("Where", b.op("Equal", step, 0.0), 1.0, step)
    steps = b.op("Div", x, step)
    if not format.asymmetric:
        return b.op("Mul", snap(b, steps, format), step)
    zero = b.op("Round", b.op("Div", b.op("Neg", low), step))
    codes = snap(b, b.op("Add", b.op("Round", steps), zero), format)
    return b.op("Mul", b.op("Sub", codes, zero), step)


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
