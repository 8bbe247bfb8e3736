"""The `ort` target: ONNX Runtime's own ops. They are also the `ai.onnxq` function bodies."""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from onnxq.errors import InputError
from onnxq.graph import Tensor, Use, Variable
from onnxq.graph.activations import activation
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.graph.save import Store
from onnxq.quant import Packing, QuantizedWeight, WeightFormat
from onnxq.quant.activation import ActivationFormat
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.targets import blocks
from onnxq.rewriter.targets.integer import integer_linear
from onnxq.rewriter.targets.protocol import Epilogue, Rounding, StoredWeight
from onnxq.rewriter.targets.rounding import needed_opset, round_with_standard_ops
from onnxq.rewriter.targets.widening import unpacked, widened

NAME = "ort"
IR_VERSION = 4
WEIGHT_OPSET = 9
HAS_OWN_OPS = False
HAS_MATMUL = True
FOLLOWS_TENSORRT = False
ATTENTION_OPS: tuple[str, ...] = ("GroupQueryAttention",)
EXPERT_OP: str | None = "QMoE"

INT8_ACCURACY_LEVEL = 4
_MOST_FOLDED = 1 << 27  # elements; ONNX Runtime folds no node whose result is over 1 GiB


def packing(format: WeightFormat) -> Packing:
    return format.packing.common


def grid(length: int, k: int, scale_type: np.dtype, dtype: np.dtype) -> tuple[int, np.dtype]:
    return blocks.kernel_block(length, k), scale_type


def store(b: Builder, data: Store, weight: QuantizedWeight, use: Use) -> StoredWeight:
    return blocks.store(b, data, weight.widened(), use)


def rounding_opset(format: ActivationFormat) -> int:
    if format.stochastic:
        raise InputError(
            "only --target onnxq can round stochastically. "
            "For this target, drop --act-stochastic to round to nearest"
        )
    return needed_opset(format)


def round(b: Builder, x: Tensor, dtype: np.dtype, rounding: Rounding) -> Tensor:
    return round_with_standard_ops(b, x, dtype, rounding.format)


def is_expanded(bits: int, compute: str) -> bool:
    """Whether a linear is a plain MatMul, by a matrix that the runtime computes as it loads.

    The CPU has no float kernel for an 8-bit MatMulNBits, and dequantizes all of it on every run.
    """
    return compute == "float" and not Packing(bits).common.shares_bytes


def _working_type(weight: StoredWeight, dtype: np.dtype) -> np.dtype:
    # These ops take their scales in the activations' type, and have no bfloat16 kernels on the CPU.
    return dtype if dtype == weight.scale_type else np.dtype(np.float32)


def matmul(
    b: Builder, x: Tensor, weight: StoredWeight, dtype: np.dtype, compute: str, epilogue: Epilogue
) -> list[Tensor]:
    working = _working_type(weight, dtype)
    x = b.cast(x, dtype, working)
    if working == np.float16 and compute == "int8":
        x = _kept_in_float16(b, x)
    bias = epilogue.bias and b.cast(epilogue.bias, dtype, working)
    if epilogue.gate:
        gate, up = (
            _linear(b, x, *_alternate_rows(b, weight, bias, first), working, compute)
            for first in (0, 1)
        )
        y = b.op("Mul", activation(b, gate, epilogue.gate, working), up)
    else:
        y = _linear(b, x, weight, bias, working, compute)
    if epilogue.activation:
        y = activation(b, y, epilogue.activation, working)
    if epilogue.residual:
        # An Add would be fused into SkipLayerNormalization, which is slow for many rows on a CPU.
        add = "Sum" if weight.expands or weight.integer else "Add"
        y = b.op(add, y, b.cast(epilogue.residual, dtype, working))
    y = b.cast(y, working, dtype)
    if not epilogue.split:
        return [y]
    widths = list(epilogue.split)
    if b.opset < 13:
        return list(b.node("Split", [y], len(widths), axis=-1, split=widths).outputs)
    return list(b.node("Split", [y, widths], len(widths), axis=-1).outputs)


def _kept_in_float16(b: Builder, x: Tensor) -> Tensor:
    """A view of x, which copies nothing, and has a float16 kernel on the CPU.

    ONNX Runtime widens a MatMulNBits whose neighbours all lack one. It does that after folding
    constants, so the scales would come through a Cast, with the result that `_linear` describes.
    """
    if x.shape:
        return b.op("Reshape", x, [0] * len(x.shape))
    for op in ("Unsqueeze", "Squeeze"):
        x = b.op(op, x, axes=[0]) if b.opset < 13 else b.op(op, x, [0])
    return x


def _linear(
    b: Builder, x: Tensor, weight: StoredWeight, bias: Tensor | None, dtype: np.dtype, compute: str
) -> Tensor:
    if weight.expands or is_expanded(weight.bits, compute):
        y = _float_linear(b, x, weight, dtype)
    elif weight.integer:
        y = integer_linear(b, x, weight, weight.integer)
    else:
        y = _block_linear(b, x, weight, dtype, compute)
    # Not every provider takes MatMulNBits' bias input; those that do fuse this Add themselves.
    return b.op("Add", y, bias) if bias else y


def _float_linear(b: Builder, x: Tensor, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    parts = []
    for rows in row_chunks(weight.n, weight.k, _MOST_FOLDED):
        part = weight if rows == slice(0, weight.n) else _rows(b, weight, rows.start, rows.stop)
        parts.append(b.op("MatMul", x, _columns(b, part, dtype)))
    return b.op("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]


def _columns(b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    """A weight as [k, n]. ONNX Runtime folds no op that dequantizes, but it folds these."""
    packing, count = Packing(weight.bits), -(-weight.k // weight.block_size)

    def by_block(grid: Tensor, stored: DTypeLike) -> Tensor:
        return b.cast(b.op("Reshape", grid, [count, 1, weight.n]), stored, np.float32)

    # With n as the last axis, unpacking moves whole rows, which is several times as fast.
    codes: Tensor = b.op("Transpose", weight.codes, perm=[1, 2, 0])
    codes = b.cast(unpacked(b, codes, weight.block_size, packing, -2), np.uint8, np.float32)
    zeros: Tensor | float = float(packing.middle)
    if weight.zeros:
        zeros = by_block(unpacked(b, b.op("Transpose", weight.zeros), count, packing, -2), np.uint8)
    scales = by_block(b.op("Transpose", weight.scales), weight.scale_type)
    blocked = b.op("Mul", b.op("Sub", codes, zeros), scales)
    matrix = b.op("Reshape", b.cast(blocked, np.float32, dtype), [-1, weight.n])
    return b.slice(matrix, 0, 0, weight.k) if weight.k % weight.block_size else matrix


def _block_linear(
    b: Builder, x: Tensor, weight: StoredWeight, dtype: np.dtype, compute: str
) -> Tensor:
    weight = widened(b, weight)
    codes, scales = weight.codes, b.cast(weight.scales, weight.scale_type, dtype)
    is_computed = any(isinstance(grid, Variable) for grid in (scales, weight.zeros))
    if compute == "int8" and is_computed:
        # ONNX Runtime repacks constant codes as it loads, and then takes scales that are not
        # constant as 0. This Reshape becomes a constant when they do, and only then.
        codes = b.op("Reshape", codes, [0, 0, 0])
    return b.op(
        "MatMulNBits",
        x,
        codes,
        scales,
        weight.zeros,
        domain=MICROSOFT,
        K=weight.k,
        N=weight.n,
        bits=weight.bits,
        block_size=weight.block_size,
        accuracy_level=INT8_ACCURACY_LEVEL if compute == "int8" else 0,
    )


def _alternate_rows(
    b: Builder, weight: StoredWeight, bias: Tensor | None, first: int
) -> tuple[StoredWeight, Tensor | None]:
    """Every second row of a gated weight, which the runtime slices out once, as it loads."""
    return _rows(b, weight, first, weight.n, 2), bias and b.slice(bias, 0, first, weight.n, 2)


def _rows(b: Builder, weight: StoredWeight, start: int, stop: int, step: int = 1) -> StoredWeight:
    codes, scales, zeros = (
        tensor and b.slice(tensor, 0, start, stop, step)
        for tensor in (weight.codes, weight.scales, weight.zeros)
    )
    assert codes and scales
    return replace(weight, codes=codes, scales=scales, zeros=zeros, n=len(range(start, stop, step)))


def lookup(b: Builder, indices: Tensor, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    weight, working = widened(b, weight), _working_type(weight, dtype)
    codes, scales, zeros = _portable_table(b, weight, working)
    rows: Tensor = b.op(
        "GatherBlockQuantized",
        codes,
        indices,
        scales,
        zeros,
        domain=MICROSOFT,
        bits=weight.bits,
        block_size=weight.block_size,
        gather_axis=0,
        quantize_axis=1,
    )
    if weight.k % (weight.block_size * Packing(weight.bits).period):
        rows = b.slice(rows, -1, 0, weight.k)
    return b.cast(rows, working, dtype)


def _portable_table(b: Builder, weight: StoredWeight, dtype: np.dtype) -> tuple[Tensor, ...]:
    """Codes, scales and zeros in the one form that every provider reads alike.

    Providers differ on what absent zeros mean, and on whether a row of zeros starts a new byte.
    So the zeros are always there, and a row whose last byte they leave half empty gains a block.
    """
    packing, n = Packing(weight.bits), weight.n
    count = -(-weight.k // weight.block_size)

    def filled(value: np.ndarray, width: int) -> Tensor:
        return b.op("Expand", value, [n, width])

    codes = b.op("Reshape", weight.codes, [n, -1])
    scales = b.cast(weight.scales, weight.scale_type, dtype)
    if spare := -count % packing.period:
        blank = filled(np.zeros(1, np.uint8), packing.byte_count(spare * weight.block_size))
        codes = b.op("Concat", codes, blank, axis=1)
        scales = b.op("Concat", scales, filled(np.ones(1, dtype), spare), axis=1)
    middles = packing.pack(np.full(packing.period, packing.middle, np.uint8))
    return codes, scales, weight.zeros or filled(middles, packing.byte_count(count))


def dequantize(b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    rows = b.op("Range", 0, weight.n, 1) if b.opset >= 11 else b.constant(np.arange(weight.n))
    return lookup(b, rows, weight, dtype)
