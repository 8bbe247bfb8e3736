"""Which tensors are constant, and their values, computed on demand."""

import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.errors import InputError
from onnxq.graph import storage
from onnxq.graph.ir import Constant, Graph, Node, Tensor, producer
from onnxq.graph.limits import MAX_FOLDED_ELEMENTS

_RANDOM_OPS = frozenset(
    (
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    )
)
_DEQUANTIZERS = frozenset(("DequantizeLinear", "Dequantize", "GatherBlockQuantized", "QuantGather"))
_KEPT_ELEMENTS = 1024  # smaller values are remembered


class CannotFold(InputError):
    """A constant's value could not be computed."""


class Constants:
    """A tensor is constant if it depends on initializers and Constant nodes alone."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self._opset = opset
        self._computed: set[Tensor] = set()
        self._overridable: set[Tensor] = set()
        self._dequantized: set[Tensor] = set()
        self._small_values: dict[Tensor, np.ndarray] = {}
        for node in graph.walk():
            inputs = _value_inputs(node)
            if _is_foldable(node) and all(map(self.is_constant, inputs)):
                self._computed.update(node.outputs)
                if any(map(self.is_overridable, inputs)):
                    self._overridable.update(node.outputs)
                if node.op in _DEQUANTIZERS or any(t in self._dequantized for t in inputs):
                    self._dequantized.update(node.outputs)

    def is_constant(self, tensor: Tensor) -> bool:
        """True for an overridable initializer too: ask `is_overridable` before folding one away."""
        return isinstance(tensor, Constant) or tensor in self._computed

    def is_overridable(self, tensor: Tensor) -> bool:
        return tensor.overridable if isinstance(tensor, Constant) else tensor in self._overridable

    def is_fixed(self, tensor: Tensor) -> bool:
        return self.is_constant(tensor) and not self.is_overridable(tensor)

    def is_dequantized(self, tensor: Tensor) -> bool:
        return tensor in self._dequantized

    def sources(self, tensor: Tensor) -> list[Tensor]:
        """The initializers and Constant nodes' outputs that a constant is computed from."""
        return [t for t in ancestors(tensor) if stored_proto(t) is not None]

    def value(self, tensor: Tensor) -> np.ndarray:
        """A constant's value, read-only. Raises CannotFold."""
        if tensor in self._small_values:
            return self._small_values[tensor]
        values: dict[Tensor, np.ndarray] = {}
        for needed in ancestors(tensor, self._small_values):
            if needed not in values:
                values.update(self._compute(needed, values))
            if values[needed].size <= _KEPT_ELEMENTS:
                self._small_values[needed] = values[needed]
        return values[tensor]

    def _compute(
        self, tensor: Tensor, values: dict[Tensor, np.ndarray]
    ) -> dict[Tensor, np.ndarray]:
        if tensor in self._small_values:
            return {tensor: self._small_values[tensor]}
        stored = stored_proto(tensor)
        if stored is not None:
            return {tensor: storage.read(stored)}
        node = producer(tensor)
        if node is None or tensor not in self._computed:
            raise CannotFold(f"'{tensor.name}' is not constant")
        arrays = {t.name: values[t] for t in _value_inputs(node)}
        try:
            results = _run(node, arrays, self._opset)
        except CannotFold:
            raise
        except Exception as error:  # the evaluator raises whatever numpy does
            raise CannotFold(f"its {node.op} node cannot be computed ahead of time") from error
        return dict(zip(node.outputs, map(np.asarray, results), strict=False))


def stored_proto(tensor: Tensor) -> onnx.TensorProto | None:
    """The data behind an initializer or a Constant node's output."""
    if isinstance(tensor, Constant):
        return tensor.proto
    node = producer(tensor)
    return node.attrs.get("value") if node and node.is_op("Constant") else None


def _is_foldable(node: Node) -> bool:
    if node.op in _DEQUANTIZERS:
        return True
    return not node.domain and node.op not in _RANDOM_OPS and not node.bodies()


def _value_inputs(node: Node) -> list[Tensor]:
    # CastLike reads only the type of its second input.
    typed_only = node.is_op("CastLike") and node.inputs[-1].dtype is not None
    return [tensor for tensor in node.inputs[: 1 if typed_only else None] if tensor.name]


def ancestors(tensor: Tensor, known: Container[Tensor] = ()) -> Iterator[Tensor]:
    """A tensor and all that it is computed from, inputs first, stopping at known ones."""
    seen, stack = set(), [(tensor, False)]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            node = producer(current)
            if node and current not in known:
                stack.extend((t, False) for t in _value_inputs(node))


def _run(node: Node, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    first = next(iter(arrays.values()), np.empty(0))
    if node.op == "Identity":
        return [first]
    if node.op == "Transpose":
        return [first.transpose(node.attrs.get("perm"))]
    if node.op == "Gather" and not node.attrs.get("axis") and not arrays[node.inputs[1].name].ndim:
        return [first[int(arrays[node.inputs[1].name])]]  # a view, such as of one expert
    if node.op == "CastLike" and len(arrays) == 1:
        return [first.astype(node.inputs[-1].dtype)]
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    assert node.source is not None
    _check_output_size(node.source, arrays, opset)
    # Given a bare node, the evaluator would ignore the opset.
    outputs = [onnx.ValueInfoProto(name=name) for name in node.source.output]
    graph = helper.make_graph([node.source], "constant", [], outputs)
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, arrays)
    return list(results)


def _check_output_size(node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> None:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in arrays.items()
    }
    data = {
        name: numpy_helper.from_array(a) for name, a in arrays.items() if a.size <= _KEPT_ELEMENTS
    }
    schema = onnx.defs.get_schema(node.op_type, opset)
    for output in onnx.shape_inference.infer_node_outputs(schema, node, types, data).values():
        if math.prod(dim.dim_value for dim in output.tensor_type.shape.dim) > MAX_FOLDED_ELEMENTS:
            raise CannotFold(
                f"its {node.op_type} node makes over {MAX_FOLDED_ELEMENTS:,} elements, the limit"
            )
