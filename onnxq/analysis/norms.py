"""Recognize an RMSNorm or LayerNorm over the last axis, as one node or spelled out.

The match is by algebra, from the output backwards, and runs nothing. So it holds for every value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from onnxq.graph import Model, Node, Tensor
from onnxq.graph.constants import ancestors
from onnxq.graph.evaluator import FLOAT_TYPES
from onnxq.graph.ir import producer
from onnxq.graph.ops import NORMS

_LARGEST_CANCELLED = 256  # times the gain or the shift that is left


@dataclass(frozen=True, eq=False)
class Norm:
    """output = norm(input) × gain + shift, where both are vectors or scalars."""

    kind: str  # "rms" or "layer"
    epsilon: float
    gain: np.ndarray
    shift: np.ndarray
    input: Tensor  # if `skip`, one of the two terms
    entry: tuple[Node, int]  # where it reads the input, which a rounding may replace
    output: Tensor
    nodes: list[Node]  # in order
    skip: Node | None = None  # a node that adds two terms before it normalizes them


def find_norm(model: Model, output: Tensor, dtype: np.dtype) -> Norm | None:
    """The norm that makes `output` from a tensor of type `dtype`."""
    reader = _Reader(model, None if output.shape is None else len(output.shape))
    tensor = reader.peel_gain_and_shift(output)
    node = producer(tensor)
    found = node and (reader.fused(node, tensor) or reader.spelled_out(node))
    if not node or not found:
        return None
    kind, epsilon, source = found
    if reader.shifts_cancel() or not 0 <= epsilon < np.inf:
        return None
    skip = node if node.domain else None
    copies = [source] if skip else list(_copies(source))
    source = next((t for t in reversed(copies) if t.dtype == dtype), source)
    if reader.constant_rank > len(source.shape or (None,)):  # broadcasting would add axes
        return None
    inside = ancestors(output, _Stops(model, {source, *(skip.inputs if skip else ())}))
    made = [t for t in inside if t is not source and not model.constants.is_constant(t)]
    nodes = [n for t in made if (n := producer(t)) and not (skip and t in skip.inputs)]
    casts = {_cast_type(node) for node in nodes if node.is_op("Cast")}
    if not casts <= {dtype, np.dtype(np.float32)}:  # any other rounds the values
        return None
    # Type inference stops at ONNX Runtime's own ops. With no Cast, the type cannot have changed.
    if source.dtype != dtype and (source.dtype is not None or casts):
        return None
    first = next(node for node in nodes if source in node.inputs)
    entry = (first, first.inputs.index(source))
    return Norm(kind, epsilon, reader.gain, reader.shift, source, entry, output, nodes, skip)


@dataclass
class _Stops:
    model: Model
    tensors: set[Tensor]

    def __contains__(self, tensor: object) -> bool:
        assert isinstance(tensor, Tensor)
        return tensor in self.tensors or self.model.constants.is_constant(tensor)


def _copies(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor, and those that it is a copy of in another float type, latest first."""
    yield tensor
    while (node := producer(tensor)) and (node.is_op("Identity") or _is_float_cast(node)):
        tensor = node.inputs[0]
        yield tensor


def _cast_type(cast: Node) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(cast.attrs["to"])


def _is_float_cast(node: Node) -> bool:
    if not node.is_op("Cast"):
        return False
    old = node.inputs[0].dtype
    return _cast_type(node) in FLOAT_TYPES and (old is None or old in FLOAT_TYPES)


def _original(tensor: Tensor) -> Tensor:
    return list(_copies(tensor))[-1]


def _made_by(tensor: Tensor, *ops: str) -> Node | None:
    node = producer(_original(tensor))
    return node if node and node.is_op(*ops) else None


def _either_way(node: Node) -> list[tuple[Tensor, Tensor]]:
    first, second = node.inputs
    return [(first, second), (second, first)]


class _Reader:
    """Reads from the output backwards, and gathers the gain and the shift on the way."""

    def __init__(self, model: Model, rank: int | None) -> None:
        self.constants, self.rank = model.constants, rank
        self.gain, self.shift = np.ones(()), np.zeros(())
        self.constant_rank = 0  # the highest of all that were read
        self._largest_shift = np.zeros(())

    def vector(self, tensor: Tensor) -> np.ndarray | None:
        """A constant that is a scalar or runs along the last axis."""
        values = self.constants.fixed_value(tensor)
        if values is None or values.shape[-1:] not in ((), (values.size,)):
            return None
        self.constant_rank = max(self.constant_rank, values.ndim)
        return values.astype(np.float64).squeeze()

    def number(self, tensor: Tensor) -> float | None:
        values = self.vector(tensor)
        return float(values) if values is not None and values.ndim == 0 else None

    def take(self, op: str, values: np.ndarray) -> None:
        if op == "Mul":
            self.gain = self.gain * values
        else:
            self.shift = self.shift + self.gain * values
            self._largest_shift = np.maximum(self._largest_shift, np.abs(self.gain * values))

    def shifts_cancel(self) -> bool:
        """Adding a large number and taking it off again is a way to round."""
        left = np.maximum(np.abs(self.gain), np.abs(self.shift))
        return bool(np.any(self._largest_shift > _LARGEST_CANCELLED * left))

    def peel_gain_and_shift(self, tensor: Tensor) -> Tensor:
        while node := _made_by(tensor, "Mul", "Add"):
            for operand, constant in _either_way(node):
                if (values := self.vector(constant)) is not None:
                    self.take(node.op, values)
                    tensor = operand
                    break
            else:
                break
        return _original(tensor)

    def is_last_axis(self, axes: list[Any]) -> bool:
        return axes == [-1] or (self.rank is not None and axes == [self.rank - 1])

    def fused(self, node: Node, result: Tensor) -> tuple[str, float, Tensor] | None:
        form = NORMS.get(node.key)
        if form is None or result is not node.outputs[0]:
            return None
        has_bias = form.bias and node.input(form.bias)
        if has_bias or not self.is_last_axis([node.attrs.get("axis", -1)]):
            return None
        for op, slot in (("Add", form.shift), ("Mul", form.gain)):
            if slot and (tensor := node.input(slot)):
                if (values := self.vector(tensor)) is None:
                    return None
                self.take(op, values)
        return form.kind, node.attrs.get("epsilon", form.epsilon), node.inputs[0]

    def spelled_out(self, node: Node) -> tuple[str, float, Tensor] | None:
        """x / sqrt(mean(x²) + epsilon), where x may have had its mean taken off."""
        if not node.is_op("Mul", "Div"):
            return None
        power, readings = -0.5, _either_way(node)
        if node.op == "Div":
            power, readings = 0.5, readings[:1]
        for x, root in readings:
            radicand = self.base(root, power)
            add = radicand and _made_by(radicand, "Add")
            for mean, constant in _either_way(add) if add else ():
                epsilon, squares = self.number(constant), self.averaged(mean)
                squared = squares and self.base(squares, 2)
                if epsilon is None or squared is None:
                    continue
                uncentered = self.uncentered(x)
                if uncentered and self.uncentered(squared) is uncentered:
                    return "layer", epsilon, uncentered
                if _original(squared) is _original(x):
                    return "rms", epsilon, _original(x)
        return None

    def base(self, tensor: Tensor, power: float) -> Tensor | None:
        """The tensor that this one is a given power of."""
        node = _made_by(tensor, "Pow", "Sqrt", "Mul", "Reciprocal", "Div")
        if node is None:
            return None
        first, last = node.inputs[0], node.inputs[-1]
        if node.op == "Reciprocal" or (node.op == "Div" and self.number(first) == 1):
            return self.base(last, -power) if power < 0 else None
        is_square = node.op == "Mul" and _original(first) is _original(last)
        if node.op == "Pow":
            return first if power == self.number(last) else None
        return first if (is_square and power == 2) or (node.op == "Sqrt" and power == 0.5) else None

    def averaged(self, tensor: Tensor) -> Tensor | None:
        """The tensor that this one is the mean of, over the last axis."""
        node = _made_by(tensor, "ReduceMean")
        if node is None or not node.attrs.get("keepdims", 1):
            return None
        given = node.input(1)
        axes = [self.number(given)] if given else node.attrs.get("axes", [])
        return node.inputs[0] if self.is_last_axis(axes) else None

    def uncentered(self, tensor: Tensor) -> Tensor | None:
        """The x of x - mean(x)."""
        node = _made_by(tensor, "Sub")
        averaged = node and self.averaged(node.inputs[1])
        is_centered = node and averaged and _original(averaged) is _original(node.inputs[0])
        return _original(averaged) if averaged and is_centered else None
