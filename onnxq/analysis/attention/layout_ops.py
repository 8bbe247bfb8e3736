"""The nodes that only move or scale values, and do so in one way at every length.

Probes are short. They can vouch for a chain of such nodes, but not for one that starts to clip or
to drop tokens at some size, so no other node is ever taken into the op.
"""

from collections.abc import Iterator

import numpy as np

from onnxq.analysis.attention.records import NodeInput
from onnxq.analysis.probes import Prober, reads_only_shape
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor, ops
from onnxq.graph.evaluator import FLOAT_TYPES
from onnxq.graph.ir import producer

# What a scale such as 1 / sqrt(head size) is computed with.
_SCALE_OPS = (
    *("Shape", "Slice", "Gather", "Sqrt", "Pow", "Reciprocal", "Mul", "Div"),
    *ops.VIEWS,
    *ops.CASTS,
)
_ENDLESS = 2**31 - 1


def is_copy(node: Node) -> bool:
    return node.is_op("Identity", "Concat") and len(node.inputs) == 1


def is_view(prober: Prober, node: Node) -> bool:
    """Whether the result has the first input's values, in the same order."""
    if node.is_op(*ops.CASTS):
        ends = (node.inputs[0], node.outputs[0])
        return all(prober.pair[0].type(tensor).dtype in FLOAT_TYPES for tensor in ends)
    return node.is_op(*ops.VIEWS) and _ignores_input_values(prober, node)


def is_move(prober: Prober, node: Node) -> bool:
    """Whether each value of the result is one of the first input's."""
    if node.is_op(*ops.CUTS):
        return _ignores_input_values(prober, node) and _cuts_fixed_axes(prober, node)
    if node.is_op("Concat"):
        return len(set(node.inputs)) == 1
    return is_view(prober, node) or (
        node.is_op(*ops.REARRANGEMENTS) and _ignores_input_values(prober, node)
    )


def _ignores_input_values(prober: Prober, node: Node) -> bool:
    behind = (source for tensor in node.inputs[1:] for source in prober.behind(tensor))
    return not any(
        tensor in prober.activations or tensor in prober.inputs.tensors for tensor in behind
    )


def _cuts_fixed_axes(prober: Prober, node: Node) -> bool:
    first, second = (probe.shape(node.inputs[0]) for probe in prober.pair)
    if node.op != "Slice":
        axis = node.attrs.get("axis", 0)
        return first[axis] == second[axis]
    starts, ends, axes, steps = (
        None if tensor is None else prober.pair[0].value(tensor)
        for tensor in map(node.input, (1, 2, 3, 4))
    )
    assert starts is not None and ends is not None
    is_whole = (starts == 0) & (ends >= _ENDLESS) & (True if steps is None else steps == 1)
    cut = (np.arange(len(starts)) if axes is None else axes)[~is_whole]
    return all(first[axis] == second[axis] for axis in cut)


def number(prober: Prober, tensor: Tensor) -> float | None:
    """The value of a scalar that is the same whatever the inputs are."""
    if tensor in prober.activations:
        return None
    computed = [t for t in prober.behind(tensor) if not prober.model.constants.is_fixed(t)]
    if not all((node := producer(t)) and node.is_op(*_SCALE_OPS) for t in computed):
        return None
    try:
        first, second = (probe.value(tensor) for probe in prober.pair)
    except Unproved:
        return None
    return float(first.item()) if first.size == second.size == 1 and first == second else None


def scaling(prober: Prober, node: Node) -> tuple[NodeInput, float] | None:
    """For a node that multiplies by a positive number: its other operand, and that number."""
    for position in {"Mul": (0, 1), "Div": (0,)}.get(node.op, ()) if not node.domain else ():
        factor = number(prober, node.inputs[1 - position])
        if factor and 0 < factor < np.inf:
            return NodeInput(node, position), factor if node.op == "Mul" else 1 / factor
    return None


def value_readers(tensor: Tensor) -> list[Node]:
    return [node for node in dict.fromkeys(tensor.outputs) if _reads_values(node, tensor)]


def _reads_values(node: Node, tensor: Tensor) -> bool:
    is_type_only = node.is_op("CastLike") and node.inputs[0] is not tensor
    return not reads_only_shape(node) and not is_type_only


def is_dead_end(node: Node) -> bool:
    """A rewrite keeps such a node, and with it all that it reads."""
    return not any(tensor.outputs for tensor in node.outputs)


def moves_after(prober: Prober, tensor: Tensor) -> Iterator[Tensor]:
    """A tensor, and what it is moved to for as long as nothing else needs it."""
    yield tensor
    while not tensor.is_output and tensor not in prober.changed:
        readers = value_readers(tensor)
        if len(readers) != 1 or len(readers[0].outputs) != 1 or readers[0].inputs[0] is not tensor:
            return
        if readers[0].graph is not tensor.inputs[0].graph or not is_move(prober, readers[0]):
            return
        tensor = readers[0].outputs[0]
        yield tensor
