"""Keep the subgraphs of ONNX Runtime's BeamSearch, GreedySearch and Sampling running.

These ops hand one list of outer values to all their subgraphs, and fail if one does not read them
all. A rewrite stores weights in the main graph, which breaks that. So here each subgraph gets its
own initializers, which point at the same bytes of the data file.
"""

import onnx

from onnxq.graph import Constant, Graph, Model, Node, Tensor, Variable
from onnxq.graph.constants import Constants, ancestors
from onnxq.graph.ir import producer
from onnxq.graph.ops import MICROSOFT


def move_constants_inside(model: Model) -> None:
    """Leaves the outer constants unread, for `Graph.cleanup` to remove."""
    for search in [node for node in model.nodes() if node.domain == MICROSOFT]:
        captured = {body: _outer_values(body) for body in search.bodies()}
        if len(set(map(frozenset, captured.values()))) > 1:
            constants = Constants(model.graph, model.opset)  # the model's own predates the passes
            for body, tensors in captured.items():
                _copy_into(body, [tensor for tensor in tensors if constants.is_fixed(tensor)])


def _outer_values(body: Graph) -> list[Tensor]:
    own = {tensor for graph in body.graphs() for tensor in (*graph.inputs, *graph.initializers)}
    own.update(tensor for node in body.walk() for tensor in node.outputs)
    read = dict.fromkeys(tensor for node in body.walk() for tensor in node.inputs)
    return [tensor for tensor in read if tensor.name and tensor not in own]


def _copy_into(body: Graph, constants: list[Tensor]) -> None:
    readers = list(body.walk())
    copies: dict[Tensor, Tensor] = {}
    for tensor in (needed for constant in constants for needed in ancestors(constant, copies)):
        if tensor in copies:
            continue
        if isinstance(tensor, Constant):
            proto = onnx.TensorProto()
            proto.CopyFrom(tensor.proto)
            proto.name = body.fresh_name(tensor.name)
            copies[tensor] = body.add_constant(proto)
        elif node := producer(tensor):
            copies |= _copy_node(body, node, copies)
    for node in readers:
        node.inputs = [copies.get(tensor, tensor) for tensor in node.inputs]


def _copy_node(body: Graph, node: Node, copies: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    inputs = [copies.get(tensor, tensor) for tensor in node.inputs]
    outputs = [Variable(tensor.name and body.fresh_name(tensor.name)) for tensor in node.outputs]
    name = body.fresh_name(node.name or node.op)
    kind = {"domain": node.domain, "attrs": node.attrs, "source": node.source}
    body.layer(inputs, outputs, op=node.op, name=name, **kind)
    return dict(zip(node.outputs, outputs, strict=True))
