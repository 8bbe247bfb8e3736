"""Attention sinks: one more score in each head's softmax, which takes weight but has no value."""

from typing import NamedTuple

import numpy as np

from onnxq.analysis.attention.bias import HIDDEN
from onnxq.analysis.attention.layout_ops import is_view
from onnxq.analysis.probes import Prober
from onnxq.analysis.symbolic.polynomials import Shape
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor, ops
from onnxq.graph.ir import producer

# The masks' proofs take a hidden score to be far below every other, so below the sinks too.
_LARGEST_SINK = -HIDDEN / 10


class SinkColumn(NamedTuple):
    """A column that a Concat joins to the scores."""

    sinks: np.ndarray  # float32, one for each head
    scores_shape: Shape  # without the column
    scores_start: int  # 1 if the column comes first, and else 0


def constant_sinks(prober: Prober, tensor: Tensor) -> np.ndarray:
    """The values of a constant that a Cast or an Expand may have passed on. Raises Unproved."""
    while (values := prober.symbolic.constant(tensor)) is None:
        node = producer(tensor)
        is_passed_on = node and (
            node.is_op("Expand") or (node.is_op(*ops.CASTS) and is_view(prober, node))
        )
        if not node or not is_passed_on or tensor in prober.changed:
            raise Unproved("its sinks are not constant")
        tensor = node.inputs[0]
    if not np.all(np.abs(values.astype(np.float64)) <= _LARGEST_SINK):
        raise Unproved(f"its sinks are not within ±{_LARGEST_SINK:.0f}")
    return values.astype(np.float32)


def joined_column(prober: Prober, join: Node, scores: Tensor) -> SinkColumn:
    """For a Concat that reads the scores. Raises Unproved unless it adds a sink to each head."""
    position, shape = join.inputs.index(scores), prober.symbolic.shape(scores)
    if len(join.inputs) != 2 or len(shape) != 4 or join.attrs["axis"] not in (3, -1):
        raise Unproved("the fused op has nothing like its Concat node")
    column, heads = join.inputs[1 - position], shape[1]
    if prober.symbolic.shape(column)[-1] != 1 or not isinstance(heads, int):
        raise Unproved("its sinks are not one column for each head")
    values = constant_sinks(prober, column)
    values = values.reshape((1, 1, 1, 1, *values.shape)[-4:])
    if not np.all(values == values[:1, :, :1]):
        raise Unproved("its sinks differ from token to token, or from row to row")
    return SinkColumn(np.broadcast_to(values[0, :, 0, 0], heads), shape, position)


def drops_column(prober: Prober, node: Node, column: SinkColumn) -> bool:
    """Whether a Slice takes all of the weights but the sinks'."""
    spans = prober.symbolic.elements.spans(node)
    last_axis = len(prober.symbolic.shape(node.inputs[0])) - 1
    span = spans.get(last_axis)
    if span is None or len(spans) > 1 or span.may_overrun:
        return False
    return (span.start, span.step, span.length) == (column.scores_start, 1, column.scores_shape[-1])
