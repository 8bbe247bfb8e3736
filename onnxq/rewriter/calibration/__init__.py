"""Quantize with data: run the graph piece by piece, and fit each weight to what reaches it."""

from onnxq.rewriter.calibration.fitting import calibrated_weights
from onnxq.rewriter.calibration.ranges import activation_ranges
from onnxq.rewriter.calibration.samples import load_samples
from onnxq.rewriter.calibration.sensitivity import choose_formats, measure_losses

__all__ = [
    "activation_ranges",
    "calibrated_weights",
    "choose_formats",
    "load_samples",
    "measure_losses",
]
