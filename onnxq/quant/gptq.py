"""GPTQ: round one input channel at a time, and let the channels still to come make up for it.

With H = XᵀX, a row of errors e costs eᵀHe. Factor H = U·D·Uᵀ, U unit upper triangular, and that is
the sum over j of D[j]·(e[j] + U[:j, j]·e[:j])². So channel j is rounded towards the target
w[j] + U[:j, j]·e[:j], and its miss costs D[j] times its square. This form needs no inverse of H.

Strong channels go first, but a block's channels stay together, so the result needs no `g_idx`.
It also lets each block try several grids on the values that it is really asked to round.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from onnxq.quant import grids
from onnxq.quant.format import WeightFormat
from onnxq.quant.quantizer import quantize_rows
from onnxq.quant.weight import QuantizedWeight

# The grids that a block tries at 4 bits, as the share of its range that they span.
_SPANS = np.linspace(1.06, 0.81, 20)
_FINE_SPANS = np.array([1.01, 1.0])
_LONG_BLOCK_SPANS = np.linspace(1.04, 0.68, 20)
_MOST_GROWTH = 1.5  # of a block's range
_TILE = 32  # channels rounded between two matrix products, where grids are fixed
_ROWS_AT_ONCE, _QUICK_ROWS_AT_ONCE = 1024, 4096


@dataclass(frozen=True)
class Factors:
    """A Hessian's U and D, in the order in which channels are rounded."""

    order: np.ndarray
    feedback: np.ndarray  # Uᵀ: row j weighs the errors made before channel j
    costs: np.ndarray  # D

    @staticmethod
    def independent(costs: np.ndarray) -> Factors:
        """For a weight that is rounded with no feedback, as if its Hessian were diagonal."""
        return Factors(np.arange(len(costs)), np.empty((0, 0)), costs)

    def scaled(self, channel_scales: np.ndarray) -> Factors:
        """The factors for a weight whose columns are multiplied by these, and inputs divided."""
        scales = channel_scales[self.order]
        feedback = self.feedback * scales[:, None]
        feedback /= scales
        return Factors(self.order, feedback, self.costs / scales**2)


def searched_block(format: WeightFormat, n: int, k: int) -> int | None:
    """The length of the blocks whose grids GPTQ chooses; None if they are fixed beforehand."""
    if format.block_size in ("channel", "tensor") or format.clip_percentile is not None:
        return None
    return format.block_length(n, k)


def factorize(hessian: np.ndarray, block: int | None, damping: float = 0.01) -> Factors:
    """Order and factor a Hessian, which may be singular and have dead channels."""
    energy = np.diag(hessian).astype(np.float64)
    typical = np.median(energy[energy > 0]) if energy.any() else 1.0
    order = _order(energy + 0.1 * typical, block or 1)
    backwards = order[::-1]
    # Each channel is damped by its own energy, because a few outliers would swamp the mean.
    # Scaling by that too lets float32 factor a matrix whose entries span many magnitudes.
    size = np.sqrt(energy[backwards] + 0.1 * typical)
    while True:  # in place throughout, since a wide layer's Hessian takes a gigabyte
        unit = hessian[np.ix_(backwards, backwards)].astype(np.float32, copy=False)
        unit /= size.astype(np.float32)
        unit /= size.astype(np.float32)[:, None]
        unit[np.diag_indices_from(unit)] += damping
        try:
            lower = linalg.cholesky(unit.T, lower=True, overwrite_a=True)
            break
        except linalg.LinAlgError:
            damping = max(10 * damping, 1e-4)
    lower *= (size / size.mean()).astype(np.float32)[:, None]
    pivots = np.diag(lower).copy()
    lower /= pivots
    feedback = np.ascontiguousarray(lower[::-1, ::-1].T)
    return Factors(order, feedback, np.square(pivots[::-1]))


def _order(energy: np.ndarray, block: int) -> np.ndarray:
    """Blocks by falling energy, and the channels within each likewise.

    A block's energy is the geometric mean, as one strong channel should not bring weak ones early.
    """
    blocks = np.arange(len(energy)) // block
    means = np.bincount(blocks, np.log(energy)) / np.bincount(blocks)
    return np.lexsort((-energy, blocks, -means[blocks]))


def gptq(
    rows: np.ndarray,
    factors: Factors,
    format: WeightFormat,
    scale_type: np.dtype,
    *,
    quick: bool = False,
) -> QuantizedWeight:
    """Quantize a finite [N, K] weight. `factors` must come from its `searched_block`.

    With `quick`, each block takes the grid that spans it, and tries no other.
    """
    n, k = rows.shape
    length = format.block_length(n, k)
    fixed = None if searched_block(format, n, k) else quantize_rows(rows, format)
    codes = np.empty((n, k), np.uint8)
    scales = np.empty((n, -(-k // length)), scale_type)
    zeros = np.empty(scales.shape, np.uint8)
    blocks = factors.order // length
    starts = range(0, k, _TILE) if fixed else np.flatnonzero(np.diff(blocks, prepend=-1))
    tiles = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], k], strict=True)]

    squared_error = squared_norm = 0.0
    rows_at_once = _QUICK_ROWS_AT_ONCE if quick else _ROWS_AT_ONCE
    for first in range(0, n, rows_at_once):
        chunk = slice(first, first + rows_at_once)
        weights = np.ascontiguousarray(rows[chunk].T[factors.order], np.float32)
        errors, chunk_codes = np.empty_like(weights), np.empty(weights.shape, np.uint8)
        every = np.arange(weights.shape[1])
        for tile in tiles:
            pull = factors.feedback[tile, : tile.start] @ errors[: tile.start]
            feedback = factors.feedback[tile, tile]
            if fixed:
                scale, zero = (part.T[blocks[tile], None] for part in fixed.row_grids(chunk))
            else:
                # Where the block's values would settle if they were not rounded at all.
                ideal = weights[tile] + np.linalg.inv(feedback) @ pull
                # Or weak channels could grow without bound to make up for a far stronger one.
                reach = _MOST_GROWTH * np.abs(weights[tile]).max(axis=0)
                spans = np.ones(1) if quick else _spans(format, len(ideal))
                scale, zero = _candidate_grids(ideal.clip(-reach, reach), spans, format, scale_type)
            levels, misses, cost = _round_tile(
                weights[tile], pull, feedback, factors.costs[tile], scale, zero, format.packing.top
            )
            # Each row's best grid. With only one, a slice is far quicker than indexing.
            best: Any = np.s_[:, 0] if len(cost) == 1 else np.s_[:, cost.argmin(axis=0), every]
            errors[tile] = misses[best]
            chunk_codes[factors.order[tile]] = levels[best] + zero[best]
            if not fixed:
                scales[chunk, blocks[tile.start]] = scale[best][0]
                zeros[chunk, blocks[tile.start]] = zero[best][0]
        codes[chunk] = chunk_codes.T
        squared_error += np.einsum("ij,ij->", errors, errors, dtype=np.float64)
        squared_norm += np.einsum("ij,ij->", weights, weights, dtype=np.float64)

    return QuantizedWeight(
        codes=codes,
        scales=fixed.scales if fixed else scales,
        zeros=fixed.zeros if fixed else None if format.symmetric else zeros,
        bits=format.bits,
        block_size=length,
        k=k,
        squared_error=float(squared_error),
        squared_norm=float(squared_norm),
    ).pack()


def _spans(format: WeightFormat, length: int) -> np.ndarray:
    if format.is_fine:
        return _FINE_SPANS
    # The coarser the grid, the more clipping can gain.
    spans = _LONG_BLOCK_SPANS if length > 32 else _SPANS
    return 1 + (spans - 1) * (15 / format.packing.top) ** 0.5


def _candidate_grids(
    block: np.ndarray, spans: np.ndarray, format: WeightFormat, scale_type: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zeros [1, candidates, N] for a block [length, N]."""
    low, high = grids.block_range(block, None)
    step = _range_steps(low, high, format)
    scales = grids.stored_scales(spans[:, None] * step, scale_type).astype(np.float32)
    if format.symmetric:
        zeros = np.full(scales.shape, format.packing.middle)
    else:
        top = format.packing.top
        zeros = np.clip(np.rint((top - (low + high) / scales) / 2), 0, top)
    return scales[None], zeros.astype(np.float32)[None]


def _round_tile(
    weights: np.ndarray,
    pull: np.ndarray,
    feedback: np.ndarray,
    costs: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    top: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Round consecutive channels on every candidate grid at once.

    Returns levels and errors [channels, candidates, N], and each candidate's cost.
    """
    shape = (len(weights), *scales.shape[1:])
    scales, zeros = scales.astype(np.float32), zeros.astype(np.float32)
    scales, lowest, highest = (
        np.broadcast_to(part, shape) for part in (scales, -zeros, top - zeros)
    )
    levels, errors, misses = np.empty((3, *shape), np.float32)
    flat_errors, targets = errors.reshape(len(weights), -1), weights + pull
    for j, level in enumerate(levels):
        target = (feedback[j, :j] @ flat_errors[:j]).reshape(level.shape)
        target += targets[j]
        np.rint(target / scales[j], out=level)
        np.minimum(np.maximum(level, lowest[j], out=level), highest[j], out=level)
        rounded = level * scales[j]
        np.subtract(weights[j], rounded, out=errors[j])
        np.subtract(target, rounded, out=misses[j])
    return levels, errors, np.tensordot(costs, np.square(misses, out=misses), 1)


def channel_scales(rows: np.ndarray, factors: Factors, *, whole_rows: bool = False) -> np.ndarray:
    """Factors for the weight's columns that even out what their rounding costs, as in AWQ.

    A column that is scaled up is rounded more finely, but widens the grid of its blocks. The
    fourth root of cost over variance is the best trade if a grid follows its block's spread, as
    one for `whole_rows` does. A short block's follows its extremes, so a lower power does better.

    No factor is under 1. The input is divided by them, so it never grows, and cannot overflow.
    """
    squares = np.square(rows, dtype=np.float64)
    variance = (squares / np.maximum(squares.mean(axis=1, keepdims=True), 1e-60)).mean(axis=0)
    costs = np.empty_like(variance)
    costs[factors.order] = factors.costs
    scales = (costs / (variance + 0.01)) ** (0.25 if whole_rows else 0.15)
    scales = np.clip(scales / np.median(scales), 1 / 4, 16)
    return (scales / scales.min()).astype(np.float32)


def row_sample(rows: np.ndarray, count: int) -> np.ndarray:
    """At least `count` rows if there are so many, evenly spread."""
    return np.ascontiguousarray(rows[:: max(len(rows) // count, 1)], np.float32)


def expected_cost(rows: np.ndarray, factors: Factors, format: WeightFormat) -> float:
    """About what GPTQ's rounding will cost, up to a factor that is the same for every format."""
    n, k = rows.shape
    starts = np.arange(0, k, format.block_length(n, k))
    sample = row_sample(rows, 256).astype(np.float64)
    low = np.minimum(np.minimum.reduceat(sample, starts, axis=1), 0)
    high = np.maximum(np.maximum.reduceat(sample, starts, axis=1), 0)
    costs = np.empty(k)
    costs[factors.order] = factors.costs
    steps = _range_steps(low, high, format)
    return float(np.square(steps).mean(axis=0) @ np.add.reduceat(costs, starts)) * n


def _range_steps(low: np.ndarray, high: np.ndarray, format: WeightFormat) -> np.ndarray:
    """The finest steps whose grids reach both ends of each block."""
    top, middle = format.packing.top, format.packing.middle
    if format.symmetric:
        return np.maximum(-low / middle, high / (top - middle))
    return (high - low) / top
