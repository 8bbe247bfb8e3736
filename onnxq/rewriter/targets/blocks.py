"""The block layout of MatMulNBits, which the `ai.onnxq` ops share."""

from dataclasses import replace

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Tensor, Use
from onnxq.graph.edit import Builder
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.quant.format import BLOCK_SIZES
from onnxq.quant.grids import spans_within_float16
from onnxq.rewriter.targets.protocol import StoredWeight, add_initializer

_TOLERATED_PADDING = 1.05


def kernel_block(block_size: int, k: int) -> int:
    """The block size that kernels are given. A longer block becomes several that repeat a scale."""
    if block_size in BLOCK_SIZES:
        return block_size
    for size in reversed(BLOCK_SIZES):
        is_snug = -(-k // size) * size <= _TOLERATED_PADDING * k or size == BLOCK_SIZES[0]
        if is_snug if block_size >= k else block_size % size == 0:
            return size
    raise InputError(f"a block size of {block_size} is not a multiple of {BLOCK_SIZES[0]}")


def _repeated(b: Builder, tensor: Tensor, shape: tuple[int, ...], n: int, width: int) -> Tensor:
    rows, columns = shape
    if columns == 1:
        return b.op("Expand", tensor, [n, width])
    return b.slice(b.op("Tile", tensor, [n // rows, -(-width // columns)]), 1, 0, width)


def store(b: Builder, data: Store, weight: QuantizedWeight, use: Use) -> StoredWeight:
    weight = weight.pack()
    if not spans_within_float16(weight.scales, weight.bits):  # as a checkpoint's may not
        weight = replace(weight, scales=weight.scales.astype(np.float32))
    n, k, packing = weight.n, weight.k, weight.packing
    size = kernel_block(weight.block_size, k)
    blocks = -(-k // size)
    codes, padding = weight.codes, packing.byte_count(blocks * size) - weight.codes.shape[1]
    if padding:
        codes = np.pad(codes, ((0, 0), (0, padding)))

    def add_grid(word: str, grid: np.ndarray, packed: bool) -> Tensor:
        width = packing.byte_count(blocks) if packed else blocks
        if grid.shape[1] == 1 and (len(grid), 1) != (n, width):
            # One value a row stays that small in the file; runtimes expand it as they load.
            if packed:
                grid = packing.pack(np.repeat(grid, min(packing.period, blocks), axis=1))
            return _repeated(b, add_initializer(b, data, word, grid), grid.shape, n, width)
        grid = np.repeat(grid, -(-weight.block_size // size), axis=1)[:, :blocks]
        return add_initializer(b, data, word, packing.pack(grid) if packed else grid)

    return StoredWeight(
        codes=add_initializer(b, data, "codes", codes.reshape(n, blocks, -1)),
        scales=add_grid("scales", weight.scales, packed=False),
        zeros=None if weight.zeros is None else add_grid("zeros", weight.zeros, packed=True),
        n=n,
        k=k,
        bits=weight.bits,
        block_size=size,
        scale_type=weight.scales.dtype,
    )
