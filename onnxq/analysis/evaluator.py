"""Work out one node's output types, or its values, with ONNX's inference and reference ops.

Every float is a float64 here, so that two spellings of one function agree closely.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.analysis.attention.records import Unproved
from onnxq.graph import Node
from onnxq.graph.matrices import FLOAT_TYPES
from onnxq.graph.products import DOMAIN, MICROSOFT, QUANTIZED_PRODUCTS
from onnxq.graph.schemas import schema_of

# The first input whose values the result's shape depends on. All later ones count too.
SHAPING_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceMax", "ReduceMean", "ReduceSum"), 1),
    **dict.fromkeys(("ReduceL2", "ReduceMin", "ReduceProd"), 1),
}
# ONNX Runtime's ops and ours whose results are like their first input.
_KEEP_TYPE = {
    *("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization", "RotaryEmbedding"),
    *("LayerNormalization", "SkipLayerNormalization", "QuantizeDequantize"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "MoE", "QMoE"),
}


class Type(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype in FLOAT_TYPES else array


class Evaluator:
    """Remembers its work by a node's form, which the layers of a model share."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._forms: dict[Node, tuple[object, ...]] = {}
        self._types: dict[tuple[object, ...], list[Type | None]] = {}
        self._runners: dict[tuple[object, ...], Any] = {}

    def types(
        self, node: Node, inputs: Sequence[Type | None], shaping: dict[int, np.ndarray]
    ) -> list[Type | None]:
        """`shaping` has the values of the inputs that SHAPING_INPUTS names."""
        if node.domain or schema_of(node.op, self._opset) is None:
            return _runtime_op_types(node, inputs)
        key = (self._form(node), *inputs, *(array.tobytes() for array in shaping.values()))
        if key not in self._types:
            self._types[key] = self._infer(node, inputs, shaping)
        return self._types[key]

    def values(self, node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                results = _own_values(node, inputs) or self._run(node, inputs)
        except Exception as error:  # the evaluator raises whatever numpy does
            raise Unproved(f"{node.op} node '{node.name}' cannot be evaluated") from error
        return [widened(np.asarray(result)) for result in results]

    def _form(self, node: Node) -> tuple[object, ...]:
        if node not in self._forms:
            assert node.source is not None
            attributes = (attribute.SerializeToString() for attribute in node.source.attribute)
            present = tuple(bool(tensor.name) for tensor in node.inputs)
            self._forms[node] = (node.domain, node.op, present, len(node.outputs), *attributes)
        return self._forms[node]

    def _infer(
        self, node: Node, inputs: Sequence[Type | None], shaping: dict[int, np.ndarray]
    ) -> list[Type | None]:
        graph = helper.make_graph([_renamed(node)], "probe", [], [])
        for index, given in enumerate(inputs):
            if given and index in shaping:
                values = shaping[index].astype(given.dtype)
                graph.initializer.append(numpy_helper.from_array(values, f"in{index}"))
            elif given:
                element = helper.np_dtype_to_tensor_dtype(given.dtype)
                graph.input.append(
                    helper.make_tensor_value_info(f"in{index}", element, given.shape)
                )
        # As a whole model, since some ops have no inference but that of their function's body.
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self._opset)])
        try:
            found = onnx.shape_inference.infer_shapes(model).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return [None] * len(node.outputs)
        types = {info.name: _known(info.type) for info in found}
        return [types.get(name) for name in graph.node[0].output]

    def _run(self, node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        from onnx.reference import ReferenceEvaluator  # slow to import

        form = self._form(node)
        if form not in self._runners:
            proto = _renamed(node)
            outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
            graph = helper.make_graph([proto], "probe", [], outputs)
            self._runners[form] = ReferenceEvaluator(graph, opsets={"": self._opset})
        feeds = {f"in{index}": array for index, array in enumerate(inputs) if array is not None}
        return list(self._runners[form].run(None, feeds))


def _renamed(node: Node) -> onnx.NodeProto:
    assert node.source is not None
    inputs = [f"in{index}" if tensor.name else "" for index, tensor in enumerate(node.inputs)]
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    proto = helper.make_node(node.op, inputs, outputs, domain=node.domain or None)
    proto.attribute.extend(node.source.attribute)
    return proto


def _known(inferred: onnx.TypeProto) -> Type | None:
    tensor = inferred.tensor_type
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        return None
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    return Type(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _runtime_op_types(node: Node, inputs: Sequence[Type | None]) -> list[Type | None]:
    """For the ops that ONNX has no schema of."""
    unknown: list[Type | None] = [None] * len(node.outputs)
    first, attrs = inputs[0] if inputs else None, node.attrs
    if first is None or node.domain not in ("", MICROSOFT, DOMAIN):
        return unknown
    if node.op in _KEEP_TYPE:
        return [first if index in (0, 3) else None for index in range(len(node.outputs))]
    if (node.domain, node.op) in QUANTIZED_PRODUCTS:
        widths = attrs.get("split") or [attrs.get("N", 0) // (2 if attrs.get("gate") else 1)]
        normed = [first] if attrs.get("normed") else []
        return [*(Type(first.dtype, (*first.shape[:-1], width)) for width in widths), *normed]
    if node.op in ("GatherBlockQuantized", "QuantGather"):
        return [_table_rows_type(node, inputs)]
    if node.op in ("GroupQueryAttention", "MultiHeadAttention") and len(first.shape) == 3:
        width, heads = first.shape[2], attrs.get("num_heads", 1)
        if not node.input(1):
            width = width * heads // (heads + 2 * attrs.get("kv_num_heads", heads))
        return [Type(first.dtype, (*first.shape[:2], width)), *unknown[1:]]
    return unknown


def _table_rows_type(node: Node, inputs: Sequence[Type | None]) -> Type | None:
    first, indices, scales = inputs[:3]
    assert first and indices and scales
    if node.domain == DOMAIN:
        return Type(first.dtype, (*indices.shape, node.attrs["K"]))
    codes_a_byte = 8 // node.attrs.get("bits", 4) if first.dtype == np.uint8 else 1
    is_plain = len(first.shape) == 2 and node.attrs.get("gather_axis", 0) == 0
    return Type(scales.dtype, (*indices.shape, first.shape[1] * codes_a_byte)) if is_plain else None


def _own_values(node: Node, inputs: Sequence[Any]) -> list[np.ndarray] | None:
    """For what the reference ops lack, would round, or do an element at a time."""
    x: Any = inputs[0] if inputs else None
    if node.is_op("Cast") and x.dtype.kind == "f":
        return [x] if helper.tensor_dtype_to_np_dtype(node.attrs["to"]) in FLOAT_TYPES else None
    if node.is_op("GatherND") and not node.attrs.get("batch_dims"):
        return [x[tuple(np.moveaxis(inputs[1], -1, 0))]]
    if node.is_op("RMSNormalization", "SimplifiedLayerNormalization"):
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
