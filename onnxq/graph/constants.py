"""Which tensors are constant, and their values, computed on demand."""

import math
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.graph import ops, storage
from onnxq.graph.evaluator import CannotEvaluate, Evaluator, Inputs, anonymous
from onnxq.graph.ir import Constant, Graph, Node, Tensor, producer
from onnxq.graph.limits import MAX_FOLDED_ELEMENTS
from onnxq.graph.schemas import schema_of

_KEPT_ELEMENTS = 1024  # smaller values are remembered


class Constants:
    """A tensor is constant if it depends on initializers and Constant nodes alone."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self.evaluator = Evaluator(opset)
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
                if node.op in ops.DEQUANTIZERS or any(t in self._dequantized for t in inputs):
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

    def fixed_value(
        self, tensor: Tensor | None, given: Mapping[Tensor, np.ndarray] | None = None
    ) -> np.ndarray | None:
        """The value, or None unless we can compute it from `given` and from fixed constants."""
        if tensor is None:
            return None
        sources = [tensor]
        if given:
            sources = [t for t in ancestors(tensor, given) if t not in given and not producer(t)]
        try:
            return self.value(tensor, given) if all(map(self.is_fixed, sources)) else None
        except CannotEvaluate:
            return None

    def value(self, tensor: Tensor, given: Mapping[Tensor, np.ndarray] | None = None) -> np.ndarray:
        """A tensor's value, read-only, from constants and `given`. Raises CannotEvaluate."""
        values = dict(given or {})
        known = ChainMap(values, self._small_values)
        for needed in ancestors(tensor, known):
            if needed not in known:
                values.update(self._compute(needed, known))
            if not given and known[needed].size <= _KEPT_ELEMENTS:
                self._small_values[needed] = known[needed]
        return known[tensor]

    def _compute(
        self, tensor: Tensor, known: Mapping[Tensor, np.ndarray]
    ) -> dict[Tensor, np.ndarray]:
        stored = stored_proto(tensor)
        if stored is not None:
            return {tensor: storage.read(stored)}
        node = producer(tensor)
        if node is None or not _is_foldable(node):
            raise CannotEvaluate(f"'{tensor.name}' is not constant")
        inputs = [known.get(source) for source in node.inputs]
        if not node.is_op("Identity", "Transpose"):
            _check_output_size(node, inputs, self.evaluator.opset)
        return dict(zip(node.outputs, self.evaluator.run(node, inputs), strict=False))


def stored_proto(tensor: Tensor) -> onnx.TensorProto | None:
    """The data behind an initializer or a Constant node's output."""
    if isinstance(tensor, Constant):
        return tensor.proto
    node = producer(tensor)
    return node.attrs.get("value") if node and node.is_op("Constant") else None


def _is_foldable(node: Node) -> bool:
    if node.op in ops.DEQUANTIZERS:
        return True
    return not node.domain and node.op not in ops.RANDOM and not node.bodies()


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


def _check_output_size(node: Node, inputs: Inputs, opset: int) -> None:
    schema = None if node.domain else schema_of(node.op, opset)
    if schema is None or node.op == "CastLike":
        return
    arrays = {f"in{index}": array for index, array in enumerate(inputs) if array is not None}
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in arrays.items()
    }
    data = {
        name: numpy_helper.from_array(a) for name, a in arrays.items() if a.size <= _KEPT_ELEMENTS
    }
    try:
        outputs = onnx.shape_inference.infer_node_outputs(schema, anonymous(node), types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise CannotEvaluate(f"its {node.op} node cannot be computed ahead of time") from error
    for output in outputs.values():
        if math.prod(dim.dim_value for dim in output.tensor_type.shape.dim) > MAX_FOLDED_ELEMENTS:
            raise CannotEvaluate(
                f"its {node.op} node makes over {MAX_FOLDED_ELEMENTS:,} elements, the limit"
            )
