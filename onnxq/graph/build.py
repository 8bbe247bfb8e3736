"""Turn a proto into an editable graph. A subgraph shares the outer tensors that it reads."""

from collections import ChainMap
from typing import Any

import onnx
from onnx import AttributeProto

from onnxq.errors import InputError
from onnxq.graph.ir import Constant, Graph, Node, Tensor, Variable, set_type
from onnxq.graph.limits import MAX_NESTING
from onnxq.graph.schemas import check_node
from onnxq.graph.storage import all_nodes

Scope = ChainMap[str, Tensor]


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def build_graph(proto: onnx.ModelProto, opset: int) -> Graph:
    for node in all_nodes(proto.graph.node):
        if not node.op_type:
            raise InputError(f"node '{node.name}' has no operator type")
        if not domain_name(node.domain):
            check_node(node, opset)
    # Below IR version 4 every initializer is listed as an input, and is a constant all the same.
    return _build(proto.graph, None, ChainMap(), proto.ir_version >= 4)


def _build(proto: onnx.GraphProto, parent: Graph | None, outer: Scope, overriding: bool) -> Graph:
    if len(outer.maps) > MAX_NESTING + 1:
        raise InputError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
    graph = Graph(proto, parent)
    local = _define_tensors(graph, overriding)
    scope = outer.new_child(local)

    def find(name: str) -> Tensor:
        if not name:
            return Variable("")
        try:
            return local[name] if name in local else scope[name]
        except KeyError:
            raise InputError(f"tensor '{name}' is used, but nothing defines it") from None

    def decode(attribute: AttributeProto) -> Any:
        if attribute.HasField("g"):
            return _build(attribute.g, graph, scope, overriding)
        if attribute.graphs:
            return [_build(body, graph, scope, overriding) for body in attribute.graphs]
        return _plain_value(attribute)

    for source in proto.node:
        node = Node(
            graph,
            source.op_type,
            [find(name) for name in source.input],
            [find(name) for name in source.output],
            name=source.name,
            domain=domain_name(source.domain),
            attrs={attribute.name: decode(attribute) for attribute in source.attribute},
            source=source,
        )
        graph.nodes.append(node)
    graph.outputs = [find(info.name) for info in proto.output]
    for tensor in graph.outputs:
        tensor.is_output = True
    graph.toposort(recurse_subgraphs=False)
    return graph


def _define_tensors(graph: Graph, overriding: bool) -> dict[str, Tensor]:
    proto = graph.source
    local: dict[str, Tensor] = {}

    def define(tensor: Tensor) -> None:
        if local.setdefault(tensor.name, tensor) is not tensor:
            raise InputError(f"tensor '{tensor.name}' is defined twice")

    for initializer in proto.initializer:
        constant = Constant(initializer)
        define(constant)
        graph.initializers[constant] = None
    for sparse in proto.sparse_initializer:
        define(Variable(sparse.values.name))
    for info in proto.input:
        tensor = local.setdefault(info.name, Variable(info.name))
        if isinstance(tensor, Constant):
            tensor.overridable = overriding
        graph.inputs.append(tensor)
    for node in proto.node:
        for name in filter(None, node.output):
            define(Variable(name))
    for name in local:
        if not isinstance(name, str):
            raise InputError(f"the tensor name {name!r} is not UTF-8")
    for info in (*proto.value_info, *proto.input, *proto.output):
        declared = local.get(info.name)
        if isinstance(declared, Variable):
            set_type(declared, info.type)
    return local


def _plain_value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.ref_attr_name or attribute.type == AttributeProto.UNDEFINED:
        return attribute
    return onnx.helper.get_attribute_value(attribute)
