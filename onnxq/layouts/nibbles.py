"""Eight 4-bit codes to a 32-bit word."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from onnxq.errors import InputError
from onnxq.quant.packing import Packing

# The element that each nibble of a word holds, from the lowest four bits up.
IN_SEQUENCE = (0, 1, 2, 3, 4, 5, 6, 7)
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
NIBBLES = Packing(4)


def pack_nibbles(
    codes: ArrayLike, axis: int = -1, order: Sequence[int] = IN_SEQUENCE
) -> np.ndarray:
    """Pack codes 0..15 along `axis` into int32 words. A short last word is filled with 0."""
    _check_order(order)
    rows = pad_last_axis(np.moveaxis(as_codes(codes), axis, -1), 8)
    nibbles = rows.reshape(*rows.shape[:-1], rows.shape[-1] // 8, 8)[..., list(order)]
    words = pack_bytes(nibbles.reshape(rows.shape)).view("<i4")
    return np.ascontiguousarray(np.moveaxis(words, -1, axis))


def unpack_nibbles(
    words: ArrayLike, axis: int = -1, order: Sequence[int] = IN_SEQUENCE
) -> np.ndarray:
    """The uint8 codes in int32 or uint32 words; `axis` grows eightfold."""
    _check_order(order)
    words = np.asarray(words)
    if words.dtype.kind not in "iu" or words.itemsize != 4 or words.ndim == 0:
        raise InputError(f"packed words must be an array of int32 or uint32; got {words.dtype}")
    rows = np.moveaxis(words, axis, -1).astype("<u4", order="C")
    nibbles = unpack_bytes(rows.view(np.uint8))
    codes = nibbles.reshape(*rows.shape, 8)[..., np.argsort(order)].reshape(nibbles.shape)
    return np.ascontiguousarray(np.moveaxis(codes, -1, axis))


def pack_bytes(codes: np.ndarray) -> np.ndarray:
    """Two codes a byte along the last axis, the even one low."""
    return np.ascontiguousarray(NIBBLES.pack(codes))


def unpack_bytes(packed: np.ndarray) -> np.ndarray:
    return NIBBLES.unpack(packed)


def pad_last_axis(array: np.ndarray, multiple: int) -> np.ndarray:
    missing = -array.shape[-1] % multiple
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def as_codes(values: ArrayLike, what: str = "codes") -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "iu" or values.ndim == 0:
        raise InputError(f"{what} must be an array of integers; got {values.dtype}")
    if values.size and (values.min() < 0 or values.max() > NIBBLES.top):
        raise InputError(f"{what} must lie in 0..15; got {values.min()}..{values.max()}")
    return values.astype(np.uint8, copy=False)


def as_matrix(values: ArrayLike, what: str) -> np.ndarray:
    values = np.asarray(values)
    if values.ndim != 2:
        raise InputError(f"{what} must have two axes; got shape {list(values.shape)}")
    return values


def check_shape(what: str, array: np.ndarray, *shape: int) -> None:
    if array.shape != shape:
        raise InputError(f"{what} must have shape {list(shape)}; got {list(array.shape)}")


def check_multiple(what: str, size: int, multiple: int) -> None:
    if size % multiple:
        raise InputError(f"{what} must be a multiple of {multiple}; got {size}")


def _check_order(order: Sequence[int]) -> None:
    if tuple(sorted(order)) != IN_SEQUENCE:
        raise InputError(f"order must be a permutation of 0..7; got {list(order)}")
