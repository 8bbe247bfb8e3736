"""The settings of weight quantization."""

from dataclasses import dataclass
from numbers import Real

from onnxq.errors import InputError, check_choice
from onnxq.quant.packing import KERNEL_BITS, Packing

BLOCK_SIZES = (16, 32, 64, 128)
METHODS = ("auto", "search", "rtn", "quick", "gptq")
_USUAL_CLIP_FROM = 95
_FINE_BITS = 8
# For `auto`: the block size of a weight with fewer than so many elements.
_AUTO_BLOCKS = ((512, 16), (4096, 32), (32768, 64))


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 4
    block_size: int | str = 32  # or auto, channel, tensor
    symmetric: bool = False
    method: str = "search"
    clip_percentile: float | None = None
    # The grid also holds the sum of columns 2i and 2i + 1, which some integer kernels add in place.
    bounds_pairs: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.block_size, str) and self.block_size.isdecimal():
            object.__setattr__(self, "block_size", int(self.block_size))
        check_choice("bits", self.bits, KERNEL_BITS)
        check_choice("the block size", self.block_size, (*BLOCK_SIZES, "auto", "channel", "tensor"))
        check_choice("symmetric", self.symmetric, (True, False))
        check_choice("the method", self.method, METHODS)
        clip = self.clip_percentile
        if clip is not None and not (isinstance(clip, Real) and 1 < clip <= 100):
            raise InputError(
                f"the clip percentile is a percentage above 1 and up to 100, such as 99.9; "
                f"got {clip!r}"
            )

    @property
    def caution(self) -> str | None:
        """A warning for settings that are valid, but seldom meant."""
        clip = self.clip_percentile
        if clip is None or clip >= _USUAL_CLIP_FROM:
            return None
        return (
            f"a clip percentile of {clip:g} cuts off the largest {100 - clip:g}% of each block, "
            "which ruins most models. It is the share to keep, such as 99.9"
        )

    @property
    def packing(self) -> Packing:
        return Packing(self.bits)

    @property
    def is_fine(self) -> bool:
        """Whether rounding loses so little that zero points and other refinements buy nothing."""
        return self.bits >= _FINE_BITS

    @property
    def needs_data(self) -> bool:
        """Whether the method chooses codes by calibration."""
        return self.method in ("quick", "gptq")

    def block_length(self, n: int, k: int) -> int:
        """How many values along K share a scale, in a weight of n by k."""
        if self.block_size == "auto":
            return next((size for limit, size in _AUTO_BLOCKS if n * k < limit), BLOCK_SIZES[-1])
        return k if isinstance(self.block_size, str) else self.block_size

    def __str__(self) -> str:
        per = self.block_size in ("channel", "tensor")
        blocks = f"per {self.block_size}" if per else f"block {self.block_size}"
        return f"{self.bits}-bit {'symmetric' if self.symmetric else 'asymmetric'}, {blocks}"
