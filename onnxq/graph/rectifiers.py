"""Find the Relu, or the Clip from zero such as ReLU6, that follows a node."""

import math
from typing import NamedTuple

from onnxq.graph.constants import Constants
from onnxq.graph.ir import Node, Tensor, only_reader


class Rectified(NamedTuple):
    """A node's result, after its rectifier if it has one."""

    output: Tensor
    rectifier: Node | None = None
    ceiling: float = math.inf


def rectified(node: Node, constants: Constants) -> Rectified:
    output = node.outputs[0]
    reader = only_reader(output)
    if reader and reader.graph is node.graph and reader.inputs[0] is output:
        low, high = _bounds(reader, constants)
        if low == 0 and high > 0:
            return Rectified(reader.outputs[0], reader, high)
    return Rectified(output)


def _bounds(node: Node, constants: Constants) -> tuple[float, float]:
    """NaN where a bound is not known."""
    if node.is_op("Relu"):
        return 0, math.inf
    if not node.is_op("Clip"):
        return math.nan, math.nan

    def bound(slot: int, attribute: str, default: float) -> float:
        if node.input(slot) is None:
            return node.attrs.get(attribute, default)
        value = constants.fixed_value(node.inputs[slot])
        return float(value.item()) if value is not None and value.size == 1 else math.nan

    return bound(1, "min", -math.inf), bound(2, "max", math.inf)
