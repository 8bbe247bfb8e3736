"""Turn terms on the scores into one bias that gives the same weights as the graph.

Adding a term is the same as adding a bias. Where(condition, scores, fill) is not: it discards the
score, which shows in a row whose every key is hidden, because the graph then takes the values'
mean. A bias does the same only if it is so large that float32 rounds the score away.
"""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from onnxq.analysis.attention.records import Conversion, ScoreTerm
from onnxq.analysis.probes import Prober, read_by
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor, ops
from onnxq.graph.ir import producer

HIDDEN = -9e3  # a score this far down has a weight of exactly 0; graphs use -10,000 or less
ABSORBING = -1e30  # adding a score to this leaves it as it is
_LARGEST_COUNT = 2.0**24  # for a length, a position or a flag of a padding mask
_SCORE = 100.0  # for a MatMul of activations, such as DeBERTa's scores of relative positions
_MOVES = ops.VIEWS | ops.CASTS | ops.REARRANGEMENTS | ops.CUTS | {"GatherElements", "GatherND"}


def exact_bias(prober: Prober, terms: Sequence[ScoreTerm], dtype: np.dtype) -> list[ScoreTerm]:
    """The terms as they must be computed, in order, for an op of this type. Raises Unproved."""
    if any(term.use != "add" and term.fill * term.factor > HIDDEN for term in terms):
        raise Unproved("its mask is scaled until it no longer hides")
    if all(term.use == "floor" for term in terms):
        return []
    for term in terms:
        own_type = prober.symbolic.dtype(term.feed.source.tensor)
        if term.use == "add" and not np.can_cast(own_type, dtype):
            raise Unproved(f"its bias is {own_type}, which {dtype} attention would round")

    fills = {term.fill * term.factor for term in terms if term.use in ("keep", "hide", "floor")}
    if dtype == np.float16 and fills - {-math.inf}:
        raise Unproved("a float16 bias cannot replace scores as its mask does")
    if any(fill > ABSORBING for fill in fills):
        # The fill can be lowered if it is the only one, comes last and is far below the rest.
        added = [term for term in terms if term.use not in ("keep", "hide")]
        is_last = list(terms[: len(added)]) == added
        if len(fills) > 1 or not is_last or not stays_hidden(prober, max(fills), added):
            raise Unproved("its masks hide scores in ways that no one bias can express")
        replacing = [term._replace(fill=ABSORBING, factor=1.0) for term in terms[len(added) :]]
        terms = [*added, *replacing]

    def typed(term: ScoreTerm) -> ScoreTerm:
        wanted = dtype if term.use in ("add", "floor") else np.dtype(bool)
        return term._replace(feed=prober.as_type(term.feed, wanted))

    return [typed(term) for term in terms]


def with_lowest_hidden(prober: Prober, terms: list[ScoreTerm], dtype: np.dtype) -> list[ScoreTerm]:
    """For the standard Attention node, in which ONNX Runtime takes the lowest number for -inf."""
    lowest = ml_dtypes.finfo(dtype).min
    limit = -float(lowest)  # in float16, a larger magnitude would overflow as it is compared
    hiding = [
        ScoreTerm(term.feed.then(Conversion("compare", ("Greater", lowest))), "keep", -math.inf)
        for term in terms
        if term.use == "add" and _largest_magnitude(prober, term.feed.source.tensor) >= limit
    ]
    return [*terms, *hiding]


def stays_hidden(prober: Prober, level: float, others: Sequence[ScoreTerm]) -> bool:
    """Whether a score that is hidden at this level stays far below every score that is not."""
    if any(term.use != "add" for term in others):
        return False
    reach = sum(
        _largest_magnitude(prober, term.feed.source.tensor) * term.factor for term in others
    )
    return level == -math.inf or level + 2 * reach <= HIDDEN


def _largest_magnitude(prober: Prober, tensor: Tensor) -> float:
    """A bound on a tensor's values, or infinity."""
    bounds: dict[Tensor, float] = {}
    pending = [tensor]
    while pending:
        current, node = pending[-1], producer(pending[-1])
        known = prober.symbolic.constant(current)
        operands = _bounding_operands(node) if node and known is None else []
        if missing := [operand for operand in operands if operand not in bounds]:
            pending += missing
            continue
        if known is not None:
            bounds[current] = float(np.abs(known.astype(np.float64)).max(initial=0))
        elif prober.symbolic.dtype(current) == np.bool_:
            bounds[current] = 1
        elif node is None:
            is_count = prober.symbolic.dtype(current).kind in "iu"
            bounds[current] = _LARGEST_COUNT if is_count else math.inf
        elif node.is_op("MatMul") and current in prober.activations:
            bounds[current] = _SCORE
        else:
            bounds[current] = _bound(prober, node, [bounds[operand] for operand in operands])
        pending.pop()
    return bounds[tensor]


def _bounding_operands(node: Node) -> list[Tensor]:
    if node.is_op(*_MOVES, "CumSum", "Div", "Abs", "Neg", "Relu"):
        return node.inputs[:1]
    if node.is_op("Add", "Sub", "Mul", "Min", "Max", "Concat", "Range"):
        return read_by(node)
    return node.inputs[1:] if node.is_op("Where") else []


def _bound(prober: Prober, node: Node, operands: list[float]) -> float:
    if node.is_op(*ops.SHAPE_READERS):
        return _LARGEST_COUNT
    if not operands:
        return math.inf
    if node.op == "Div":
        divisor = prober.symbolic.constant(node.inputs[1])
        smallest = 0 if divisor is None else float(np.abs(divisor.astype(np.float64)).min())
        return operands[0] / smallest if smallest else math.inf
    if node.op == "CumSum":
        return operands[0] * _LARGEST_COUNT
    if node.op == "Mul":
        return math.prod(operands) if all(operands) else 0
    return sum(operands) if node.op in ("Add", "Sub") else max(operands)
