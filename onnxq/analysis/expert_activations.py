"""Recognize what lies between the experts' two products by what it computes."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxq.analysis import activation_functions as gates
from onnxq.analysis.attention.records import Unproved
from onnxq.analysis.evaluator import Evaluator, widened
from onnxq.graph import Model, Node, Tensor
from onnxq.graph.constants import CannotFold
from onnxq.graph.ir import producer
from onnxq.graph.matrices import RoutedProduct

# None depends on the sizes of the leading axes, so one probe speaks for all.
_OPS = (
    *("Split", "Slice", "Identity", "Cast", "Clip", "Min", "Max", "Add", "Sub", "Mul", "Div"),
    *("Pow", "Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Swish"),
)
_MOST_NODES = 24
_SMALL, _HUGE = 0.25, 1e9
FUNCTIONS = {**gates.FUNCTIONS, "relu": lambda x: np.maximum(x, 0)}

Function = Callable[[np.ndarray], np.ndarray]


class Clamped(NamedTuple):
    """GPT-OSS's gate, which is also the general form of QMoE's."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    def __call__(self, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        gate, up = np.minimum(gate, self.limit), np.clip(up, -self.limit, self.limit)
        return FUNCTIONS["silu"](self.alpha * gate) / self.alpha * (up + self.beta)


@dataclass(frozen=True, eq=False)
class Activation:
    name: str  # a key of FUNCTIONS, or "clamped"
    nodes: list[Node]
    rows: np.ndarray | None = None  # of a gate: the order that puts gate and up in turn
    clamped: Clamped = field(default_factory=Clamped)


def find_activation(
    model: Model, up: RoutedProduct, down: RoutedProduct, rounded: Container[Tensor]
) -> Activation | None:
    """The function from the output of `up` to the input of `down`, if nothing else sees into it."""
    nodes = _nodes_between(model, up.output, down.input)
    if not nodes:
        return None
    inside = {up.output, *(tensor for node in nodes for tensor in node.outputs)} - {down.input}
    if any(t.is_output or t in rounded or not set(t.outputs) <= set(nodes) for t in inside):
        return None
    n, evaluator = up.stack.n, Evaluator(model.opset)

    def function(x: np.ndarray) -> np.ndarray:
        values = {up.output: x}
        for node in nodes:
            for constant in (t for t in node.inputs if t.name and t not in values):
                values[constant] = widened(model.constants.value(constant))
            inputs = [values.get(tensor) for tensor in node.inputs]
            values.update(zip(node.outputs, evaluator.values(node, inputs), strict=False))
        return values[down.input]

    shape = (*[1] * (len(up.output.shape or "abc") - 3), 16, 2, n)
    rng = np.random.default_rng(0)
    probe = rng.normal(size=shape) * 10 ** rng.choice([-1, 0, 0, 0.5, 1, 2, 4], shape)
    # A half-precision graph holds constants such as 1 / sqrt(2) only roughly.
    tolerance = 1e-5 if up.uses[0].dtype == np.float32 else 2e-3
    try:
        with np.errstate(all="ignore"):
            actual = function(probe)
            if actual.shape != (*shape[:-1], down.stack.k):
                return None
            errors = {
                candidate: np.nan_to_num(np.max(np.abs(actual - expected) / size), nan=np.inf)
                for candidate, expected, size in _candidates(function, probe, nodes, down.stack.k)
            }
    except (Unproved, CannotFold):
        return None
    best = min(errors, key=lambda c: errors[c] + tolerance * (c.name == "clamped"), default=None)
    return best if best and errors[best] <= tolerance else None


def _nodes_between(model: Model, start: Tensor, end: Tensor) -> list[Node] | None:
    nodes: list[Node] = []

    def reaches(tensor: Tensor, depth: int) -> bool:
        if tensor is start or not tensor.name or model.constants.is_fixed(tensor):
            return True
        node = producer(tensor)
        if node in nodes:
            return True
        if node is None or not node.is_op(*_OPS) or depth + len(nodes) > _MOST_NODES:
            return False
        if not all(reaches(source, depth + 1) for source in node.inputs):
            return False
        nodes.append(node)
        return True

    return nodes if reaches(end, 0) else None


def _candidates(
    function: Function, probe: np.ndarray, nodes: list[Node], width: int
) -> Iterator[tuple[Activation, np.ndarray, np.ndarray]]:
    """Each with its result for the probe, and the size that an error is set against."""
    n = probe.shape[-1]
    if n == width:
        for name, known in FUNCTIONS.items():
            yield Activation(name, nodes), known(probe), np.maximum(np.abs(probe), 1)
    if n != 2 * width:
        return
    halves, turns = np.arange(n).reshape(2, -1).T, np.arange(n).reshape(-1, 2)
    for pairs in (halves, turns, halves[:, ::-1], turns[:, ::-1]):
        gate, up = probe[..., pairs[:, 0]], probe[..., pairs[:, 1]]
        size = np.maximum(np.abs(gate), 1) * np.maximum(np.abs(up), 1)
        for name, known in FUNCTIONS.items():
            yield Activation(name, nodes, pairs.ravel()), known(gate) * up, size
        clamped = _fit_clamped(function, probe.shape, pairs)
        size = np.minimum(size, max(clamped.limit, 1) * np.maximum(np.abs(gate), 1))
        yield Activation("clamped", nodes, pairs.ravel(), clamped), clamped(gate, up), size


def _fit_clamped(function: Function, shape: tuple[int, ...], pairs: np.ndarray) -> Clamped:
    """Its numbers, if the function is of that form. Near zero nothing is clamped."""

    def at(gate: float, up: float) -> np.float64:
        x = np.zeros(shape)
        x[..., pairs[:, 0]], x[..., pairs[:, 1]] = gate, up
        return np.float64(function(x).flat[0])

    base = at(_SMALL, 0)
    slope = (at(_SMALL, _SMALL) - base) / _SMALL
    limit = (at(_SMALL, _HUGE) - base) / slope
    alpha = -np.log(_SMALL / slope - 1) / _SMALL
    return Clamped(float(alpha), float(base / slope), float(limit) if limit < _HUGE / 2 else np.inf)
