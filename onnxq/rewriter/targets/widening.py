"""Unpack codes, or repack them in a width that ONNX Runtime has, with nodes that it folds."""

from dataclasses import replace

import numpy as np

from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.quant import Packing
from onnxq.rewriter.targets.protocol import StoredWeight

_BYTE_ARITHMETIC_OPSET = 14
_MOD_OPSET = 10


def widened(b: Builder, weight: StoredWeight) -> StoredWeight:
    """The same values, in 4 or 8 bits."""
    packing = Packing(weight.bits)
    wide, blocks = packing.common, -(-weight.k // weight.block_size)
    if wide == packing:
        return weight
    if weight.zeros:
        zeros = _repacked(b, weight.zeros, blocks, packing)
    else:  # absent zeros would now mean the wider grid's middle
        middles = wide.pack(np.full(wide.period, packing.middle, np.uint8))
        zeros = b.op("Expand", middles, [weight.n, wide.byte_count(blocks)])
    codes = _repacked(b, weight.codes, weight.block_size, packing)
    return replace(weight, codes=codes, zeros=zeros, bits=wide.bits)


def unpacked(b: Builder, packed: Tensor, count: int, packing: Packing, axis: int) -> Tensor:
    """The first `count` codes along an axis that is counted from the end, each in its own byte."""
    if not packing.shares_bytes:
        return packed
    return b.cast(_fields(b, packed, count, packing, axis), byte_type(b), np.uint8)


def _repacked(b: Builder, packed: Tensor, count: int, packing: Packing) -> Tensor:
    """`count` codes along the last axis, in the common packing."""
    wide, working = packing.common, byte_type(b)
    # Each field holds the one or two codes that will share a byte.
    field, stored = Packing(packing.bits * wide.period), packing.byte_count(count)
    fields = _fields(b, packed, wide.byte_count(count), field, -1, stored)
    if wide.shares_bytes:  # move the second code up to its own half of the byte
        second = b.op("Div", fields, np.array(2**packing.bits, working))
        rise = np.array(wide.top - packing.top, working)
        fields = b.op("Add", fields, b.op("Mul", second, rise))
    return b.cast(fields, working, np.uint8)


def byte_type(b: Builder) -> np.dtype:
    """The smallest type with arithmetic. ONNX Runtime holds every result until all are folded."""
    return np.dtype(np.uint8 if b.opset >= _BYTE_ARITHMETIC_OPSET else np.int32)


def _fields(
    b: Builder, packed: Tensor, count: int, field: Packing, axis: int, stored: int | None = None
) -> Tensor:
    """Cut `count` fields out of a stream of bits. It has `stored` bytes, if the last is short."""
    working = byte_type(b)

    def powers(exponents: np.ndarray) -> np.ndarray:
        return (2**exponents).astype(working).reshape(-1, *[1] * (-1 - axis))

    # A field starts in one byte, and may end in the next. Whatever else those bytes hold is
    # shifted out, or lies above the field.
    byte, bit = field.starts(count)
    stream = b.cast(packed, np.uint8, working)
    fields: Tensor = b.op("Div", b.op("Gather", stream, byte, axis=axis), powers(bit))
    if np.any(bit + field.bits > 8):
        following = np.minimum(byte + 1, (stored or field.byte_count(count)) - 1)
        rest = b.op("Mul", b.op("Gather", stream, following, axis=axis), powers(8 - bit))
        fields = b.op("Add", fields, rest)
    return _remainder(b, fields, np.array(2**field.bits, working))


def _remainder(b: Builder, x: Tensor, divisor: np.ndarray) -> Tensor:
    if b.opset >= _MOD_OPSET:
        return b.op("Mod", x, divisor)
    return b.op("Sub", x, b.op("Mul", b.op("Div", x, divisor), divisor))
