"""Find a fixed factor on each of a linear's outputs, such as a vision transformer's layer scale.

It can go into the weight's scales and the bias, which lets the linear take in its residual.
"""

import numpy as np

from onnxq.graph import Model, Node, Tensor
from onnxq.graph.ir import only_reader, other_input
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.plan.records import WeightJob

_LEAST_SCALE = 2.0**-15  # float16 holds ten significant bits of it


def find_layer_scale(
    model: Model, job: WeightJob, output: Tensor
) -> tuple[Node, np.ndarray] | None:
    """The Mul that alone reads a linear's output, and its factor for each of the N columns."""
    mul, n = only_reader(output), job.weight.n
    if mul is None or not mul.is_op("Mul") or job.ready or job.format.block_size == "tensor":
        return None
    values = model.constants.fixed_value(other_input(mul, output))
    if values is None:
        return None
    if values.ndim > len(output.shape or (1,)) or values.shape[-1:] not in ((), (1,), (n,)):
        return None
    if values.size != np.prod(values.shape[-1:]) or not np.isfinite(values).all():
        return None
    factors = np.broadcast_to(values.reshape(-1), n).astype(np.float32)
    return (mul, factors) if _keeps_precision(job, factors) else None


def _keeps_precision(job: WeightJob, factors: np.ndarray) -> bool:
    """Whether float16 still holds the typical row's scales. Training starts some at 1e-5."""
    values = job.weight.values()
    peaks = [np.abs(values[rows].astype(np.float32)).max(1) for rows in row_chunks(*values.shape)]
    scales = np.concatenate(peaks) * np.abs(factors) / job.format.packing.middle
    return bool(np.median(scales) >= _LEAST_SCALE)
