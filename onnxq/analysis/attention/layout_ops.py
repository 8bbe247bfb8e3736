"""The nodes that only move or scale values, and do so in one way at every length.

Probes are short. They can vouch for a chain of such nodes, but not for one that starts to clip or
to drop tokens at some size, so no other node is ever taken into the op.
"""

from collections.abc import Iterator

import numpy as np

from onnxq.analysis.attention.records import Slot, Unproved
from onnxq.analysis.probes import Prober, reads_only_shape
from onnxq.graph import Node, Tensor
from onnxq.graph.ir import producer
from onnxq.graph.matrices import FLOAT_TYPES

_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_REARRANGEMENTS = ("Transpose", "Expand", "Tile")
_CASTS = ("Cast", "CastLike")
# What a scale such as 1 / sqrt(head size) is computed with.
_SCALE_OPS = (
    *("Shape", "Slice", "Gather", "Sqrt", "Pow", "Reciprocal", "Mul", "Div"),
    *_VIEWS,
    *_CASTS,
)
_ENDLESS = 2**31 - 1


def is_copy(node: Node) -> bool:
    return node.is_op("Identity", "Concat") and len(node.inputs) == 1


def is_view(bench: Prober, node: Node) -> bool:
    """Whether the result has the first input's values, in the same order."""
    if node.is_op(*_CASTS):
        ends = (node.inputs[0], node.outputs[0])
        return all(bench.pair[0].type(tensor).dtype in FLOAT_TYPES for tensor in ends)
    return node.is_op(*_VIEWS) and _ignores_input_values(bench, node)


def is_move(bench: Prober, node: Node) -> bool:
    """Whether each value of the result is one of the first input's."""
    if node.is_op("Slice", "Gather", "Split"):
        return _ignores_input_values(bench, node) and _cuts_fixed_axes(bench, node)
    if node.is_op("Concat"):
        return len(set(node.inputs)) == 1
    return is_view(bench, node) or (
        node.is_op(*_REARRANGEMENTS) and _ignores_input_values(bench, node)
    )


def _ignores_input_values(bench: Prober, node: Node) -> bool:
    behind = (source for tensor in node.inputs[1:] for source in bench.behind(tensor))
    return not any(tensor in bench.data or tensor in bench.inputs.tensors for tensor in behind)


def _cuts_fixed_axes(bench: Prober, node: Node) -> bool:
    first, second = (probe.shape(node.inputs[0]) for probe in bench.pair)
    if node.op != "Slice":
        axis = node.attrs.get("axis", 0)
        return first[axis] == second[axis]
    starts, ends, axes, steps = (
        None if tensor is None else bench.pair[0].value(tensor)
        for tensor in map(node.input, (1, 2, 3, 4))
    )
    assert starts is not None and ends is not None
    is_whole = (starts == 0) & (ends >= _ENDLESS) & (True if steps is None else steps == 1)
    cut = (np.arange(len(starts)) if axes is None else axes)[~is_whole]
    return all(first[axis] == second[axis] for axis in cut)


def number(bench: Prober, tensor: Tensor) -> float | None:
    """The value of a scalar that is the same whatever the inputs are."""
    if tensor in bench.data:
        return None
    computed = [t for t in bench.behind(tensor) if not bench.model.constants.is_fixed(t)]
    if not all((node := producer(t)) and node.is_op(*_SCALE_OPS) for t in computed):
        return None
    try:
        first, second = (probe.value(tensor) for probe in bench.pair)
    except Unproved:
        return None
    return float(first.item()) if first.size == second.size == 1 and first == second else None


def scaling(bench: Prober, node: Node) -> tuple[Slot, float] | None:
    """For a node that multiplies by a positive number: its other operand, and that number."""
    for position in {"Mul": (0, 1), "Div": (0,)}.get(node.op, ()) if not node.domain else ():
        factor = number(bench, node.inputs[1 - position])
        if factor and 0 < factor < np.inf:
            return Slot(node, position), factor if node.op == "Mul" else 1 / factor
    return None


def value_readers(tensor: Tensor) -> list[Node]:
    return [node for node in dict.fromkeys(tensor.outputs) if _reads_values(node, tensor)]


def _reads_values(node: Node, tensor: Tensor) -> bool:
    is_type_only = node.is_op("CastLike") and node.inputs[0] is not tensor
    return not reads_only_shape(node) and not is_type_only


def is_dead_end(node: Node) -> bool:
    """A rewrite keeps such a node, and with it all that it reads."""
    return not any(tensor.outputs for tensor in node.outputs)


def moves_after(bench: Prober, tensor: Tensor) -> Iterator[Tensor]:
    """A tensor, and what it is moved to for as long as nothing else needs it."""
    yield tensor
    while not tensor.is_output and tensor not in bench.changed:
        readers = value_readers(tensor)
        if len(readers) != 1 or len(readers[0].outputs) != 1 or readers[0].inputs[0] is not tensor:
            return
        if readers[0].graph is not tensor.inputs[0].graph or not is_move(bench, readers[0]):
            return
        tensor = readers[0].outputs[0]
        yield tensor
