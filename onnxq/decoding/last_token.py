"""Make a graph score only the last token that it is fed.

The nodes between the last attention and the logits treat each token alone, so they can be given the
last token alone. That is the head, and in most models the last layer's output product and MLP too.
The walk back from the logits stops at a node that it does not know, or whose result is read
elsewhere; there a Gather picks the last token.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper

from onnxq.graph.storage import all_nodes
from onnxq.model.ports import graph_port

_LAST_ROW = "onnxq.last_row"

# The inputs that have a row for each token. The others are weights.
_OUR_PRODUCT = (0, 5)
_TOKEN_INPUTS = {
    "Int4MatMul": _OUR_PRODUCT,
    "Int8MatMul": _OUR_PRODUCT,
    "QuantMatMul": _OUR_PRODUCT,
    "MatMul": (0,),
    "MatMulNBits": (0,),
    "SkipLayerNormalization": (0, 1),
    "SkipSimplifiedLayerNormalization": (0, 1),
}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_ELEMENTWISE = {"Add", "Cast", "Div", "Gelu", "Identity", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"}
_DOMAINS = {"", "ai.onnx", "ai.onnxq", "com.microsoft"}


def keep_last_token(graph: onnx.GraphProto, logits: str) -> None:
    """Afterwards the output `logits` is [batch, 1, vocabulary]."""
    tail = _tail(graph, logits)
    if not tail:
        _end_with_identity(graph, logits)
        tail = {len(graph.node) - 1: [0]}
    narrowed = {name for index in tail for name in graph.node[index].output}
    last_row = helper.make_tensor(_LAST_ROW, onnx.TensorProto.INT64, [1], [-1])
    nodes = [helper.make_node("Constant", [], [_LAST_ROW], value=last_row)]
    picked = set()
    for index, node in enumerate(graph.node):
        for slot in tail.get(index, ()):
            name = node.input[slot]
            if name in narrowed:
                continue
            node.input[slot] = f"{name}.{_LAST_ROW}"
            if name not in picked:
                picked.add(name)
                nodes.append(
                    helper.make_node("Gather", [name, _LAST_ROW], [node.input[slot]], axis=-2)
                )
        nodes.append(node)
    replace_all(graph.node, nodes)
    replace_all(graph.value_info, [v for v in graph.value_info if v.name not in narrowed])
    for value in graph.output:
        if value.name == logits and value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[1].dim_value = 1


def replace_all(field: Any, items: list) -> None:
    """Set a repeated field of a proto to `items`, which may come from it."""
    del field[:]
    field.extend(items)


def _end_with_identity(graph: onnx.GraphProto, logits: str) -> None:
    every_token = f"{logits}.onnxq.every_token"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [every_token if name == logits else name for name in names]
    graph.node.append(helper.make_node("Identity", [every_token], [logits]))


def _tail(graph: onnx.GraphProto, logits: str) -> dict[int, list[int]]:
    """The nodes that need only the last token, by index, each with the inputs that hold tokens."""
    readers = Counter(name for node in all_nodes(graph.node) for name in node.input)
    readers.update(value.name for value in graph.output)
    readers_in_tail = Counter([logits])
    tail = {}
    for index, slots in reversed(list(_token_wise_nodes(graph))):
        node = graph.node[index]
        results = [name for name in node.output if name and readers[name]]
        if results and all(readers[name] == readers_in_tail[name] for name in results):
            tail[index] = slots
            readers_in_tail.update(node.input[slot] for slot in slots)
    return tail


def _token_wise_nodes(graph: onnx.GraphProto) -> Iterator[tuple[int, list[int]]]:
    """Broadcasting aligns axes from the right, so tokens are the last axis but one throughout."""
    ranks = {value.name: len(graph_port(value).shape) for value in graph.value_info}
    weights = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    has_rows = {name for name, rank in ranks.items() if rank >= 2 and name not in weights}
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            weights[node.output[0]] = len(node.attribute[0].t.dims)
        slots = _token_slots(node, weights)
        known = [node.input[slot] in has_rows for slot in slots]
        # A lone operand has the result's axes. One of several might be a vector.
        if len(slots) == 1 or (slots and all(known)):
            yield index, slots
        if any(known) or node.op_type in ("Attention", "GroupQueryAttention", "QuantGather"):
            has_rows.update(node.output)
        elif node.op_type == "Gather" and weights.get(node.input[0]) == 2:  # an embedding
            has_rows.update(node.output if _is_matrix_input(graph, node.input[1]) else ())


def _is_matrix_input(graph: onnx.GraphProto, name: str) -> bool:
    return any(value.name == name and len(graph_port(value).shape) == 2 for value in graph.input)


def _token_slots(node: onnx.NodeProto, weight_ranks: dict[str, int]) -> list[int]:
    """Empty if the node may mix tokens."""
    given = [slot for slot, name in enumerate(node.input) if name]
    by_vector = node.op_type == "MatMul" and weight_ranks.get(node.input[1]) == 1  # drops an axis
    if node.domain not in _DOMAINS or by_vector:
        return []
    if node.op_type in _TOKEN_INPUTS:
        return [slot for slot in _TOKEN_INPUTS[node.op_type] if slot in given]
    last_axis = all(a.i == -1 for a in node.attribute if a.name == "axis")
    if node.op_type in _ELEMENTWISE or (node.op_type in _NORMS and last_axis):
        return [slot for slot in given if weight_ranks.get(node.input[slot]) not in (0, 1)]
    return []
