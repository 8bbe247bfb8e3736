"""Repack a weight's codes in a width that ONNX Runtime has, with nodes that it folds at load."""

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
        zeros = _repacked(b, weight.zeros, 1, blocks, packing)
    else:  # absent zeros would now mean the wider grid's middle
        middles = wide.pack(np.full(wide.period, packing.middle, np.uint8))
        zeros = b.op("Expand", middles, [weight.n, wide.byte_count(blocks)])
    codes = _repacked(b, weight.codes, 2, weight.block_size, packing)
    return replace(weight, codes=codes, zeros=zeros, bits=wide.bits)


def _repacked(b: Builder, packed: Tensor, axis: int, count: int, packing: Packing) -> Tensor:
    """`count` codes along the last axis, which is `axis`, in the common packing."""
    # ONNX Runtime holds every step's result until it has folded them all, so small types matter.
    working = np.dtype(np.uint8 if b.opset >= _BYTE_ARITHMETIC_OPSET else np.int32)
    wide = packing.common

    def powers(exponents: np.ndarray | int) -> np.ndarray:
        return np.asarray(2**exponents).astype(working)

    # A field is the one or two codes that will share a byte. It starts in one byte, and may end
    # in the next. Whatever else those bytes hold is shifted out, or lies above the field.
    field = Packing(packing.bits * wide.period)
    byte, bit = field.starts(wide.byte_count(count))
    stream = b.cast(packed, np.uint8, working)
    fields: Tensor = b.op("Div", b.op("Gather", stream, byte, axis=axis), powers(bit))
    if np.any(bit + field.bits > 8):
        following = np.minimum(byte + 1, packing.byte_count(count) - 1)
        rest = b.op("Mul", b.op("Gather", stream, following, axis=axis), powers(8 - bit))
        fields = b.op("Add", fields, rest)
    fields = _remainder(b, fields, powers(field.bits))
    if wide.shares_bytes:  # move the second code up to its own half of the byte
        second = b.op("Div", fields, powers(packing.bits))
        rise = np.array(wide.top - packing.top, working)
        fields = b.op("Add", fields, b.op("Mul", second, rise))
    return b.cast(fields, working, np.uint8)


def _remainder(b: Builder, x: Tensor, divisor: np.ndarray) -> Tensor:
    if b.opset >= _MOD_OPSET:
        return b.op("Mod", x, divisor)
    return b.op("Sub", x, b.op("Mul", b.op("Div", x, divisor), divisor))
