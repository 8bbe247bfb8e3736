"""The nodes that only move or scale values, and do so in one way at every length.

A move may regroup axes, and may cut or repeat those of a fixed length. It never cuts, pads or
splits the batch or the tokens, as their symbolic shapes show. Where each value then goes does not
depend on the sizes, so two probes settle it. No other node is taken into the op.
"""

from collections.abc import Iterator

import numpy as np

from onnxq.analysis.attention.records import NodeInput
from onnxq.analysis.probes import Prober, reads_only_shape
from onnxq.analysis.symbolic.polynomials import product
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor, ops
from onnxq.graph.evaluator import FLOAT_TYPES


def is_copy(node: Node) -> bool:
    return node.is_op("Identity", "Concat") and len(node.inputs) == 1


def is_view(prober: Prober, node: Node) -> bool:
    """Whether the result has the first input's values, in the same order."""
    if not node.is_op(*ops.CASTS, *ops.VIEWS):
        return False
    symbolic, old, new = prober.symbolic, node.inputs[0], node.outputs[0]
    if node.op in ops.CASTS:
        return symbolic.dtype(old) in FLOAT_TYPES and symbolic.dtype(new) in FLOAT_TYPES
    return product(symbolic.shape(old)) == product(symbolic.shape(new))


def is_move(prober: Prober, node: Node) -> bool:
    """Whether each value of the result is one of the first input's."""
    if node.is_op("Transpose"):
        return True
    if node.is_op("Expand", "Tile"):
        return keeps_free_axes(prober, node)
    if node.is_op("Concat"):
        return len(set(node.inputs)) == 1 and keeps_free_axes(prober, node)
    if node.is_op(*ops.CUTS):
        return _cuts_fixed_axes(prober, node)
    return is_view(prober, node)


def keeps_free_axes(prober: Prober, node: Node) -> bool:
    """Whether only axes of a fixed length differ between the first input and the result."""
    old, new = prober.symbolic.shape(node.inputs[0]), prober.symbolic.shape(node.outputs[0])
    old = (1,) * (len(new) - len(old)) + old
    return all(
        before == after or (isinstance(before, int) and isinstance(after, int))
        for before, after in zip(old, new, strict=True)
    )


def _cuts_fixed_axes(prober: Prober, node: Node) -> bool:
    symbolic = prober.symbolic
    shape = symbolic.shape(node.inputs[0])
    is_constant = all(symbolic.constant(t) is not None for t in node.inputs[1:] if t.name)
    if node.op != "Slice":
        return is_constant and isinstance(shape[node.attrs.get("axis", 0)], int)
    for axis, span in symbolic.elements.spans(node).items():
        is_whole = span is not None and (span.start, span.length) == (0, shape[axis])
        if not (is_whole or (is_constant and isinstance(shape[axis], int))):
            return False
    return True


def number(prober: Prober, tensor: Tensor) -> float | None:
    """The value of a scalar that is the same whatever the inputs are."""
    known = prober.symbolic.constant(tensor)
    if known is None or known.size != 1:
        return None
    try:
        return float(prober.pair[0].value(tensor).item())  # as the probes compute it, in float64
    except Unproved:
        return None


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
