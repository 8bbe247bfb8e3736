"""Inputs to run a model on, for compare and calibration: from text, JSONL, .npz or a seed."""

from onnxq.samples.arrays import array_samples, random_samples
from onnxq.samples.interface import IDS, MASK, Interface, Sample, real_rows
from onnxq.samples.text import read_documents
from onnxq.samples.windows import WINDOW, is_causal, longest_window, token_samples, token_windows

__all__ = [
    "IDS",
    "MASK",
    "WINDOW",
    "Interface",
    "Sample",
    "array_samples",
    "is_causal",
    "longest_window",
    "random_samples",
    "read_documents",
    "real_rows",
    "token_samples",
    "token_windows",
]
