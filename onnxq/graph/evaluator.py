"""The one evaluator: a node's outputs in NumPy, by ONNX's reference ops."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from onnxq.errors import InputError
from onnxq.graph.ir import Node
from onnxq.graph.ops import MICROSOFT

FLOAT_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
_PLAIN_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_UFUNCS: dict[str, np.ufunc] = {"Add": np.add, "Cos": np.cos, "Mul": np.multiply, "Sin": np.sin}

Inputs = Sequence[np.ndarray | None]  # None for one that is absent


class CannotEvaluate(InputError):
    """A tensor's value could not be computed."""


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype in FLOAT_TYPES else array


class Evaluator:
    """Keeps one runner for each form of node, which the layers of a model share."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._forms: dict[Node, bytes] = {}
        self._runners: dict[bytes, Any] = {}

    def run(self, node: Node, inputs: Inputs) -> list[np.ndarray]:
        """The outputs in their own types. Raises CannotEvaluate."""
        try:
            with np.errstate(all="ignore"):
                results = _shortcut(node, inputs) or self._run_reference(node, inputs)
        except Exception as error:  # the reference ops raise whatever NumPy does
            raise CannotEvaluate(f"its {node.op} node cannot be computed ahead of time") from error
        return [np.asarray(result) for result in results]

    def run_wide(self, node: Node, inputs: Inputs) -> list[np.ndarray]:
        """The same with every float a float64, so that two spellings of a function agree."""
        first = inputs[0] if inputs else None
        is_cast_of_float = node.is_op("Cast") and first is not None and first.dtype.kind == "f"
        if is_cast_of_float and helper.tensor_dtype_to_np_dtype(node.attrs["to"]) in FLOAT_TYPES:
            return [widened(np.asarray(first))]
        return [widened(result) for result in self.run(node, inputs)]

    def form(self, node: Node) -> bytes:
        """A key that is equal for nodes that differ in nothing but names."""
        if node not in self._forms:
            self._forms[node] = anonymous(node).SerializeToString()
        return self._forms[node]

    def _run_reference(self, node: Node, inputs: Inputs) -> list[np.ndarray]:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        form = self.form(node)
        if form not in self._runners:
            # As a graph, because given a bare node the reference ops ignore the opset.
            proto = anonymous(node)
            outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
            graph = helper.make_graph([proto], "node", [], outputs)
            self._runners[form] = ReferenceEvaluator(graph, opsets={"": self.opset})
        feeds = {f"in{index}": array for index, array in enumerate(inputs) if array is not None}
        return list(self._runners[form].run(None, feeds))


def anonymous(node: Node) -> onnx.NodeProto:
    """The node alone, with inputs named in0, in1, … and outputs named out0, out1, …"""
    inputs = [f"in{index}" if tensor.name else "" for index, tensor in enumerate(node.inputs)]
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    proto = helper.make_node(node.op, inputs, outputs, domain=node.domain or None)
    if node.source is not None:
        proto.attribute.extend(node.source.attribute)
    else:
        proto.attribute.extend(helper.make_attribute(*item) for item in node.attrs.items())
    return proto


def _shortcut(node: Node, inputs: Sequence[Any]) -> list[np.ndarray] | None:
    """For the ops that the reference lacks, copies a weight in, rounds in, or is slow at.

    RoPE's tables need only these, which spares `generate` the reference's slow import.
    """
    x: Any = inputs[0] if inputs else None
    if node.is_op(*_UFUNCS) and not node.attrs:
        return [_UFUNCS[node.op](*inputs)]
    if node.is_op("Cast") and node.attrs["to"] in _PLAIN_FLOATS and x.dtype.kind in "biuf":
        return [x.astype(helper.tensor_dtype_to_np_dtype(node.attrs["to"]))]
    if node.is_op("Unsqueeze"):
        return [np.expand_dims(x, tuple(np.ravel(node.attrs.get("axes") or inputs[1])))]
    if node.is_op("Identity"):
        return [x]
    if node.is_op("Transpose"):
        return [x.transpose(node.attrs.get("perm"))]
    if node.is_op("Gather") and not node.attrs.get("axis") and not inputs[1].ndim:
        return [x[int(inputs[1])]]  # a view, such as of one expert
    if node.is_op("CastLike") and inputs[1] is None:
        return [x.astype(node.inputs[1].dtype)]
    if node.is_op("GatherND") and not node.attrs.get("batch_dims"):
        return [x[tuple(np.moveaxis(inputs[1], -1, 0))]]
    if node.is_op("RMSNormalization", "SimplifiedLayerNormalization") and x.dtype == np.float64:
        axes = tuple(range(node.attrs.get("axis", -1) % x.ndim, x.ndim))
        mean_square = np.mean(x * x, axis=axes, keepdims=True)
        return [x / np.sqrt(mean_square + node.attrs.get("epsilon", 1e-5)) * inputs[1]]
    if node.is_op("RotaryEmbedding", domain=MICROSOFT):
        from onnx.reference.ops.op_rotary_embedding import rotary_embedding

        _, positions, cos, sin = inputs
        size = 2 * cos.shape[-1]
        heads = node.attrs.get("num_heads") or x.shape[-1] // size
        interleaved = node.attrs.get("interleaved", 0)
        return [rotary_embedding(x, cos, sin, positions, interleaved, size, heads)]
    return None
