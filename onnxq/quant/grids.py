"""Choose the scale and zero of each block, and round to them.

Blocks are the columns of an array [length, blocks], so that numpy's inner loops run over many
blocks rather than along one short one.
"""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from onnxq.quant.format import WeightFormat
from onnxq.quant.packing import Packing

# Candidate grids, as how many steps a block's range spans beyond what round-to-nearest gives it.
_EXTRA_STEPS = (-0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1.0, 1.5)
# The range of a long block holds rarer outliers, so clipping more of it can pay.
_LONG_BLOCK = 64
_LONG_BLOCK_EXTRA_STEPS = (2.0, 3.0, 4.5, 7.0, 11.0, 18.0, 30.0)
_FLOAT16_MAX = 65504.0

# Applies a function to the blocks' values, some rows at a time, and returns the results.
MapPieces = Callable[[Callable[[np.ndarray], np.ndarray]], list[np.ndarray]]


def block_range(blocks: np.ndarray, clip: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Each block's lowest and highest value, or those of its central percentage; widened to 0."""
    if clip is None:
        low, high = blocks.min(axis=0), blocks.max(axis=0)
    else:
        low, high = np.percentile(blocks, [50 - clip / 2, 50 + clip / 2], axis=0)
    return np.minimum(low, 0).astype(np.float64), np.maximum(high, 0).astype(np.float64)


def nearest_scale(low: np.ndarray, high: np.ndarray, format: WeightFormat) -> np.ndarray:
    """The scale of round-to-nearest; 0 for a block of zeros."""
    if format.symmetric:
        return np.maximum(-low, high) / (format.packing.middle - 1)
    return (high - low) / format.packing.top


def fits_float16(scales: np.ndarray, bits: int) -> bool:
    """Whether float16 holds every scale well enough to move no code by over half a step."""
    smallest = 2.0 ** (bits - 24)
    return spans_within_float16(scales, bits) and bool(np.all((scales == 0) | (scales >= smallest)))


def spans_within_float16(scales: np.ndarray, bits: int) -> bool:
    """Whether any (code − zero) × scale is finite in float16, as CUDA kernels compute it."""
    return float(np.abs(scales).max()) * Packing(bits).top <= _FLOAT16_MAX


def choose_grid(
    map_pieces: MapPieces,
    length: int,
    low: np.ndarray,
    high: np.ndarray,
    format: WeightFormat,
    costs: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The scales (float64, positive, or 0 for a block of zeros) and zeros of the blocks.

    `costs` weighs each value's squared error, by 1 or more.
    """
    scale = nearest_scale(low, high, format)
    unit = np.where(scale > 0, np.maximum(scale, np.finfo(np.float32).tiny), 1.0)
    # From here on, everything is measured in those steps, where no square can overflow.
    low, high = low / unit, high / unit
    candidates = list(_candidates(length, low, high, format))
    if len(candidates) == 1:
        return unit * (scale > 0), candidates[0][1]

    top = format.packing.top

    def sums_of(piece: np.ndarray) -> np.ndarray:
        sums = np.empty((2, len(candidates), len(unit)))
        values = piece / unit.astype(np.float32)
        if format.clip_percentile is not None:
            reach = np.maximum(-low, high)
            limits = (-reach, reach) if format.symmetric else (low, high)
            np.clip(values, *limits, out=values, casting="unsafe")
        levels = np.empty_like(values)
        for index, (stretch, zero) in enumerate(candidates):
            np.multiply(values, stretch, out=levels)
            np.rint(levels, out=levels)
            np.maximum(levels, -zero, out=levels)
            np.minimum(levels, top - zero, out=levels)
            weighed = levels if costs is None else levels * costs
            sums[0, index] = _column_dots(values, weighed)
            sums[1, index] = _column_dots(levels, weighed)
        return sums

    cross, square = reduce(np.add, map_pieces(sums_of))
    # Least squares gives each candidate the scale cross / square, and takes cross² / square off
    # the error.
    refit = cross / np.maximum(square, 1.0)
    best = np.argmax(cross * refit, axis=0)[None]
    zeros = np.stack([zero for _, zero in candidates])
    return unit * np.take_along_axis(refit, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]


def _column_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # Float32 is too coarse to rank the candidates of a long block.
    return np.einsum("ij,ij->j", a, b, dtype=np.float32 if len(a) <= 128 else np.float64)


def _candidates(
    length: int, low: np.ndarray, high: np.ndarray, format: WeightFormat
) -> Iterator[tuple[float, np.ndarray]]:
    """Each grid to try, as the factor from round-to-nearest's steps to its own, and its zeros."""
    top = format.packing.top
    middle = np.full(len(low), format.packing.middle, np.float32)
    yield 1.0, middle if format.symmetric else np.clip(np.rint(-low), 0, top).astype(np.float32)
    if format.method == "rtn" or format.bounds_pairs:
        return
    steps = top // 2 if format.symmetric else top
    for extra in _EXTRA_STEPS + (_LONG_BLOCK_EXTRA_STEPS if length >= _LONG_BLOCK else ()):
        stretch = 1 + extra / steps
        if format.symmetric:
            yield stretch, middle
        else:
            centred = np.rint(top / 2 - (low + high) * (stretch / 2))
            yield stretch, np.clip(centred, 0, top).astype(np.float32)


def stored_scales(scales: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Scales in their stored type, all strictly positive, as TensorRT requires."""
    limits = np.finfo(dtype)
    floor = float(limits.smallest_subnormal if dtype == np.float16 else limits.tiny)
    # A block of zeros is exact at any scale.
    unused = float(np.finfo(np.float16).tiny)
    return np.where(scales > 0, np.clip(scales, floor, float(limits.max)), unused).astype(dtype)


def round_to_grid(
    blocks: np.ndarray, scales: np.ndarray, zeros: np.ndarray, bits: int, largest: float = np.inf
) -> tuple[np.ndarray, float, float]:
    """The nearest codes, with the sum of squared errors and of squared values.

    A grid may reach a little past its block's range. No code stands for more than `largest`.
    """
    top = Packing(bits).top
    reach = np.minimum(np.floor(largest / scales.astype(np.float64)), top).astype(np.float32)
    lowest, highest = np.maximum(-zeros, -reach), np.minimum(top - zeros, reach)
    with np.errstate(over="ignore"):  # a clipped outlier may be any number of steps away
        steps = np.clip(blocks / scales.astype(np.float32), -1e15, 1e15)
    levels = np.clip(np.rint(steps), lowest, highest)
    squares = scales.astype(np.float64) ** 2
    norm = float((_column_dots(steps, steps) * squares).sum())
    steps -= levels
    error = float((_column_dots(steps, steps) * squares).sum())
    return (levels + zeros).astype(np.uint8), error, norm
