"""Which float tensors a rewrite leaves in a graph, and why."""

import math
from collections.abc import Iterator
from typing import Any

import onnx

from onnxq.graph import Model, Tensor, ops, storage
from onnxq.graph.constants import stored_proto
from onnxq.graph.linear_spellings import is_quantized_op
from onnxq.graph.matrices import ALREADY_QUANTIZED, MIN_ELEMENTS
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.formats import TOO_SMALL

_FLOAT_TYPES = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
    onnx.TensorProto.DOUBLE,
)


def float_constants(model: Model) -> list[Tensor]:
    """The model's stored float tensors, in initializers and Constant nodes."""
    tensors: list[Tensor] = [c for graph in model.graph.graphs() for c in graph.initializers]
    tensors += [
        node.outputs[0] for node in model.nodes() if node.is_op("Constant") and node.outputs
    ]
    return [t for t in tensors if getattr(stored_proto(t), "data_type", None) in _FLOAT_TYPES]


def weight_reasons(model: Model, plan: Plan) -> dict[Tensor, str]:
    """For the stored tensors behind each weight, why they would stay. Ask before the passes run."""
    shared = {job.weight: "also read in float by another node" for job in plan.jobs}
    return {
        source: reason
        for weight, reason in {**shared, **plan.skipped}.items()
        for source in model.constants.sources(weight.root)
    }


def left_in_float(
    model: Model, before: list[Tensor], reasons: dict[Tensor, str]
) -> Iterator[dict[str, Any]]:
    """Which of the source's float tensors are still in the edited model, and why."""
    remaining = set(float_constants(model))
    for tensor in before:
        proto = stored_proto(tensor)
        if proto is not None and tensor in remaining:
            reason = reasons.get(tensor) or _why_no_weight(tensor, list(proto.dims))
            yield _float_entry(tensor.name, list(proto.dims), storage.byte_size(proto), reason)
    for sparse in (s for graph in model.graph.graphs() for s in graph.source.sparse_initializer):
        size = storage.byte_size(sparse.values) + storage.byte_size(sparse.indices)
        yield _float_entry(sparse.values.name, list(sparse.dims), size, "a sparse initializer")


def _float_entry(name: str, shape: list[int], size: int, reason: str) -> dict[str, Any]:
    return {"name": name, "shape": shape, "bytes": size, "reason": reason}


def _why_no_weight(tensor: Tensor, shape: list[int]) -> str:
    if math.prod(shape) < MIN_ELEMENTS:
        return TOO_SMALL
    while tensor.outputs and tensor.outputs[0].is_op(*ops.VIEWS, *ops.CASTS, *ops.REARRANGEMENTS):
        tensor = tensor.outputs[0].outputs[0]
    if not tensor.outputs:
        return "a graph output" if tensor.is_output else "not used by any node"
    reader = tensor.outputs[0]
    if reader.source and is_quantized_op(reader):
        return ALREADY_QUANTIZED
    if reader.is_op("MoE", domain=ops.MICROSOFT) or (reader.is_op("Gather") and len(shape) > 2):
        return "stacked matrices, such as experts or heads"
    if max(shape) == math.prod(shape) or (reader.is_op(*ops.RECURRENT) and len(shape) == 2):
        return "a vector, such as a bias or a norm's gain"
    return f"read by {reader.op}, not as the weight of a product"
