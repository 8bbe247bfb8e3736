"""Find a fixed factor on each of a linear's outputs, such as a vision transformer's layer scale.

It can go into the weight's scales and the bias, which lets the linear take in its residual.
"""

import numpy as np
from ml_dtypes import finfo

from onnxq.graph import Model
from onnxq.graph.ir import only_reader, other_input
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.plan.records import LayerScale, Member, WeightJob

_LEAST_TYPICAL_SCALE = 2.0**-15  # float16 holds ten significant bits of it
_FLOAT16_STEP = 2.0**-24  # between its smallest values


def find_layer_scale(model: Model, member: Member) -> LayerScale | None:
    """The Mul by a scalar, or by a vector along the last axis, that alone reads a linear."""
    job, output = member.job, member.last.outputs[0]
    mul, n = only_reader(output), job.weight.n
    if mul is None or not mul.is_op("Mul") or job.ready or job.format.block_size == "tensor":
        return None
    values = model.constants.fixed_value(other_input(mul, output))
    if values is None or values.ndim > len(output.shape or (n,)) or not np.isfinite(values).all():
        return None
    if values.size != 1 and not values.shape[-1] == values.size == n:
        return None
    factors = np.broadcast_to(values.reshape(-1), n).astype(np.float32)
    bias = model.constants.fixed_value(member.bias)
    if bias is not None and np.any(abs(bias.astype(float) * factors) > finfo(bias.dtype).max):
        return None
    scales = _largest_scales(job) * np.abs(factors)
    if np.median(scales) < _LEAST_TYPICAL_SCALE:  # training starts some factors at 1e-5
        return None
    # A row's scales need as many significant bits as its codes have.
    is_lost = (scales > 0) & (scales < _FLOAT16_STEP * 2**job.format.bits)
    return LayerScale(mul, factors, needs_float32=bool(is_lost.any()))


def _largest_scales(job: WeightJob) -> np.ndarray:
    """Of each row, roughly."""
    values = job.weight.values()
    peaks = [np.abs(values[rows].astype(np.float32)).max(1) for rows in row_chunks(*values.shape)]
    return np.concatenate(peaks) / job.format.packing.middle
