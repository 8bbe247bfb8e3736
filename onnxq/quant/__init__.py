"""Arithmetic on arrays: the quantized-weight type and the ways of choosing its codes."""

from onnxq.quant.format import WeightFormat
from onnxq.quant.quantizer import quantize, quantize_rows, scale_type
from onnxq.quant.weight import QuantizedWeight, pack_nibbles, unpack_nibbles

__all__ = [
    "QuantizedWeight",
    "WeightFormat",
    "pack_nibbles",
    "quantize",
    "quantize_rows",
    "scale_type",
    "unpack_nibbles",
]
