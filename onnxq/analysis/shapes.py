"""What is known of tensors' shapes for every input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from onnxq.analysis.column_cuts import CUTS, cut_columns
from onnxq.analysis.probes import Prober
from onnxq.analysis.unproved import MISFITS, Unproved
from onnxq.graph import Tensor, ops
from onnxq.graph.ir import producer
from onnxq.graph.matrices import RoutedLinear

_UNNAMED = {None, "", "?", -1}
_MOST_STEPS = 32


def _shapes(prober: Prober, *tensors: Tensor) -> Iterator[list[tuple[object, ...]]]:
    """Their shapes as the graph declares them, and then as formulas, which take more work."""
    if all(t.shape is not None and _UNNAMED.isdisjoint(t.shape) for t in tensors):
        yield [tuple(tensor.shape) for tensor in tensors]
    with suppress(Unproved):
        yield [tuple(prober.symbolic.shape(tensor)) for tensor in tensors]


def have_one_shape(prober: Prober, first: Tensor, second: Tensor) -> bool:
    return any(one == other for one, other in _shapes(prober, first, second))


def rank_of(prober: Prober, tensor: Tensor) -> int | None:
    if tensor.shape is not None:
        return len(tensor.shape)
    return next((len(shape) for (shape,) in _shapes(prober, tensor)), None)


def has_rows_of_choices(
    prober: Prober, routed: RoutedLinear, others: Sequence[RoutedLinear]
) -> bool:
    """Whether the experts' input is shaped as their choices are, with rows of K.

    The routing flattens its input, and so takes other shapes too, which the fused ops do not.
    """
    rank, k = rank_of(prober, routed.chosen), routed.stack.k
    if routed.per_choice:
        before = (other for other in others if other.chosen is routed.chosen and not other.weights)
        widths: dict[Tensor, int | None] = {other.output: other.stack.n for other in before}
        with suppress(Unproved, *MISFITS):
            if _width(prober, routed.input, widths, rank and rank + 1, _MOST_STEPS) == k:
                return True
    elif rank == 2 and _is_matrix(prober, routed.input, k):
        return True  # a list of tokens, which the routing takes as it is
    return any(
        rows == (*(choices if routed.per_choice else choices[:-1]), k)
        for rows, choices in _shapes(prober, routed.input, routed.chosen)
    )


def _is_matrix(prober: Prober, tensor: Tensor, width: int) -> bool:
    """Inference gives even a Reshape no shape once an unknown op has lost it the type."""
    shape, node = tensor.shape, producer(tensor)
    if shape is None and node and node.is_op("Reshape"):
        shape = prober.model.constants.fixed_value(node.input(1))
    return shape is not None and list(shape[1:]) == [width]


def _width(
    prober: Prober, tensor: Tensor, widths: dict[Tensor, int | None], rank: int | None, steps: int
) -> int | None:
    """The last axis of a tensor that has the leading axes of those in `widths`, which grows."""
    if tensor in widths:
        return widths[tensor]
    node, constants = producer(tensor), prober.model.constants
    widths[tensor] = None
    if node is None or not steps or constants.is_constant(tensor):
        return None
    if node.op not in (*ops.ELEMENTWISE, *CUTS):
        return None
    if node.is_op(*CUTS):
        if whole := _width(prober, node.inputs[0], widths, rank, steps - 1):
            parts = cut_columns(constants, node, range(whole), rank)
            widths.update(zip(node.outputs, map(len, parts), strict=True))
        return widths[tensor]
    sizes = set()
    for operand in (operand for operand in node.inputs if operand.name):
        value = constants.fixed_value(operand)
        if value is None or value.ndim > 1:
            sizes.add(_width(prober, operand, widths, rank, steps - 1))
        elif value.size != 1:
            sizes.add(value.size)
    widths[tensor] = sizes.pop() if len(sizes) == 1 else None
    return widths[tensor]
