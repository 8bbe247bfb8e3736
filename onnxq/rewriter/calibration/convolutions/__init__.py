"""Calibrate the Convs that compute in 8 bits: their activations' grids, and then their weights."""

from onnxq.rewriter.calibration.convolutions.fitting import fit_convolutions
from onnxq.rewriter.calibration.convolutions.losses import convolution_losses

__all__ = ["convolution_losses", "fit_convolutions"]
