"""Add nodes to a graph, and hand tensors from one node to another."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from onnxq.graph.constants import ancestors
from onnxq.graph.ir import Graph, Node, Tensor, Variable, as_array, producer
from onnxq.graph.model import Model
from onnxq.graph.ops import SHAPE_READERS

# Python numbers and lists stand for float32 or int64 constants, and None for an absent input.
Operand = Tensor | np.ndarray | float | int | list[int] | None


class Builder:
    """Appends nodes to one graph, spelled for the model's opset and named under a prefix."""

    def __init__(self, model: Model, graph: Graph, prefix: str) -> None:
        self.model, self.graph, self.prefix = model, graph, prefix
        self.opset = model.opset

    def fresh_name(self, word: str) -> str:
        return self.model.fresh_name(f"{self.prefix}/{word}")

    def node(
        self, op: str, inputs: Sequence[Operand], outputs: int = 1, domain: str = "", **attrs: Any
    ) -> Node:
        tensors = [self._tensor(operand) for operand in inputs]
        while tensors and not tensors[-1].name:
            tensors.pop()
        results = [Variable(self.fresh_name(op)) for _ in range(outputs)]
        self.graph.layer(tensors, results, op=op, name=results[0].name, domain=domain, attrs=attrs)
        if domain:
            self.model.opsets.setdefault(domain, 1)
        return self.graph.nodes[-1]

    def op(self, op: str, *inputs: Operand, **attrs: Any) -> Variable:
        """Add a node that has one output, and return that."""
        return self.node(op, inputs, **attrs).outputs[0]

    def outputs(self, op: str, count: int, *inputs: Operand, **attrs: Any) -> list[Variable]:
        return list(self.node(op, inputs, count, **attrs).outputs)

    def constant(self, values: np.ndarray) -> Tensor:
        return self.graph.add_constant(numpy_helper.from_array(values, self.fresh_name("constant")))

    def cast(self, tensor: Tensor, old: DTypeLike, new: DTypeLike) -> Tensor:
        if np.dtype(old) == np.dtype(new):
            return tensor
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(new)))

    def slice(self, tensor: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        """A step other than 1 needs opset 10."""
        if self.opset < 10:
            return self.op("Slice", tensor, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", tensor, [start], [end], [axis], None if step == 1 else [step])

    def reshape(self, tensor: Tensor, shape: Tensor) -> Tensor:
        """To a computed shape, in which 0 means an empty axis and not "as in the input"."""
        if self.opset >= 14:
            return self.op("Reshape", tensor, shape, allowzero=1)
        # Needs opset 11. The first empty axis is left to be inferred, and any others come after.
        is_empty = self.cast(self.op("Equal", shape, 0), bool, np.int64)
        counts = self.op("Mul", is_empty, self.op("CumSum", is_empty, 0))
        stand_ins = self.op("Where", self.op("Equal", counts, 1), -1, is_empty)
        return self.op(
            "Expand", self.op("Reshape", tensor, self.op("Add", shape, stand_ins)), shape
        )

    def reshape_like(self, rows: Tensor, like: Tensor) -> Tensor:
        """A matrix, in the shape of the tensor that it was flattened from."""
        if len(like.shape or ()) == 2:  # a 0 then copies a 0
            return self.op("Reshape", rows, self.op("Shape", like))
        return self.reshape(rows, self.op("Shape", like))

    def reduce_last(self, op: str, tensor: Tensor) -> Tensor:
        if self.opset < (13 if op == "ReduceSum" else 18):
            return self.op(op, tensor, axes=[-1])
        return self.op(op, tensor, [-1])

    def _tensor(self, operand: Operand) -> Tensor:
        if operand is None:
            return Variable("")
        return operand if isinstance(operand, Tensor) else self.constant(as_array(operand))


def take_over(new: Tensor, old: Tensor) -> None:
    """Have the node that makes `new` make `old` instead, which keeps its name and its readers."""
    node = producer(new)
    assert node is not None and not new.outputs and not old.inputs
    node.outputs[node.outputs.index(new)] = old


def fold_shape_readers(model: Model, weights: Iterable[Tensor]) -> None:
    """Answer what nodes ask of these constants' shapes, so that no float weight stays for that."""
    tensors = dict.fromkeys(tensor for weight in weights for tensor in ancestors(weight))
    readers = [node for tensor in tensors for node in tensor.outputs if node.is_op(*SHAPE_READERS)]
    values = {node: model.constants.value(node.outputs[0]) for node in readers}
    for node, value in values.items():
        outputs, attrs = list(node.outputs), {"value": numpy_helper.from_array(value)}
        node.detach()
        node.graph.layer([], outputs, op="Constant", name=node.name, attrs=attrs)


def duplicate_nodes(model: Model) -> list[Node]:
    """Those with the name of an earlier node of their graph, which ONNX Runtime refuses."""
    first: dict[tuple[Graph, str], Node] = {}
    named = (node for node in model.nodes() if node.name)
    return [node for node in named if first.setdefault((node.graph, node.name), node) is not node]
