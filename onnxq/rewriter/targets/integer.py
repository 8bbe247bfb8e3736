"""A linear as ONNX Runtime's integer MatMul, for an 8-bit weight with one scale for each output.

This is the kernel behind `quantize_dynamic`, and the runtime's fastest for many rows. There one
scale serves a whole batch of activations. Here each token has its own, which loses less, and keeps
a text's result from depending on the others in its batch.
"""

import numpy as np

from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.quant import QuantizedWeight
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.targets.protocol import IntegerForm, StoredWeight
from onnxq.rewriter.targets.widening import byte_type

OPSET = 10  # for QuantizeLinear
LONGEST_ROW = 1 << 16  # the sums are int32
_MIDDLE, _TOP = 128, 255
# GELU and ReLU go far above 0 and hardly below it, so most of the codes are for positive values.
_LOW_ZERO = 48
_LARGEST_PAIR = np.iinfo(np.int16).max // _TOP


def integer_form(weight: QuantizedWeight, *, reads_mostly_positive: bool) -> IntegerForm:
    return IntegerForm(_code_type(weight), _LOW_ZERO if reads_mostly_positive else _MIDDLE)


def _code_type(weight: QuantizedWeight) -> np.dtype:
    """int8, which is faster, if no processor can overflow on it; and otherwise uint8.

    Without VNNI, x86 multiplies uint8 by int8 with an instruction that adds each two neighbouring
    products in 16 bits, and saturates. Two uint8 operands take another, which is always exact.
    """
    for rows in row_chunks(weight.n, weight.k):
        levels = weight.codes[rows].astype(np.int16) - _MIDDLE
        pairs = np.add.reduceat(levels, np.arange(0, weight.k, 2), axis=1)
        if np.abs(pairs).max() > _LARGEST_PAIR:
            return np.dtype(np.uint8)
    return np.dtype(np.int8)


def integer_linear(b: Builder, x: Tensor, weight: StoredWeight, form: IntegerForm) -> Tensor:
    """In float32. The runtime merges the nodes that round x for q, k and v."""
    steps = _TOP - form.input_zero  # from an activation of 0 to the top code
    # It takes equal int32 constants for the same one, but not equal uint8 ones.
    zero = b.cast(b.constant(np.array(form.input_zero, np.int32)), np.int32, np.uint8)
    reach = _reach(b, x, form.input_zero)
    # A row of zeros gives NaN here, and so arbitrary codes, which its reach of 0 then cancels.
    rounded = b.op("QuantizeLinear", b.op("Div", x, reach), 1 / steps, zero)
    codes, codes_zero = _columns(b, weight, form.code_type)
    scales = b.cast(b.op("Gather", weight.scales, 0, axis=1), weight.scale_type, np.float32)
    scales = b.op("Div", scales, float(steps))
    return b.op(
        "MatMulIntegerToFloat", rounded, codes, reach, scales, zero, codes_zero, domain=MICROSOFT
    )


def _reach(b: Builder, x: Tensor, zero: int) -> Tensor:
    """For each row, what the top code must stand for if no value is to be clipped."""
    if zero == _MIDDLE:
        return b.reduce_last("ReduceMax", b.op("Abs", x))
    for_lowest = b.op("Mul", b.reduce_last("ReduceMin", x), -(_TOP - zero) / zero)
    return b.op("Max", b.reduce_last("ReduceMax", x), for_lowest)


def _columns(
    b: Builder, weight: StoredWeight, code_type: np.dtype
) -> tuple[Tensor, np.ndarray | None]:
    """The codes as [k, n], from nodes that the runtime folds as it loads, and their zero point."""
    codes: Tensor = b.op("Reshape", weight.codes, [weight.n, -1])
    if weight.k % weight.block_size:
        codes = b.slice(codes, 1, 0, weight.k)
    codes = b.op("Transpose", codes)
    if code_type == np.uint8:
        return codes, np.array(_MIDDLE, np.uint8)
    # A byte wraps round below 0, and the Cast to int8 reads it as the negative number.
    working = byte_type(b)
    levels = b.op("Sub", b.cast(codes, np.uint8, working), np.array(_MIDDLE, working))
    return b.cast(levels, working, np.int8), None
