"""One pack and unpack pair for each way of storing a 4-bit weight.

`pack_x(codes, scales, zeros)` returns the format's tensors under its own names, and
`unpack_x(**tensors)` gives the three arrays back.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxq.errors import InputError, check_choice
from onnxq.layouts.nibbles import (
    AWQ_ORDER,
    NIBBLES,
    as_codes,
    as_matrix,
    check_multiple,
    check_shape,
    pack_bytes,
    pack_nibbles,
    pad_last_axis,
    unpack_bytes,
    unpack_nibbles,
)

Tensors = dict[str, np.ndarray]


class Unpacked(NamedTuple):
    """W[n, k] = (codes[n, k] − zeros[n, g]) × scales[n, g], where g is the block that holds k."""

    codes: np.ndarray  # uint8 [N, K], 0..15
    scales: np.ndarray  # [N, G], in the type they came in
    zeros: np.ndarray  # uint8 [N, G], 0..15


def _checked(codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None) -> Unpacked:
    codes, scales = as_codes(as_matrix(codes, "codes")), as_matrix(scales, "scales")
    if len(scales) != len(codes):
        raise InputError(f"there are codes for {len(codes)} outputs, but scales for {len(scales)}")
    zeros = as_codes(np.full(scales.shape, NIBBLES.middle) if zeros is None else zeros, "zeros")
    if zeros.shape != scales.shape:
        raise InputError(
            f"scales and zeros must pair up; got [N, G] = {list(scales.shape)} "
            f"and {list(zeros.shape)}"
        )
    return Unpacked(*map(np.ascontiguousarray, (codes, scales, zeros)))


def _words(count: int) -> int:
    return -(-count // 8)


def pack_awq(codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None = None) -> Tensors:
    """AWQ's `gemm` version: `qweight` [K, N/8], `scales` [G, N] and `qzeros` [G, N/8]."""
    codes, scales, zeros = _checked(codes, scales, zeros)
    check_multiple("N", len(codes), 8)
    return {
        "qweight": pack_nibbles(codes.T, order=AWQ_ORDER),
        "scales": np.ascontiguousarray(scales.T),
        "qzeros": pack_nibbles(zeros.T, order=AWQ_ORDER),
    }


def unpack_awq(qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike | None = None) -> Unpacked:
    codes = unpack_nibbles(as_matrix(qweight, "qweight"), order=AWQ_ORDER).T
    zeros = None if qzeros is None else unpack_nibbles(qzeros, order=AWQ_ORDER).T
    return _checked(codes, np.transpose(scales), zeros)


def pack_gptq(
    codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None = None, *, version: int = 1
) -> Tensors:
    """`qweight` [K/8, N], `scales` [G, N] and `qzeros` [G, N/8].

    Version 1 stores each zero less one, modulo 16; version 2 stores it as it is.
    """
    check_choice("the GPTQ version", version, (1, 2))
    codes, scales, zeros = _checked(codes, scales, zeros)
    check_multiple("N", codes.shape[0], 8)
    check_multiple("K", codes.shape[1], 8)
    return {
        "qweight": pack_nibbles(codes.T, axis=0),
        "scales": np.ascontiguousarray(scales.T),
        "qzeros": pack_nibbles((zeros.T + 15) & 15 if version == 1 else zeros.T),
    }


def unpack_gptq(
    qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike, *, version: int = 1
) -> Unpacked:
    """Columns keep their stored order, so a checkpoint's `g_idx[k]` is the block of column k."""
    check_choice("the GPTQ version", version, (1, 2))
    codes = unpack_nibbles(as_matrix(qweight, "qweight").T)
    zeros = unpack_nibbles(qzeros).T
    return _checked(codes, np.transpose(scales), (zeros + 1) & 15 if version == 1 else zeros)


def pack_compressed_tensors(
    codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None = None
) -> Tensors:
    """The `pack-quantized` format. Without `zeros` there is no `weight_zero_point`."""
    weight = _checked(codes, scales, zeros)
    tensors = {
        "weight_packed": pack_nibbles(weight.codes),
        "weight_scale": weight.scales,
        "weight_shape": np.array(weight.codes.shape, np.int64),
    }
    if zeros is not None:
        tensors["weight_zero_point"] = pack_nibbles(weight.zeros, axis=0)
    return tensors


def unpack_compressed_tensors(
    weight_packed: ArrayLike,
    weight_scale: ArrayLike,
    weight_zero_point: ArrayLike | None = None,
    weight_shape: ArrayLike | None = None,
) -> Unpacked:
    """`weight_shape`, [N, K], is needed only where K is not a multiple of 8."""
    packed = as_matrix(weight_packed, "weight_packed")
    scales = as_matrix(weight_scale, "weight_scale")
    n, k = len(packed), 8 * packed.shape[1]
    if weight_shape is not None:
        check_shape("weight_shape", np.asarray(weight_shape), 2)
        n, k = map(int, np.asarray(weight_shape))
    check_shape("weight_packed", packed, n, _words(k))
    zeros = None
    if weight_zero_point is not None:
        check_shape("weight_zero_point", np.asarray(weight_zero_point), _words(n), scales.shape[1])
        zeros = unpack_nibbles(weight_zero_point, axis=0)[:n]
    return _checked(unpack_nibbles(packed)[:, :k], scales, zeros)


def pack_matmul_nbits(
    codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None = None, *, block_size: int
) -> Tensors:
    """The inputs of ONNX Runtime's MatMulNBits. Without `zeros` there is no `zero_points`."""
    if block_size < 16 or block_size & (block_size - 1):
        raise InputError(f"block_size must be a power of two from 16; got {block_size}")
    weight = _checked(codes, scales, zeros)
    padded = pad_last_axis(weight.codes, block_size)
    n, blocks = len(padded), padded.shape[1] // block_size
    check_shape("scales", weight.scales, n, blocks)
    tensors = {"B": pack_bytes(padded.reshape(n, blocks, block_size)), "scales": weight.scales}
    if zeros is not None:
        tensors["zero_points"] = pack_bytes(weight.zeros)
    return tensors


def unpack_matmul_nbits(
    B: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None = None, *, k: int | None = None
) -> Unpacked:
    """`k` is needed only where the last block is short. Flat scales and zero points are taken."""
    packed, scales = np.asarray(B), np.asarray(scales)
    if packed.dtype != np.uint8 or packed.ndim != 3:
        raise InputError(f"B must be uint8 [N, G, g/2]; got {packed.dtype} {list(packed.shape)}")
    n, blocks, block_size = *packed.shape[:2], 2 * packed.shape[2]
    k = blocks * block_size if k is None else k
    if not (blocks - 1) * block_size < k <= blocks * block_size:
        raise InputError(f"K = {k} does not make {blocks} blocks of {block_size}")
    if scales.size != n * blocks:
        raise InputError(f"B needs {n * blocks} scales; got {scales.size}")
    zeros = None
    if zero_points is not None:
        zero_points, size = np.asarray(zero_points), n * ((blocks + 1) // 2)
        if zero_points.dtype != np.uint8 or zero_points.size != size:
            raise InputError(f"zero_points must be {size} packed uint8 values")
        zeros = unpack_bytes(zero_points.reshape(n, -1))[:, :blocks]
    return _checked(unpack_bytes(packed).reshape(n, -1)[:, :k], scales.reshape(n, blocks), zeros)
