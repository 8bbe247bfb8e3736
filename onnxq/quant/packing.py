"""How codes of each bit width lie in bytes. Other modules ask here, and test no width.

The kernels read the same layout through custom_ops/common/layout.h. A test holds the two together.
"""

import math
from dataclasses import dataclass

import numpy as np

from onnxq.errors import check_choice

KERNEL_BITS = (2, 3, 4, 5, 6, 8)  # the widths that a model's weights can have
COMMON_BITS = (4, 8)  # those that other runtimes have kernels for


@dataclass(frozen=True)
class Packing:
    """Unsigned codes along the last axis, as one stream without gaps from a byte's lowest bit."""

    bits: int

    def __post_init__(self) -> None:
        check_choice("bits", self.bits, range(1, 9))

    @property
    def top(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    @property
    def shares_bytes(self) -> bool:
        """Whether a code takes less than a byte."""
        return self.bits < 8

    @property
    def period(self) -> int:
        """The fewest codes that fill whole bytes."""
        return 8 // math.gcd(self.bits, 8)

    @property
    def common(self) -> "Packing":
        """The narrowest packing that holds these codes and that other runtimes read."""
        return Packing(next(bits for bits in COMMON_BITS if bits >= self.bits))

    def byte_count(self, codes: int) -> int:
        return -(-codes * self.bits // 8)

    def starts(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The byte that each of the first codes starts in, and the bit of that byte."""
        return np.divmod(np.arange(count) * self.bits, 8)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        if not self.shares_bytes:
            return codes
        packed = np.zeros((*codes.shape[:-1], self.byte_count(codes.shape[-1])), np.uint8)
        stride = self.byte_count(self.period)
        for place, (byte, bit) in enumerate(self._period_starts()):
            part = codes[..., place :: self.period].astype(np.uint8)
            packed[..., byte::stride][..., : part.shape[-1]] |= part << bit
            if bit + self.bits > 8:
                packed[..., byte + 1 :: stride][..., : part.shape[-1]] |= part >> (8 - bit)
        return packed

    def unpack(self, packed: np.ndarray, count: int | None = None) -> np.ndarray:
        """The first `count` codes; by default, all that the bytes hold."""
        if not self.shares_bytes:
            return packed[..., :count]
        codes = np.empty((*packed.shape[:-1], 8 * packed.shape[-1] // self.bits), np.uint8)
        stride = self.byte_count(self.period)
        for place, (byte, bit) in enumerate(self._period_starts()):
            part = codes[..., place :: self.period]
            value = packed[..., byte::stride][..., : part.shape[-1]] >> bit
            if bit + self.bits > 8:
                value |= packed[..., byte + 1 :: stride][..., : part.shape[-1]] << (8 - bit)
            part[...] = value & self.top
        return codes[..., :count]

    def _period_starts(self) -> list[list[int]]:
        return np.transpose(self.starts(self.period)).tolist()
