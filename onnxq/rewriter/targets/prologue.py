"""What a linear does to its input first: a norm, a gain and a shift. See docs/ops.md."""

from dataclasses import dataclass

import numpy as np

from onnxq.graph import Tensor
from onnxq.graph.edit import Builder


@dataclass(frozen=True)
class Prologue:
    norm: str = ""  # or "rms" or "layer"
    epsilon: float = 0.0
    gain: Tensor | None = None  # float32, like the shift
    shift: Tensor | None = None
    returned: bool = False  # the result is the node's last output too


def apply_prologue(b: Builder, x: Tensor, dtype: np.dtype, prologue: Prologue) -> Tensor:
    """With standard ops, in the spelling that ONNX Runtime's optimizer makes one node of."""
    x = b.cast(x, dtype, np.float32)
    if prologue.norm == "layer":
        x = b.op("Sub", x, b.reduce_last("ReduceMean", x))
    if prologue.norm:
        mean_square = b.reduce_last("ReduceMean", b.op("Pow", x, 2.0))
        root = b.op("Sqrt", b.op("Add", mean_square, prologue.epsilon))
        # The optimizer would take the Cast in too, and make a node of mixed types that it refuses.
        hides = prologue.norm == "layer" and dtype != np.float32
        x = b.op("Mul", x, b.op("Reciprocal", root)) if hides else b.op("Div", x, root)
    if prologue.gain:
        x = b.op("Mul", x, prologue.gain)
    if prologue.shift:
        x = b.op("Add", x, prologue.shift)
    return b.cast(x, np.float32, dtype)
