"""Recognize an activation function by what it computes, however the graph spells it."""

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


FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
# All smooth, so two chains of them that agree on the probe agree in between too.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Cast": np.positive,
    "Div": np.divide,
    "Erf": _erf,
    "Identity": np.positive,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Sigmoid": _sigmoid,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


Found = tuple[str, list[Node]]  # a function's name, and its nodes in order


def find_gate(model: Model, gate: Tensor, up: Tensor) -> Found | None:
    """If the two tensors go only into f(gate) × up: f's name, and the nodes, the Mul last."""
    mul = only_reader(up)
    if mul is None or not mul.is_op("Mul"):
        return None
    activated = mul.inputs[mul.inputs[0] is up]
    found = _function_between(model, gate, activated) if only_reader(activated) else None
    return found and (found[0], [*found[1], mul])


def find_activation(model: Model, x: Tensor) -> Found | None:
    """The activation function that alone reads a tensor."""
    if (node := only_reader(x)) and _is_relu(model, node, x):
        return "relu", [node]
    reached = [x]
    for tensor in reached:  # grows as it goes
        if tensor is not x and (found := _function_between(model, x, tensor)):
            return found
        if len(reached) <= _MOST_NODES:
            results = (node.outputs[0] for node in tensor.outputs if _function_of(node))
            reached += [result for result in dict.fromkeys(results) if result not in reached]
    return None


def with_own_bias(node: Node) -> str | None:
    """The function of ONNX Runtime's ops that first add their second input."""
    takes_bias = node.domain == MICROSOFT and node.input(1)
    return {"BiasGelu": "gelu", "FastGelu": "gelu_tanh"}.get(node.op) if takes_bias else None


def _is_relu(model: Model, node: Node, x: Tensor) -> bool:
    others = [tensor for tensor in node.inputs if tensor.name and tensor is not x]
    is_floor = node.is_op("Max") or (node.is_op("Clip") and [x, *others] == node.inputs[:2])
    return node.is_op("Relu") or (is_floor and [_scalar(model, t) for t in others] == [0])


def _function_between(model: Model, x: Tensor, result: Tensor) -> Found | None:
    """The smooth function that makes `result` from `x`, if nothing else reads the values in it."""
    values: dict[Tensor, np.ndarray] = {x: _PROBE}
    nodes: list[Node] = []
    with np.errstate(all="ignore"):
        computed = _evaluate(model, result, values, nodes, _MOST_NODES)
    inside = values.keys() - {result}
    if computed is None or any(t.is_output or not set(nodes).issuperset(t.outputs) for t in inside):
        return None
    if any(node.is_op("Cast") for node in nodes) and not _keeps_precision(x, result, nodes):
        return None
    errors = {
        name: np.max(np.abs(computed - function(_PROBE)) / np.maximum(np.abs(_PROBE), 1))
        for name, function in FUNCTIONS.items()
    }
    name = min(errors, key=errors.__getitem__)
    # A half-precision graph holds constants such as 1 / sqrt(2) only roughly.
    tolerance = 1e-5 if x.dtype == np.float32 else 2e-3
    return (name, nodes) if errors[name] <= tolerance else None


def _keeps_precision(x: Tensor, result: Tensor, nodes: list[Node]) -> bool:
    """Whether the casts only go to float32 and back."""
    types = [node.outputs[0].dtype for node in nodes if node.is_op("Cast")]
    is_known = all(dtype is not None for dtype in (x.dtype, result.dtype, *types))
    return is_known and result.dtype == x.dtype and all(t in (x.dtype, np.float32) for t in types)


def _scalar(model: Model, tensor: Tensor) -> np.ndarray | None:
    if not model.constants.is_fixed(tensor):
        return None
    try:
        constant = model.constants.value(tensor)
    except CannotFold:
        return None
    return constant.astype(np.float64) if constant.shape in ((), (1,)) else None


def _evaluate(
    model: Model, tensor: Tensor, values: dict[Tensor, np.ndarray], nodes: list[Node], depth: int
) -> np.ndarray | None:
    if tensor in values:
        return values[tensor]
    if model.constants.is_fixed(tensor):
        return _scalar(model, tensor)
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
            return FUNCTIONS["gelu_tanh"]
        if node.op == "Gelu":
            return FUNCTIONS["gelu"]
        if node.op in ("QuickGelu", "Swish"):
            alpha = node.attrs.get("alpha", 1.702 if node.op == "QuickGelu" else 1.0)
            return lambda x: x * _sigmoid(alpha * x)
    return None if node.domain else _ARITHMETIC.get(node.op)
