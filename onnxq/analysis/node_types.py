"""Work out a node's output types from its inputs', whose lengths are numbers or names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.graph import Node
from onnxq.graph.evaluator import Evaluator, anonymous
from onnxq.graph.ops import DOMAIN, MICROSOFT, NORMS, QUANTIZED_MATMULS
from onnxq.graph.schemas import schema_of

# ONNX Runtime's ops and ours whose results are like their first input.
_KEEP_TYPE = {
    *(op for _, op in NORMS),
    *("RotaryEmbedding", "QuantizeDequantize"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "MoE", "QMoE"),
}


class Type(NamedTuple):
    dtype: np.dtype
    shape: tuple[Any, ...]  # numbers; where a caller passed names, those too


class NodeTypes:
    """Remembers its work by a node's form, which the layers of a model share."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._opset, self._form = evaluator.opset, evaluator.form
        self._types: dict[tuple[object, ...], list[Type | None]] = {}

    def of(
        self, node: Node, inputs: Sequence[Type | None], shaping: dict[int, np.ndarray]
    ) -> list[Type | None]:
        """`shaping` has the values of the inputs that ops.SHAPING_INPUTS names."""
        if node.domain or schema_of(node.op, self._opset) is None:
            return _runtime_op_types(node, inputs)
        key = (self._form(node), *inputs, *(array.tobytes() for array in shaping.values()))
        if key not in self._types:
            self._types[key] = self._infer(node, inputs, shaping)
        return self._types[key]

    def _infer(
        self, node: Node, inputs: Sequence[Type | None], shaping: dict[int, np.ndarray]
    ) -> list[Type | None]:
        graph = helper.make_graph([anonymous(node)], "probe", [], [])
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


def _known(inferred: onnx.TypeProto) -> Type | None:
    tensor = inferred.tensor_type
    if not tensor.HasField("shape"):
        return None
    shape = tuple(d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim)
    return Type(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _runtime_op_types(node: Node, inputs: Sequence[Type | None]) -> list[Type | None]:
    """For the ops that ONNX has no schema of."""
    unknown: list[Type | None] = [None] * len(node.outputs)
    first, attrs = inputs[0] if inputs else None, node.attrs
    if first is None or node.domain not in ("", MICROSOFT, DOMAIN):
        return unknown
    if node.op in _KEEP_TYPE:
        return [first if index in (0, 3) else None for index in range(len(node.outputs))]
    if node.key in QUANTIZED_MATMULS:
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
