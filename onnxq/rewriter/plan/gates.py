"""Recognize a gate's activation function by what it computes, however the graph spells it."""

import math
from collections.abc import Callable

import numpy as np

from onnxq.graph import Model, Node, Tensor
from onnxq.graph.constants import CannotFold
from onnxq.graph.ir import only_reader, producer
from onnxq.graph.products import MICROSOFT

_MOST_NODES = 12
_PROBE = np.concatenate([np.linspace(-6, 6, 49), [-1e4, -100, -20, 20, 100, 1e4]])
_erf = np.vectorize(math.erf)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


_GATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
# All smooth, so two chains of them that agree on the probe agree in between too.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Identity": np.positive,
    "Mul": np.multiply,
    "Pow": np.power,
    "Sigmoid": _sigmoid,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def find_gate(model: Model, gate: Tensor, up: Tensor) -> tuple[str, list[Node]] | None:
    """If the two tensors go only into f(gate) × up: f's name, and the nodes, the Mul last."""
    mul = only_reader(up)
    if mul is None or not mul.is_op("Mul"):
        return None
    values: dict[Tensor, np.ndarray] = {gate: _PROBE}
    nodes: list[Node] = []
    activated = mul.inputs[mul.inputs[0] is up]
    with np.errstate(all="ignore"):
        result = _evaluate(model, activated, values, nodes, _MOST_NODES)
    inside = {*nodes, mul}
    if result is None or any(t.is_output or not inside.issuperset(t.outputs) for t in values):
        return None
    errors = {
        name: np.max(np.abs(result - function(_PROBE)) / np.maximum(np.abs(_PROBE), 1))
        for name, function in _GATES.items()
    }
    name = min(errors, key=errors.__getitem__)
    # A half-precision graph holds constants such as 1 / sqrt(2) only roughly.
    tolerance = 1e-5 if gate.dtype == np.float32 else 2e-3
    return (name, [*nodes, mul]) if errors[name] <= tolerance else None


def _evaluate(
    model: Model, tensor: Tensor, values: dict[Tensor, np.ndarray], nodes: list[Node], depth: int
) -> np.ndarray | None:
    if tensor in values:
        return values[tensor]
    if model.constants.is_fixed(tensor):
        try:
            constant = model.constants.value(tensor)
        except CannotFold:
            return None
        return constant.astype(np.float64) if constant.shape in ((), (1,)) else None
    node = producer(tensor)
    function = node and _function_of(node)
    if node is None or function is None or depth == 0:
        return None
    operands = []
    for source in node.inputs:
        operand = _evaluate(model, source, values, nodes, depth - 1)
        if operand is None:
            return None
        operands.append(operand)
    nodes.append(node)
    values[tensor] = function(*operands)
    return values[tensor]


def _function_of(node: Node) -> Callable[..., np.ndarray] | None:
    if len(node.inputs) == 1 and node.domain in ("", MICROSOFT):
        if node.op == "FastGelu" or (node.op == "Gelu" and node.attrs.get("approximate") == "tanh"):
            return _GATES["gelu_tanh"]
        if node.op == "Gelu":
            return _GATES["gelu"]
        if node.op in ("QuickGelu", "Swish"):
            alpha = node.attrs.get("alpha", 1.702 if node.op == "QuickGelu" else 1.0)
            return lambda x: x * _sigmoid(alpha * x)
    return None if node.domain else _ARITHMETIC.get(node.op)
