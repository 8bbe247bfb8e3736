"""Tell, with no data, when a head's input has outliers that int8 compute would round badly.

A block of activations shares one step, so a channel that the last norm amplifies far beyond the
rest coarsens all its neighbours. In the head that error goes straight into the logits.
"""

import numpy as np

from onnxq.graph import Model, Use
from onnxq.graph.ir import producer

_OUTLIER_GAIN = 8  # times the median: three of the seven bits are then lost
_MOST_STEPS = 6  # from the head back to the norm, through reshapes, casts and the norm's bias


def has_outlier_gains(model: Model, use: Use) -> bool:
    gains = _norm_gains(model, use)
    return gains is not None and bool(gains.max() > _OUTLIER_GAIN * np.median(gains))


def _norm_gains(model: Model, use: Use) -> np.ndarray | None:
    constants, node = model.constants, producer(use.input)
    for _ in range(_MOST_STEPS):
        if node is None or node.op in ("MatMul", "Gemm"):
            break
        inputs = [tensor for tensor in node.inputs if tensor.name]
        gain = next(filter(constants.is_fixed, inputs), None)
        if gain and (node.op == "Mul" or node.op.endswith("Normalization")):
            values = constants.fixed_value(gain)
            if values is not None and values.size == use.k:
                return np.abs(values.astype(np.float32))
        source = next((tensor for tensor in inputs if not constants.is_constant(tensor)), None)
        node = source and producer(source)
    return None
