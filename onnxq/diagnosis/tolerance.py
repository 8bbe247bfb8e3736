"""What it means for a kernel's values to be close enough."""

from dataclasses import dataclass

import numpy as np

# Of a dot product's natural size. It allows any order of summing in float32, and no more.
SUMMING_ERROR = 1e-5
SMALLEST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class Comparison:
    what: str
    got: np.ndarray
    expected: np.ndarray
    allowed: np.ndarray | float = 0.0

    def fault(self) -> str | None:
        """A value must be finite exactly where the expected one is, and then within `allowed`."""
        finite = np.isfinite(self.got)
        close = finite & (np.abs(self.got - self.expected) <= self.allowed)
        wrong = np.where(np.isfinite(self.expected), ~close, finite)
        if not wrong.any():
            return None
        first = tuple(int(i) for i in np.argwhere(wrong)[0])
        return (
            f"{wrong.sum()} of {wrong.size} {self.what} are wrong; "
            f"at {list(first)} it gave {self.got[first]:.8g}, not {self.expected[first]:.8g}"
        )
