"""Reading AWQ, GPTQ, compressed-tensors and MXFP4 checkpoints, one weight at a time."""

from onnxq.exporting.checkpoints.formats import SETTINGS_KEYS, Format, recognise
from onnxq.exporting.checkpoints.reader import Checkpoint, OrderedWeight

__all__ = ["SETTINGS_KEYS", "Checkpoint", "Format", "OrderedWeight", "recognise"]
