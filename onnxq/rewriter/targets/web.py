"""The `ort` target for a browser, which differs in how a table's rows are looked up.

The WebAssembly build that transformers.js loads has no CPU kernel for GatherBlockQuantized.
"""

from typing import Any

import numpy as np

from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.quant import Packing
from onnxq.rewriter.targets import ort
from onnxq.rewriter.targets.protocol import StoredWeight


def __getattr__(name: str) -> Any:
    return getattr(ort, name)


def lookup(b: Builder, indices: Tensor, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    """Gather the rows' codes, scales and zeros, and dequantize only those."""
    packing, blocks = Packing(weight.bits), -(-weight.k // weight.block_size)
    flat = b.op("Reshape", indices, [-1])

    def rows(table: Tensor, stored: np.dtype, *shape: int) -> Tensor:
        return b.op(
            "Reshape", b.cast(b.op("Gather", table, flat), stored, np.float32), [-1, *shape]
        )

    def levels(table: Tensor, count: int) -> Tensor:
        """The first `count` codes of each row."""
        width = packing.byte_count(count)
        values = rows(table, np.dtype(np.uint8), width, 1)
        if packing.shares_bytes:  # the first of a byte's two codes is in its low half
            high = b.op("Floor", b.op("Mul", values, 1 / 16))
            low = b.op("Sub", values, b.op("Mul", high, 16.0))
            values = b.op("Reshape", b.op("Concat", low, high, axis=2), [-1, 2 * width, 1])
        return b.slice(values, 1, 0, count) if count % packing.period else values

    padded = blocks * weight.block_size
    codes = b.op("Reshape", levels(weight.codes, padded), [-1, blocks, weight.block_size])
    zeros = levels(weight.zeros, blocks) if weight.zeros else float(packing.middle)
    values = b.op(
        "Mul", b.op("Sub", codes, zeros), rows(weight.scales, weight.scale_type, blocks, 1)
    )
    values = b.op("Reshape", values, b.op("Concat", b.op("Shape", indices), [padded], axis=0))
    if padded > weight.k:
        values = b.slice(values, -1, 0, weight.k)
    return b.cast(values, np.float32, dtype)


def dequantize(b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    return lookup(b, b.constant(np.arange(weight.n)), weight, dtype)
