"""The fixed 8-bit grid of an activation that an integer Conv reads or makes."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class StaticGrid:
    """A value in channel c has the code `round(value × factors[c] / step) + zero`."""

    step: np.float32
    zero: np.uint8 | np.int8  # its type is the codes'
    factors: np.ndarray

    @staticmethod
    def spanning(low: float, high: float, factors: np.ndarray, is_signed: bool) -> "StaticGrid":
        """A signed grid is symmetric. The range holds 0, and is of the values times `factors`."""
        step = np.float32(max(high, -low) / 127 if is_signed else (high - low) / 255)
        if not step > 0:  # a tensor of zeros, which any grid holds
            step = np.float32(factors.min() / 255)
        return StaticGrid(step, np.int8(0) if is_signed else np.uint8(round(-low / step)), factors)

    def round(self, x: np.ndarray) -> np.ndarray:
        """What is left of [items, channels, ...] on the grid."""
        steps = (self.step / self.factors).astype(np.float32).reshape(-1, *[1] * (x.ndim - 2))
        limits, levels = np.iinfo(self.zero.dtype), x / steps
        np.rint(levels, out=levels)
        np.clip(levels, limits.min - int(self.zero), limits.max - int(self.zero), out=levels)
        levels *= steps
        return levels.astype(x.dtype, copy=False)
