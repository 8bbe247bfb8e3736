"""Quantize with data: run the graph piece by piece, and fit each weight to what reaches it."""

from onnxq.calibration.budget import candidate_formats, choose_formats, measure_losses
from onnxq.calibration.data import load_samples
from onnxq.calibration.ranges import activation_ranges
from onnxq.calibration.weights import calibrated_weights

__all__ = [
    "activation_ranges",
    "calibrated_weights",
    "candidate_formats",
    "choose_formats",
    "load_samples",
    "measure_losses",
]
