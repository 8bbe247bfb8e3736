"""Add an `ai.onnxq` node, with the function that stock ONNX Runtime runs in its place."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.graph import Graph, Model, Tensor, Variable, node_to_proto
from onnxq.graph.edit import Builder
from onnxq.graph.ops import DOMAIN

Inputs = dict[str, Tensor | None]
Body = Callable[[Builder, dict[str, Any]], Sequence[Tensor]]


class _BodyBuilder(Builder):
    """Builds a function's nodes. A function has its own names, and no initializers."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, Graph(onnx.GraphProto(), None), "")
        self._count = 0

    def fresh_name(self, word: str) -> str:
        self._count += 1
        return f"{word.lower()}{self._count}"

    def constant(self, values: np.ndarray) -> Tensor:
        return self.op("Constant", value=numpy_helper.from_array(values))


def either(
    b: Builder,
    condition: Tensor,
    then: Callable[[], list[Tensor]],
    otherwise: Callable[[], list[Tensor]],
    operands: Sequence[Tensor],
) -> list[Tensor]:
    """Add an If. Its branches are the nodes that the two functions add with `b`.

    Those that do not depend on `operands` stay outside it, where the runtime merges them with
    their equals in other layers.
    """

    def branch(build: Callable[[], list[Tensor]]) -> Graph:
        first = len(b.graph.nodes)
        results = build()
        declared = [onnx.ValueInfoProto(name=result.name) for result in results]
        graph = Graph(onnx.GraphProto(name=b.fresh_name("branch"), output=declared), b.graph)
        dependent = set(operands)
        for node in b.graph.nodes[first:]:
            if not dependent.isdisjoint(node.inputs):
                dependent.update(node.outputs)
                node.graph = graph
                graph.nodes.append(node)
        b.graph.nodes = [node for node in b.graph.nodes if node.graph is b.graph]
        graph.outputs = results
        for result in results:
            result.is_output = True
        return graph

    branches = {"then_branch": branch(then), "else_branch": branch(otherwise)}
    count = len(branches["then_branch"].outputs)
    return list(b.node("If", [condition], count, "", **branches).outputs)


def call(
    b: Builder,
    op: str,
    inputs: Inputs,
    attrs: dict[str, Any],
    types: Sequence[np.dtype],
    body: Body | None,
    variant: object = None,
) -> list[Tensor]:
    """Add a node with outputs of these types, and its function if the model lacks it.

    `variant` is whatever else the body depends on.
    """
    node = b.node(op, list(inputs.values()), len(types), DOMAIN, **attrs)
    for output, dtype in zip(node.outputs, types, strict=True):
        output.dtype, output.declare = dtype, True
    if body is None:
        return list(node.outputs)
    # A body is written for one signature, so that it needs no branches. Overloads tell them apart.
    present = [name for name, tensor in inputs.items() if tensor]
    signature = repr((present, sorted(attrs.items()), types[0].name, variant, b.opset))
    node.overload = hashlib.sha256(signature.encode()).hexdigest()[:12]
    key = (DOMAIN, op, node.overload)
    if key not in b.model.functions:
        inner = _BodyBuilder(b.model)
        outputs = body(inner, {name: tensor and Variable(name) for name, tensor in inputs.items()})
        for output in outputs:
            output.is_output = True
        inner.graph.cleanup()
        domains = sorted({"", *(inner_node.domain for inner_node in inner.graph.walk())})
        b.model.functions[key] = helper.make_function(
            DOMAIN,
            op,
            list(inputs)[: len(node.inputs)],
            [output.name for output in outputs],
            [node_to_proto(inner_node) for inner_node in inner.graph.nodes],
            [helper.make_opsetid(domain, b.model.opsets[domain]) for domain in domains],
            attributes=sorted(attrs),
            overload=node.overload,
        )
    return list(node.outputs)
