"""The quantized-weight type."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxq.errors import InputError
from onnxq.quant.packing import Packing

_CHUNK_ELEMENTS = 1 << 20


def row_chunks(n: int, k: int, elements: int = _CHUNK_ELEMENTS) -> Iterator[slice]:
    """Runs of rows that are small enough to work on at once."""
    step = max(1, elements // max(k, 1))
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """N rows of K values, each (code − zero) × scale, with a scale and zero for each block.

    `codes` is uint8 [N, K], or [N, ceil(K × bits / 8)] when `packed`. `scales` and `zeros` are
    [N, G], or [1, 1] for a whole tensor. Zeros are one a byte; None means 2^(bits − 1), a symmetric
    grid.
    """

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None
    bits: int
    block_size: int
    k: int
    packed: bool = False
    shape: tuple[int, ...] | None = None  # of the original array, if that was not [N, K]
    axis: int = -1  # the original array's K axis
    squared_error: float | None = None  # summed over the original values, where it was measured
    squared_norm: float | None = None

    def __post_init__(self) -> None:
        arrays = {"codes": self.codes, "scales": self.scales}
        if self.zeros is not None:
            arrays["zeros"] = self.zeros
        for name, value in arrays.items():
            if not isinstance(value, np.ndarray):
                raise InputError(f"'{name}' must be a NumPy array; got {type(value).__name__}")
        width = self.packing.byte_count(self.k) if self.packed else self.k
        if not self.packing.shares_bytes and self.packed:
            raise InputError(f"codes of {self.bits} bits fill their bytes, and cannot be packed")
        if self.codes.ndim != 2 or self.codes.shape[1] != width or self.codes.dtype != np.uint8:
            storage = "packed" if self.packed else "unpacked"
            raise InputError(f"{storage} codes must be uint8 [N, {width}]; got {self.codes.shape}")
        if self.scales.shape not in ((self.n, -(-self.k // self.block_size)), (1, 1)):
            raise InputError(f"scales of shape {self.scales.shape} do not match the blocks")
        if self.zeros is not None and self.zeros.shape != self.scales.shape:
            raise InputError("zeros and scales differ in shape")

    @property
    def n(self) -> int:
        return len(self.codes)

    @property
    def packing(self) -> Packing:
        return Packing(self.bits)

    @property
    def symmetric(self) -> bool:
        return self.zeros is None

    @property
    def nbytes(self) -> int:
        zeros = 0 if self.zeros is None else self.zeros.size
        zero_bytes = self.packing.byte_count(zeros) if self.packed else zeros
        return self.codes.nbytes + self.scales.nbytes + zero_bytes

    def unpacked_codes(self, rows: slice = slice(None)) -> np.ndarray:
        return self.packing.unpack(self.codes[rows], self.k) if self.packed else self.codes[rows]

    def pack(self) -> QuantizedWeight:
        """The same weight with no gaps between its codes."""
        if self.packed or not self.packing.shares_bytes:
            return self
        if (largest := self.codes.max(initial=0)) > self.packing.top:
            raise InputError(f"the code {largest} does not fit in {self.bits} bits")
        return replace(self, codes=self.packing.pack(self.codes), packed=True)

    def unpack(self) -> QuantizedWeight:
        return replace(self, codes=self.unpacked_codes(), packed=False)

    def widened(self) -> QuantizedWeight:
        """The same values in 4 or 8 bits, which other runtimes read."""
        wide = self.packing.common
        if wide == self.packing:
            return self
        rise = wide.middle - self.packing.middle if self.symmetric else 0
        return replace(self, codes=self.unpacked_codes() + rise, bits=wide.bits, packed=False)

    def row_grids(self, rows: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Scales and zeros as [rows, G], also where they are shared or implied."""
        full = (self.n, -(-self.k // self.block_size))
        zeros = np.uint8(self.packing.middle) if self.zeros is None else self.zeros
        return np.broadcast_to(self.scales, full)[rows], np.broadcast_to(zeros, full)[rows]

    def dequantize_rows(self, rows: slice = slice(None)) -> np.ndarray:
        """Float32 values as [rows, K]."""
        scales, zeros = (
            np.repeat(grid.astype(np.float32), self.block_size, axis=1)[:, : self.k]
            for grid in self.row_grids(rows)
        )
        return (self.unpacked_codes(rows) - zeros) * scales

    def dequantize(self) -> np.ndarray:
        """Float32 values in the original array's shape."""
        values = np.empty((self.n, self.k), np.float32)
        for rows in row_chunks(self.n, self.k):
            values[rows] = self.dequantize_rows(rows)
        if self.shape is None:
            return values
        others = np.delete(self.shape, self.axis)
        return np.moveaxis(values.reshape(*others, self.k), -1, self.axis)

    def statistics(self) -> dict[str, Any]:
        """Size and error. The compression ratio is against float32."""
        count = self.n * self.k
        error, norm = self.squared_error, self.squared_norm
        return {
            "blocks": self.scales.size,
            "bytes": self.nbytes,
            "bits_per_weight": 8 * self.nbytes / count,
            "compression_ratio": 4 * count / self.nbytes,
            "mean_scale": float(np.abs(self.scales).mean(dtype=np.float64)),
            "rms_error": None if error is None else (error / count) ** 0.5,
            "relative_error": None if error is None else (error / (norm or 1.0)) ** 0.5,
        }


def stack_rows(
    parts: Sequence[QuantizedWeight], order: np.ndarray | None = None
) -> QuantizedWeight:
    """One weight from several of the same format. Its row i is row order[i] of them all."""
    if len(parts) == 1 and order is None:
        return parts[0]
    if len(parts) == 1 and len(parts[0].scales) == 1:  # one scale for the whole tensor
        return replace(parts[0], codes=parts[0].codes[order])

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(arrays)
        return joined if order is None else joined[order]

    first = parts[0].pack()
    grids = [part.row_grids() for part in parts]
    return QuantizedWeight(
        codes=join([part.pack().codes for part in parts]),
        scales=join([scales for scales, _ in grids]),
        zeros=None if all(part.symmetric for part in parts) else join([z for _, z in grids]),
        bits=first.bits,
        block_size=first.block_size,
        k=first.k,
        packed=first.packed,
    )
