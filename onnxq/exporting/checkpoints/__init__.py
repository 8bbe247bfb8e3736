"""Reading AWQ, GPTQ and compressed-tensors checkpoints, one weight at a time."""

from onnxq.exporting.checkpoints.formats import Format, recognise
from onnxq.exporting.checkpoints.reader import Checkpoint, StoredWeight

__all__ = ["Checkpoint", "Format", "StoredWeight", "recognise"]
