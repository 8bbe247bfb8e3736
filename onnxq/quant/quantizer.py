"""Quantize a whole weight, in cache-sized chunks spread over threads."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from onnxq.errors import InputError, check_choice, warn
from onnxq.quant import grids
from onnxq.quant.format import BLOCK_SIZES, WeightFormat
from onnxq.quant.weight import QuantizedWeight, row_chunks
from onnxq.threads import in_parallel

# Large enough that threads seldom wait for the interpreter lock, and small enough to stay in cache.
_CHUNK_ELEMENTS = 1 << 18


class NotFinite(InputError):
    """The values hold NaN or infinity."""


class _NeedsFloat32(Exception):
    """Some block's scale is outside the range of float16."""


def quantize(
    array: ArrayLike,
    *,
    bits: int = 4,
    block_size: int | str = 32,
    symmetric: bool = False,
    method: str = "search",
    clip_percentile: float | None = None,
    packed: bool = True,
    axis: int = 0,
) -> QuantizedWeight:
    """Quantize an array, with blocks along `axis`: by default the K of a MatMul's [K, N] weight."""
    check_choice("the method", method, ("search", "rtn"))
    format = WeightFormat(bits, block_size, symmetric, method, clip_percentile)
    if format.caution:
        warn(format.caution)
    try:
        values = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:  # ragged lists, or torch's objections
        raise InputError(f"'array' cannot be read as an array: {error}") from error
    if values.size == 0 or values.ndim == 0 or not np.can_cast(values.dtype, np.longdouble):
        raise InputError(f"cannot quantize an array of {values.dtype} with shape {values.shape}")
    check_choice("the axis", axis, range(-values.ndim, values.ndim))
    rows = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    weight = quantize_rows(rows, format, packed=packed, name="the array")
    return replace(weight, shape=values.shape, axis=axis)


def quantize_rows(
    rows: np.ndarray,
    format: WeightFormat,
    *,
    packed: bool = True,
    name: str = "the weight",
    costs: np.ndarray | None = None,
) -> QuantizedWeight:
    """Quantize an [N, K] matrix of any float type. Every method but `rtn` acts as `search`.

    `costs` [K], all positive, says how much each column's squared error counts.
    """
    attempt = partial(_quantize, rows, format, packed and format.packing.shares_bytes, name, costs)
    try:
        return attempt(np.dtype(np.float16))
    except _NeedsFloat32:
        return attempt(np.dtype(np.float32))


def scale_type(rows: np.ndarray, format: WeightFormat) -> np.dtype:
    """The type that `quantize_rows` stores the scales in, found more quickly."""
    return quantize_rows(rows, replace(format, method="rtn")).scales.dtype


def scale_types(
    rows: np.ndarray, formats: Collection[WeightFormat]
) -> dict[WeightFormat, np.dtype]:
    """The same for many formats. Those of plain blocks share one reading of the weight."""
    n, k = rows.shape
    plain = [f for f in formats if f.block_size in BLOCK_SIZES and f.clip_percentile is None]
    types = {f: np.dtype(np.float16) if f in plain else scale_type(rows, f) for f in formats}
    for chunk in row_chunks(n, k) if plain else ():
        values = _as_float32(rows[chunk].T)
        padded = np.pad(values, ((0, -k % BLOCK_SIZES[-1]), (0, 0)))  # every range holds 0 anyway
        shortest = padded.reshape(-1, BLOCK_SIZES[0], padded.shape[1]).swapaxes(0, 1)
        lows, highs = grids.block_range(shortest, None)
        for format in plain:
            shape = (-1, format.block_length(n, k) // BLOCK_SIZES[0], lows.shape[1])
            low, high = lows.reshape(shape).min(axis=1), highs.reshape(shape).max(axis=1)
            if not grids.fits_float16(grids.nearest_scale(low, high, format), format.bits):
                types[format] = np.dtype(np.float32)
    return types


def _quantize(
    rows: np.ndarray,
    format: WeightFormat,
    packed: bool,
    name: str,
    costs: np.ndarray | None,
    dtype: np.dtype,
) -> QuantizedWeight:
    n, k = rows.shape
    length = format.block_length(n, k)
    chunks = list(row_chunks(n, k, _CHUNK_ELEMENTS))
    shared = (
        _tensor_grid(rows, chunks, format, name, dtype) if format.block_size == "tensor" else None
    )
    codes = np.empty((n, format.packing.byte_count(k) if packed else k), np.uint8)
    scales = np.empty((n, -(-k // length)), dtype)
    zeros = np.empty(scales.shape, np.uint8)
    largest = float(np.finfo(np.float16 if rows.dtype == np.float16 else np.float32).max)

    def quantize_chunk(chunk: slice) -> np.ndarray:
        count = chunk.stop - chunk.start
        chunk_codes = np.empty((count, k), np.uint8)
        sums = np.zeros(2)
        for columns, blocks in _block_runs(rows[chunk], length):
            if shared:
                scale, zero = (np.repeat(part, count) for part in shared)
            else:
                low, high = _finite_range(blocks, format, name)
                own = None if costs is None else _block_costs(costs[columns], len(blocks), count)
                whole = partial(_whole, blocks)
                scale, zero = _grid(whole, len(blocks), low, high, format, dtype, own)
            run_codes, *run_sums = grids.round_to_grid(blocks, scale, zero, format.bits, largest)
            sums += run_sums
            # From [position in block, block, row] back to [row, column].
            by_row = run_codes.reshape(len(blocks), -1, count).T
            chunk_codes[:, columns] = by_row.reshape(count, -1)
            run = slice(columns.start // length, -(-columns.stop // length))
            scales[chunk, run] = scale.reshape(-1, count).T
            zeros[chunk, run] = zero.reshape(-1, count).T
        codes[chunk] = format.packing.pack(chunk_codes) if packed else chunk_codes
        return sums

    error, norm = np.sum(in_parallel(quantize_chunk, chunks), axis=0)
    kept = slice(1 if shared else None)
    return QuantizedWeight(
        codes=codes,
        scales=scales[kept],
        zeros=None if format.symmetric else zeros[kept],
        bits=format.bits,
        block_size=length,
        k=k,
        packed=packed,
        squared_error=float(error),
        squared_norm=float(norm),
    )


def _block_runs(rows: np.ndarray, length: int) -> Iterator[tuple[slice, np.ndarray]]:
    """The full blocks, then the short last ones: their columns, and values [length, blocks]."""
    count, k = rows.shape
    full = k - k % length
    for columns, size in ((slice(0, full), length), (slice(full, k), k - full)):
        if columns.start < columns.stop:
            blocks = rows[:, columns].reshape(count, -1, size).T
            yield columns, _as_float32(blocks).reshape(size, -1)


def _block_costs(costs: np.ndarray, length: int, rows: int) -> np.ndarray:
    """In the layout of `_block_runs`, and with each block's least as 1."""
    blocks = costs.reshape(-1, length).T
    return np.repeat((blocks / blocks.min(axis=0)).astype(np.float32), rows, axis=1)


def _as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # becomes infinity, which is refused
        return np.ascontiguousarray(values, np.float32)


def _finite_range(
    blocks: np.ndarray, format: WeightFormat, name: str
) -> tuple[np.ndarray, np.ndarray]:
    if not np.isfinite(blocks).all():
        raise NotFinite(f"{name} holds NaN or infinity")
    if format.bounds_pairs:
        blocks = np.concatenate([blocks, blocks[:-1:2].astype(np.float64) + blocks[1::2]])
    return grids.block_range(blocks, format.clip_percentile)


def _whole(blocks: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
    return [function(blocks)]


def _grid(
    map_pieces: grids.MapPieces,
    length: int,
    low: np.ndarray,
    high: np.ndarray,
    format: WeightFormat,
    dtype: np.dtype,
    costs: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    nearest = grids.nearest_scale(low, high, format)
    if dtype == np.float16 and not grids.fits_float16(nearest, format.bits):
        raise _NeedsFloat32
    scales, zeros = grids.choose_grid(map_pieces, length, low, high, format, costs)
    return grids.stored_scales(scales, dtype), zeros


def _tensor_grid(
    rows: np.ndarray, chunks: list[slice], format: WeightFormat, name: str, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    def map_pieces(function: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        return in_parallel(lambda chunk: function(_as_float32(rows[chunk]).reshape(-1, 1)), chunks)

    def extremes(piece: np.ndarray) -> np.ndarray:
        return np.stack(_finite_range(piece, format, name))

    if format.clip_percentile is None:
        lows, highs = np.stack(map_pieces(extremes), axis=1)
        low, high = lows.min(axis=0), highs.max(axis=0)
    else:  # a percentile needs all the values at once
        low, high = extremes(_as_float32(rows).reshape(-1, 1))
    return _grid(map_pieces, rows.size, low, high, format, dtype)
