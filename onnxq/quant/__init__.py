"""Arithmetic on arrays: the quantized-weight type and the ways of choosing its codes."""

from onnxq.quant.format import WeightFormat
from onnxq.quant.packing import Packing
from onnxq.quant.quantizer import quantize, quantize_rows, scale_type
from onnxq.quant.weight import QuantizedWeight

__all__ = ["Packing", "QuantizedWeight", "WeightFormat", "quantize", "quantize_rows", "scale_type"]
