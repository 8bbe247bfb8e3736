"""The `qdq` target: standard ONNX only, in the forms that TensorRT and OpenVINO accept."""

import numpy as np
from onnx import TensorProto, helper

from onnxq.errors import InputError
from onnxq.graph import Tensor, Use
from onnxq.graph.edit import Builder
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.quant.activation import ActivationFormat
from onnxq.quant.format import BLOCK_SIZES
from onnxq.rewriter.targets import ort
from onnxq.rewriter.targets.protocol import Rounding, StoredWeight, add_initializer
from onnxq.rewriter.targets.rounding import FLOAT8_TYPES, level_range, round_with_standard_ops

NAME = "qdq"
IR_VERSION = 10
WEIGHT_OPSET = 21  # for INT4 and blocks
HAS_OWN_OPS = False
HAS_MATMUL = False
FOLLOWS_TENSORRT = True
ATTENTION_OPS: tuple[str, ...] = ()
EXPERT_OP: str | None = None

BLOCKED_BITS = (4,)  # the widths for which TensorRT has blocks
_ONE = np.array(1, np.float32)

# By bits, then by whether the grid is symmetric.
_CODE_TYPES = {
    4: (TensorProto.UINT4, TensorProto.INT4),
    8: (TensorProto.UINT8, TensorProto.INT8),
    16: (TensorProto.UINT16, TensorProto.INT16),
}

packing = ort.packing


def grid(length: int, k: int, scale_type: np.dtype, dtype: np.dtype) -> tuple[int, np.dtype]:
    """There is no longest block. Scales are float16 only in a float16 model."""
    return min(length, k), scale_type if dtype == scale_type else np.dtype(np.float32)


def store(b: Builder, data: Store, weight: QuantizedWeight, use: Use) -> StoredWeight:
    weight = weight.widened()
    bits, size = weight.bits, min(weight.block_size, weight.k)
    codes, scales, zeros = weight.unpacked_codes(), weight.scales, weight.zeros
    if zeros is None:
        codes = codes ^ np.uint8(weight.packing.middle)  # from offset binary to two's complement
    # TensorRT and OpenVINO take whole blocks only; `dequantize` slices the padding off.
    if weight.k % size:
        codes = np.pad(codes, ((0, 0), (0, -weight.k % size)))
    # A row of one block keeps the blocked form, as TensorRT documents no other for INT4.
    is_one_block = bits in BLOCKED_BITS and size in BLOCK_SIZES and len(scales) == weight.n
    is_blocked = scales.shape[1] > 1 or is_one_block
    # At any other width, each block becomes a channel of its own.
    blocks_as_channels = is_blocked and bits not in BLOCKED_BITS
    transposed = use.swapped and not blocks_as_channels

    def arrange(grid: np.ndarray) -> np.ndarray:
        if is_blocked and not blocks_as_channels:
            return grid.T if transposed else grid
        return grid.reshape(() if grid.size == 1 else -1)

    def add_codes(word: str, values: np.ndarray) -> Tensor:
        raw = weight.packing.pack(values.reshape(-1))
        return add_initializer(b, data, word, raw, _CODE_TYPES[bits][zeros is None], values.shape)

    # The scales' type is the output's. Scales that float16 cannot hold go through float32.
    scale_type = scales.dtype if use.dtype == scales.dtype else np.dtype(np.float32)
    if blocks_as_channels:
        codes = codes.reshape(-1, size)
    return StoredWeight(
        codes=add_codes("codes", codes.T if transposed else codes),
        scales=add_initializer(b, data, "scales", arrange(scales).astype(scale_type)),
        zeros=None if zeros is None else add_codes("zeros", arrange(zeros)),
        n=weight.n,
        k=weight.k,
        bits=bits,
        block_size=size,
        scale_type=scale_type,
        transposed=transposed,
    )


def dequantize(b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    k_axis = 0 if weight.transposed else 1
    rank = len(weight.scales.shape)
    attrs = [{}, {"axis": 1 - k_axis}, {"axis": k_axis, "block_size": weight.block_size}][rank]
    matrix: Tensor = b.op("DequantizeLinear", weight.codes, weight.scales, weight.zeros, **attrs)
    if weight.bits not in BLOCKED_BITS and weight.block_size < weight.k:
        matrix = b.op("Reshape", matrix, [weight.n, -1])
    if weight.k % weight.block_size:
        matrix = b.slice(matrix, k_axis, 0, weight.k)
    return b.cast(matrix, weight.scale_type, dtype)


def rounding_opset(format: ActivationFormat) -> int:
    ort.rounding_opset(format)
    if format.grid != "standard":
        raise InputError(
            "QuantizeLinear cannot express the deepspeed grid. "
            "Use --act-grid standard, or --target onnxq or ort"
        )
    return WEIGHT_OPSET


def round(b: Builder, x: Tensor, dtype: np.dtype, rounding: Rounding) -> Tensor:
    format = rounding.format
    if rounding.value_range is None:
        # TensorRT and OpenVINO need constant scales, so run-time ones go around a pair of scale 1.
        return round_with_standard_ops(b, x, dtype, format, _pair)
    low, high = min(rounding.value_range[0], 0.0), max(rounding.value_range[1], 0.0)
    span = high - low if format.asymmetric else max(high, -low)
    step = float(np.float32(span / level_range(format)[1])) or 1.0
    zero = float(np.rint(-low / step)) if format.asymmetric else 0.0
    # In the model's own type where that holds the grid, so that no Cast comes before the linear.
    is_half = dtype == np.float16 and format.bits <= 8 and _is_float16_grid(step, span)
    working = np.dtype(np.float16 if is_half else np.float32)
    rounded = _pair(b, b.cast(x, dtype, working), format, np.array(step, working), zero)
    return b.cast(rounded, working, dtype)


def _is_float16_grid(step: float, span: float) -> bool:
    limits = np.finfo(np.float16)
    return step >= float(limits.tiny) and span <= float(limits.max) / 2


def _pair(
    b: Builder, x: Tensor, format: ActivationFormat, step: np.ndarray = _ONE, zero: float = 0.0
) -> Tensor:
    """QuantizeLinear and DequantizeLinear, through the narrowest type that holds the grid."""
    if format.format == "int":
        code_type = _CODE_TYPES[8 if format.bits <= 8 else 16][not format.asymmetric]
    else:
        code_type = FLOAT8_TYPES[format.format]
    if format.bits not in (8, 16):
        x = b.op("Clip", x, *(np.array((level - zero) * step) for level in level_range(format)))
    scale = b.constant(step)
    zero_point = b.constant(np.array(zero).astype(helper.tensor_dtype_to_np_dtype(code_type)))
    return b.op("DequantizeLinear", b.op("QuantizeLinear", x, scale, zero_point), scale, zero_point)
