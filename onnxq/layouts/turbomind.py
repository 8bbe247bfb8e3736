"""The six weight operations of LMDeploy's TurboMind, on int32 or uint32 words in AWQ order."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxq.errors import InputError
from onnxq.layouts.nibbles import (
    AWQ_ORDER,
    as_matrix,
    check_multiple,
    check_shape,
    pack_nibbles,
    unpack_nibbles,
)

# A code OR-ed into the mantissa of this number is added to it exactly.
_MANTISSA_BIAS = {np.dtype(np.float16): 64, np.dtype(ml_dtypes.bfloat16): 128}

# The fragment layout only moves the digits of k and n. In a 32 × 32 tile, with one axis a digit:
#   k = (tile, w div 2, (j div 2) mod 2, lane mod 4, j div 4)    axes 0 to 4
#   n = (tile, w mod 2, j mod 2, lane div 4)                     axes 5 to 8
_K_DIGITS, _N_DIGITS = (2, 2, 4, 2), (2, 2, 8)
_FRAGMENT_AXES = (0, 5, 8, 3, 1, 6, 4, 2, 7)  # the tiles, then lane, word w and nibble j


def pack_fragments(codes: ArrayLike) -> np.ndarray:
    """Codes [K, N] to int32 [K/32, N/32, 32, 4]: each lane's A operands of `mma.m16n8k16`."""
    codes = as_matrix(codes, "codes")
    check_multiple("K", codes.shape[0], 32)
    check_multiple("N", codes.shape[1], 32)
    k_tiles, n_tiles = codes.shape[0] // 32, codes.shape[1] // 32
    digits = codes.reshape(k_tiles, *_K_DIGITS, n_tiles, *_N_DIGITS).transpose(_FRAGMENT_AXES)
    return pack_nibbles(digits.reshape(k_tiles, n_tiles, 32, 32))


def unpack_fragments(words: ArrayLike) -> np.ndarray:
    """The codes [K, N] in the fragment layout."""
    words = np.asarray(words)
    if words.shape[2:] != (32, 4):
        raise InputError(f"fragments must have shape [K/32, N/32, 32, 4]; got {list(words.shape)}")
    k_tiles, n_tiles = words.shape[:2]
    sizes = (k_tiles, *_K_DIGITS, n_tiles, *_N_DIGITS)
    digits = unpack_nibbles(words).reshape([sizes[axis] for axis in _FRAGMENT_AXES])
    return digits.transpose(np.argsort(_FRAGMENT_AXES)).reshape(32 * k_tiles, 32 * n_tiles)


def _codes(words: ArrayLike, axis: int = 1) -> np.ndarray:
    return unpack_nibbles(as_matrix(words, "words"), axis, AWQ_ORDER)


def _typed_like(words: np.ndarray, source: ArrayLike) -> np.ndarray:
    return words.astype(np.asarray(source).dtype, copy=False)


def _half_type(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in _MANTISSA_BIAS:
        raise InputError(f"the type must be float16 or bfloat16; got {np.dtype(dtype)}")
    return np.dtype(dtype)


def reformat_s4_k_m8(words: ArrayLike) -> np.ndarray:
    """[K, N/8] to the fragment layout."""
    return _typed_like(pack_fragments(_codes(words)), words)


def reformat_s4_k8_m(words: ArrayLike) -> np.ndarray:
    """[K/8, N], in AWQ order along K (not GPTQ's order), to the fragment layout."""
    return _typed_like(pack_fragments(_codes(words, axis=0)), words)


def convert_s4_k_m8(
    qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """An AWQ weight to the fragment layout, and [G, N, 2] pairs in the type of `scales`.

    A pair is (zero + 64, scale) in float16, and (zero + 128, scale) in bfloat16.
    """
    fragments, scales, zeros = reformat_s4_k_m8(qweight), np.asarray(scales), _codes(qzeros)
    dtype = _half_type(scales.dtype)
    check_shape("scales", scales, len(zeros), 32 * fragments.shape[1])
    check_shape("the unpacked zeros", zeros, *scales.shape)
    return fragments, np.stack([(zeros + _MANTISSA_BIAS[dtype]).astype(dtype), scales], axis=-1)


def transpose_qk_s4_k_m8_hf(words: ArrayLike, head_size: int) -> np.ndarray:
    """In each head of [K, N/8], new column 2i is old i, and 2i + 1 is old i + head_size / 2.

    Attention is unchanged only if RoPE turns interleaved, and scales, zeros and bias move too.
    """
    codes = _codes(words)
    if head_size < 2 or head_size % 2:
        raise InputError(f"head_size must be positive and even; got {head_size}")
    check_multiple("N", codes.shape[1], head_size)
    halves = codes.reshape(len(codes), codes.shape[1] // head_size, 2, head_size // 2)
    moved = halves.swapaxes(2, 3).reshape(codes.shape)
    return _typed_like(pack_nibbles(moved, order=AWQ_ORDER), words)


def fuse_w1_w3_s4_k_m8(gate: ArrayLike, up: ArrayLike) -> np.ndarray:
    """Two [K, N/8] to one [K, N/4], whose column 2j is gate j and 2j + 1 is up j."""
    check_shape("up", np.asarray(up), *np.shape(gate))
    pairs = np.stack([_codes(gate), _codes(up)], axis=-1)
    fused = pairs.reshape(len(pairs), 2 * pairs.shape[1])
    return _typed_like(pack_nibbles(fused, order=AWQ_ORDER), gate)


def dequantize_s4(words: ArrayLike, dtype: DTypeLike = np.float16) -> np.ndarray:
    """Each word to its eight values 0..15 in logical order; the last axis grows eightfold."""
    return unpack_nibbles(words, order=AWQ_ORDER).astype(_half_type(dtype))
