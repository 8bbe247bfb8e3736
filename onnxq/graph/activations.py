"""Activation functions in standard ops, for any opset."""

import math

import numpy as np

from onnxq.graph.edit import Builder
from onnxq.graph.ir import Tensor


def activation(b: Builder, x: Tensor, name: str, dtype: np.dtype) -> Tensor:
    def number(value: float) -> np.ndarray:
        return np.array(value, dtype)

    if name == "relu":
        return b.op("Relu", x)
    if name == "silu":
        return b.op("Mul", x, b.op("Sigmoid", x))
    if name == "gelu":
        curve = b.op("Erf", b.op("Div", x, number(math.sqrt(2))))
    else:
        cubic = b.op("Add", x, b.op("Mul", b.op("Pow", x, number(3)), number(0.044715)))
        curve = b.op("Tanh", b.op("Mul", cubic, number(math.sqrt(2 / math.pi))))
    return b.op("Mul", b.op("Mul", x, number(0.5)), b.op("Add", curve, number(1)))
