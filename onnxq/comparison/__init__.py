"""Measure what a quantized model lost against its original."""

from onnxq.comparison.comparing import compare

__all__ = ["compare"]
