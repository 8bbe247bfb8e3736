"""Fill in the element types and shapes that the file does not declare."""

import onnx

from onnxq.graph import storage
from onnxq.graph.ir import Graph, Variable, set_type
from onnxq.graph.model import Model
from onnxq.graph.serialize import to_proto

_SHAPE_DATA_BYTES = 1024  # inference reads only small tensors, such as a Reshape's target


def infer_types(model: Model) -> None:
    """Set `dtype` and `shape` on the tensors where ONNX can tell. The output file is unaffected."""
    if model.types_inferred:
        return
    model.types_inferred = True
    proto = to_proto(model)
    for tensor, _ in storage.stored_tensors(proto):
        if storage.byte_size(tensor) > _SHAPE_DATA_BYTES:
            storage.point_at(tensor, storage.Extent("", 0, 0))
        elif storage.is_external(tensor):
            storage.hold_inline(tensor)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return  # every caller also handles a tensor whose type is unknown
    _take_types(model.graph, inferred.graph)


def _take_types(graph: Graph, inferred: onnx.GraphProto) -> None:
    types = {
        info.name: info.type for info in (*inferred.value_info, *inferred.input, *inferred.output)
    }
    for tensor in (*graph.inputs, *(t for node in graph.nodes for t in node.outputs)):
        if isinstance(tensor, Variable) and tensor.name in types:
            set_type(tensor, types[tensor.name])
    for node, proto in zip(graph.nodes, inferred.node, strict=True):
        for body, body_proto in zip(node.bodies(), storage.subgraphs(proto), strict=True):
            _take_types(body, body_proto)
