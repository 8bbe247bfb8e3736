"""Make a graph score only the tokens that the loop asks for, which is mostly the last.

The nodes between the last attention and the logits treat each token alone, so they can be given
those tokens alone. That is the head, and in most models the last layer's output projection and MLP
too. The walk back from the logits stops at a node that it does not know, or whose result is read
elsewhere; there a Gather picks the tokens.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from onnxq.decoding.step_graph import add_input
from onnxq.graph import Model, Node, Tensor, Variable, ops
from onnxq.graph.constants import stored_proto
from onnxq.graph.edit import Builder
from onnxq.graph.ir import producer
from onnxq.model.token_inputs import SCORED

Slots = list[int]  # those of a node's inputs that have a row for each token


def score_chosen_tokens(model: Model, logits: str) -> None:
    """Afterwards the output `logits` has only the tokens that the input SCORED picks."""
    output = next(tensor for tensor in model.graph.outputs if tensor.name == logits)
    if producer(output) is None or output.outputs:
        return
    tail = _tail(model, output) or {_end_with_identity(model, output): [0]}
    build = Builder(model, model.graph, SCORED)
    scored = add_input(model, SCORED, np.int64, (None,))
    narrowed = {tensor for node in tail for tensor in node.outputs}
    picked: dict[Tensor, Tensor] = {}
    for node, slots in tail.items():
        for slot in slots:
            if (tensor := node.inputs[slot]) in narrowed:
                continue
            if tensor not in picked:
                picked[tensor] = build.op("Gather", tensor, scored, axis=-2)
            node.inputs[slot] = picked[tensor]
    for tensor in narrowed:
        tensor.declare = tensor.dtype is not None
        if tensor.shape and len(tensor.shape) >= 2:
            tensor.shape = (*tensor.shape[:-2], None, tensor.shape[-1])


def _end_with_identity(model: Model, output: Variable) -> Node:
    every_token = Variable(model.fresh_name(f"{output.name}.every_token"))
    last = output.inputs[0]
    last.outputs[last.outputs.index(output)] = every_token
    model.graph.layer([every_token], [output], op="Identity")
    return model.graph.nodes[-1]


def _tail(model: Model, logits: Tensor) -> dict[Node, Slots]:
    """The nodes that need only the scored tokens."""
    readers_in_tail = Counter([logits])
    tail = {}
    for node, slots in reversed(list(_token_wise_nodes(model))):
        readers = {t: len(t.outputs) + t.is_output for t in node.outputs if t.name}
        if any(readers.values()) and all(readers[t] == readers_in_tail[t] for t in readers):
            tail[node] = slots
            readers_in_tail.update(node.inputs[slot] for slot in slots)
    return tail


def _token_wise_nodes(model: Model) -> Iterator[tuple[Node, Slots]]:
    """Broadcasting aligns axes from the right, so tokens are the last axis but one throughout."""
    has_rows: set[Tensor] = set()
    for node in model.graph.toposort().nodes:
        slots = _token_slots(node)
        known = [node.inputs[slot] in has_rows for slot in slots]
        # A lone operand has the result's axes. One of several might be a vector.
        if len(slots) == 1 or (slots and all(known)):
            yield node, slots
        makes_rows = any(known) or node.key in ops.ATTENTION or _is_embedding(model, node)
        has_rows.update(t for t in node.outputs if makes_rows or _declares_rows(t))


def _declares_rows(tensor: Tensor) -> bool:
    shape = tensor.shape or ()
    return _weight_rank(tensor) is None and shape[-2:-1] not in ((), (1,))  # 1 is broadcast


def _is_embedding(model: Model, node: Node) -> bool:
    if node.is_op("Gather") and _weight_rank(node.inputs[0]) == 2:
        indices = node.inputs[1]
        return indices in model.graph.inputs and len(indices.shape or ()) == 2
    return node.is_op("QuantGather", domain=ops.DOMAIN)


def _token_slots(node: Node) -> Slots:
    """Empty if the node may mix tokens."""
    given = [slot for slot in range(len(node.inputs)) if node.input(slot)]
    if node.key in ops.QUANTIZED_MATMULS:
        has_residual = node.domain == ops.DOMAIN and ops.RESIDUAL_INPUT in given
        return [0, ops.RESIDUAL_INPUT] if has_residual else [0]
    if node.is_op("MatMul"):
        return [] if _weight_rank(node.inputs[1]) == 1 else [0]  # a vector drops an axis
    is_norm = node.key in ops.NORMS and node.attrs.get("axis", -1) == -1
    if is_norm or (node.op in ops.ELEMENTWISE and node.domain in ("", ops.MICROSOFT)):
        return [slot for slot in given if _weight_rank(node.inputs[slot]) not in (0, 1)]
    return []


def _weight_rank(tensor: Tensor) -> int | None:
    stored = stored_proto(tensor)
    return None if stored is None else len(stored.dims)
