"""The old names of graph.evaluator and node_types, until the probes have moved to those."""

from collections.abc import Sequence

import numpy as np

from onnxq.analysis.attention.records import Unproved
from onnxq.analysis.node_types import NodeTypes, Type
from onnxq.graph import Node, evaluator
from onnxq.graph.evaluator import widened
from onnxq.graph.ops import SHAPING_INPUTS

__all__ = ["SHAPING_INPUTS", "Evaluator", "Type", "widened"]


class Evaluator(evaluator.Evaluator):
    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self.types = NodeTypes(self).of

    def values(self, node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        try:
            return self.run_wide(node, inputs)
        except evaluator.CannotEvaluate as error:
            raise Unproved(f"{node.op} node '{node.name}' cannot be evaluated") from error
