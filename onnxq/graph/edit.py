"""Add nodes to a graph, and clear away what an edit has left unused."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from onnxq.graph.ir import Constant, Graph, Node, Tensor, Variable, producer
from onnxq.graph.model import Model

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
        name = results[0].name
        node = Node(self.graph, op, tensors, results, name=name, domain=domain, attrs=attrs)
        self.graph.nodes.append(node)
        if domain:
            self.model.opsets.setdefault(domain, 1)
        return node

    def op(self, op: str, *inputs: Operand, **attrs: Any) -> Variable:
        """Add a node that has one output, and return that."""
        return self.node(op, inputs, **attrs).outputs[0]

    def constant(self, values: np.ndarray) -> Tensor:
        constant = Constant(numpy_helper.from_array(values, self.fresh_name("constant")))
        self.graph.initializers[constant] = None
        return constant

    def cast(self, tensor: Tensor, old: DTypeLike, new: DTypeLike) -> Tensor:
        if np.dtype(old) == np.dtype(new):
            return tensor
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(new)))

    def slice(self, tensor: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        """A step other than 1 needs opset 10."""
        if self.opset < 10:
            return self.op("Slice", tensor, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", tensor, [start], [end], [axis], None if step == 1 else [step])

    def reduce_last(self, op: str, tensor: Tensor) -> Tensor:
        if self.opset < 18:
            return self.op(op, tensor, axes=[-1])
        return self.op(op, tensor, [-1])

    def _tensor(self, operand: Operand) -> Tensor:
        if operand is None:
            return Variable("")
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return self.constant(np.array(operand, np.float32 if type(operand) is float else np.int64))


def take_over(new: Tensor, old: Tensor) -> None:
    """Have the node that makes `new` make `old` instead, which keeps its name and its readers."""
    node = producer(new)
    assert node is not None and not new.outputs and not old.inputs
    node.outputs[node.outputs.index(new)] = old


def remove_unused(model: Model, tensors: Iterable[Tensor]) -> None:
    """Remove these constants if nothing reads them, then whatever only they were made from."""
    owners = {c: graph for graph in model.graph.graphs() for c in graph.initializers}
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if not model.constants.is_fixed(tensor):
            continue
        _fold_shape_readers(model, tensor)
        node = producer(tensor)
        if any(t.outputs or t.is_output for t in (node.outputs if node else [tensor])):
            continue
        if node:
            pending.extend(node.inputs)
            node.detach()
        elif tensor in owners:
            del owners.pop(tensor).initializers[tensor]


def _fold_shape_readers(model: Model, tensor: Tensor) -> None:
    """A weight that is only asked for its shape need not stay."""
    if not tensor.outputs or not all(node.is_op("Shape", "Size") for node in tensor.outputs):
        return
    for node in list(tensor.outputs):
        output = node.outputs[0]
        value = numpy_helper.from_array(model.constants.value(output))
        node.detach()
        attrs = {"value": value}
        node.graph.nodes.append(Node(node.graph, "Constant", [], [output], attrs=attrs))


def rename_duplicate_nodes(model: Model) -> int:
    """ONNX Runtime refuses a graph in which two nodes have one name. Returns how many changed."""
    renamed = 0
    for graph in model.graph.graphs():
        seen: Counter[str] = Counter()
        for node in graph.nodes:
            if node.op and node.name:
                seen[node.name] += 1
                if seen[node.name] > 1:
                    node.name = model.fresh_name(node.name)
                    renamed += 1
    return renamed
