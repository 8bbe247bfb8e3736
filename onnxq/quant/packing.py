"""How codes of each bit width lie in bytes. Other modules ask here, and test no width."""

from dataclasses import dataclass

import numpy as np

from onnxq.errors import check_choice

KERNEL_BITS = (4, 8)  # the widths that a model's weights can have


@dataclass(frozen=True)
class Packing:
    """Unsigned codes along the last axis, the first in a byte's lowest bits."""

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
        """Whether two codes go in a byte. Wider ones take a byte each."""
        return self.bits <= 4

    @property
    def codes_a_byte(self) -> int:
        return 2 if self.shares_bytes else 1

    def byte_count(self, codes: int) -> int:
        return -(-codes // self.codes_a_byte)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        if not self.shares_bytes:
            return codes
        packed = codes[..., 0::2].astype(np.uint8)
        odd = codes[..., 1::2].astype(np.uint8)
        packed[..., : odd.shape[-1]] |= odd << 4
        return packed

    def unpack(self, packed: np.ndarray, count: int | None = None) -> np.ndarray:
        """The first `count` codes; by default, all that the bytes hold."""
        if not self.shares_bytes:
            return packed[..., :count]
        codes = np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8)
        codes[..., 0::2] = packed & 15
        codes[..., 1::2] = packed >> 4
        return codes[..., :count]
