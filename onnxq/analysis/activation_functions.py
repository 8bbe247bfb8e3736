"""Recognize an activation function or a gate by its formula, however the graph spells it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxq.analysis import formulas
from onnxq.analysis.formulas import Columns, Curve, Formula, FormulaReader, clamp, sigmoid
from onnxq.analysis.unproved import MISFITS, Unproved
from onnxq.graph import Model, Node, Tensor
from onnxq.graph.ops import MICROSOFT

_FUNCTIONS: dict[str, Callable[[Formula], Formula]] = {
    "relu": lambda x: clamp(x, low=0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": formulas.gelu,
    "gelu_tanh": formulas.gelu_tanh,
}
GATES = ("silu", "gelu", "gelu_tanh")  # those that our ops have
_MOST_SIZE_NODES = 24


class Clamped(NamedTuple):
    """GPT-OSS's gate, which is also the general form of QMoE's."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    def __call__(self, gate: Formula, up: Formula) -> Formula:
        gate, up = clamp(gate, high=self.limit), clamp(up, -self.limit, self.limit)
        return gate * sigmoid(gate * self.alpha) * (up + self.beta)


@dataclass(frozen=True, eq=False)
class Activation:
    """f(x), or a gate: f(half of the columns) × the other half."""

    name: str  # "relu", "silu", "gelu" or "gelu_tanh"; for a gate also "clamped"
    nodes: list[Node]  # in order; the last one makes the result
    rows: np.ndarray | None = None  # of a gate: the order of columns that puts gate and up in turn
    clamped: Clamped = field(default_factory=Clamped)

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].outputs[0]


def find_activation(
    model: Model,
    sources: Sequence[Tensor],
    width: int,
    dtype: np.dtype,
    rank: int | None,
    end: Tensor | None = None,
) -> Activation | None:
    """The function that alone reads the sources, which have one shape and `width` columns each.

    Nothing else may read a value inside it either. If `end` is given, it must make that.
    """
    reached = [sources[0]]
    for tensor in reached:  # grows as it goes
        reader = FormulaReader(model, sources, width, dtype, rank)
        try:
            formula = reader.read(tensor)
            found = _name(formula, reader.nodes, width * len(sources), dtype)
        except (Unproved, *MISFITS):
            continue
        may_end = end in (None, tensor) and reader.types[tensor] == dtype
        if found and may_end and _is_private(sources, found):
            return found
        if len(reached) <= formulas.MOST_NODES:
            results = (result for node in tensor.outputs for result in node.outputs)
            reached += dict.fromkeys(result for result in results if result not in reached)
    return None


def with_own_bias(node: Node) -> str | None:
    """The function of ONNX Runtime's ops that first add their second input."""
    takes_bias = node.domain == MICROSOFT and node.input(1)
    return {"BiasGelu": "gelu", "FastGelu": "gelu_tanh"}.get(node.op) if takes_bias else None


def _name(formula: Formula, nodes: list[Node], width: int, dtype: np.dtype) -> Activation | None:
    # A graph holds constants such as 1 / sqrt(2) to the digits of its type, or that were typed.
    tolerance = max(float(ml_dtypes.finfo(dtype).eps), 5e-5)
    for activation, expected in _candidates(formula, nodes, width):
        if formula.is_close(expected, tolerance):
            return activation
    return None


def _candidates(
    formula: Formula, nodes: list[Node], width: int
) -> Iterator[tuple[Activation, Formula]]:
    for name, function in _FUNCTIONS.items():
        yield Activation(name, nodes), function(Formula.of(Columns(range(width))))
    halves = [factor for factor in formula.factors() if isinstance(factor, Columns)]
    if len(halves) != 2 or any(2 * len(half.indices) != width for half in halves):
        return
    for gate, up in permutations(halves):
        rows = np.stack([gate.indices, up.indices], axis=1).ravel()
        if len(np.unique(rows)) != width:
            return
        g, u = (Formula.of(Columns(half.indices)) for half in (gate, up))
        for name, function in _FUNCTIONS.items():
            yield Activation(name, nodes, rows), function(g) * u
        for curve in formula.factors():
            if isinstance(curve, Curve) and gate.high > 0:
                # A sigmoid is half of 1 + tanh(x / 2), so both numbers stand halved.
                alpha, beta = 2 * curve.argument.coefficient(gate), 2 * formula.coefficient(gate)
                clamped = Clamped(alpha, beta, gate.high)
                yield Activation("clamped", nodes, rows, clamped), clamped(g, u)


def _is_private(sources: Sequence[Tensor], found: Activation) -> bool:
    """Whether only its own nodes need the values inside it, or their shapes."""
    inside = {*sources, *(t for node in found.nodes for t in node.outputs)} - {found.output}
    others = [node for tensor in inside for node in tensor.outputs if node not in found.nodes]
    if any(tensor.is_output for tensor in inside) or not all(n.is_op("Shape") for n in others):
        return False
    for node in others:  # grows as it goes, to the arithmetic on a Slice's bounds
        readers = [reader for tensor in node.outputs for reader in tensor.outputs]
        if not readers or any(t.is_output for t in node.outputs) or len(others) > _MOST_SIZE_NODES:
            return False
        others += [n for n in readers if n not in found.nodes and n not in others]
    return True
