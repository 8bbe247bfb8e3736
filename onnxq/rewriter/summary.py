"""What a rewrite did, as plain data."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx

from onnxq.graph import Model, Tensor, storage
from onnxq.graph.constants import stored_proto
from onnxq.graph.filters import RECURRENT_OPS
from onnxq.graph.matrices import ALREADY_QUANTIZED, MIN_ELEMENTS
from onnxq.graph.products import MICROSOFT, is_quantized_op
from onnxq.rewriter.advice import encoder_advice, slow_paths
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.attention import describe_attention
from onnxq.rewriter.plan.formats import TOO_SMALL, job_bytes
from onnxq.rewriter.quantizing import Statistics

_FLOAT_TYPES = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
    onnx.TensorProto.DOUBLE,
)
_REARRANGING_OPS = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class Summary(dict[str, Any]):
    """The object that `onnxq rewrite --json` prints, with the rewritten model as `.model`."""

    _in_memory: onnx.ModelProto | None = None

    @property
    def model(self) -> onnx.ModelProto:
        if self["dry_run"]:
            raise AttributeError("a dry run makes no model")
        return self._in_memory or onnx.load(self["output"])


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
    while tensor.outputs and tensor.outputs[0].is_op(*_REARRANGING_OPS):
        tensor = tensor.outputs[0].outputs[0]
    if not tensor.outputs:
        return "a graph output" if tensor.is_output else "not used by any node"
    reader = tensor.outputs[0]
    if reader.source and is_quantized_op(reader):
        return ALREADY_QUANTIZED
    if reader.is_op("MoE", domain=MICROSOFT) or (reader.is_op("Gather") and len(shape) > 2):
        return "stacked matrices, such as experts or heads"
    if max(shape) == math.prod(shape) or (reader.is_op(*RECURRENT_OPS) and len(shape) == 2):
        return "a vector, such as a bias or a norm's gain"
    return f"read by {reader.op}, not as the weight of a product"


def describe_plan(plan: Plan, statistics: Statistics) -> dict[str, Any]:
    """The parts of the summary that come from the plan. A dry run has no statistics."""
    weights = []
    for job in plan.jobs:
        weight, measured = job.weight, statistics.get(job, {})
        scale_type = measured.get("scale_type", np.dtype(np.float16))
        length = job.format.block_length(weight.n, weight.k)
        weights.append(
            {
                "name": weight.name,
                "sites": [site.label for site in job.sites],
                "shape": [weight.k, weight.n],
                "k": weight.k,
                "n": weight.n,
                **asdict(job.format),
                **({"block_size": length} if job.expanded else {}),
                "format": str(job.format),
                "compute": job.compute,
                "expanded": job.expanded,
                "calibrated": job.calibrated,
                "bytes": job_bytes(job, job.format, plan.settings.target, scale_type),
                "relative_error": measured.get("relative_error"),
            }
        )
    return {
        "weights": weights,
        "float_types": sorted({str(use.dtype) for job in plan.matrix_jobs for use in job.uses}),
        "activations": [
            {"site": site.name, "layer": site.layer, "format": str(rounding.format)}
            for site, rounding in plan.rounded_sites.items()
        ],
        "hidden": [
            {"site": site.name, "layer": site.layer, "inside": site.hidden}
            for site in plan.hidden_sites
        ],
        "attention": describe_attention(plan.attention),
        "slow_paths": list(slow_paths(plan)),
        "advice": list(filter(None, [encoder_advice(plan)])),
        "fusions": {
            "attention": len(plan.attention.fused),
            "norm": len(plan.norms),
            "gate": sum(bool(group.gate) for group in plan.groups),
            "split": sum(len(group.jobs) > 1 and not group.gate for group in plan.groups),
            "bias": sum(bool(m.bias) for group in plan.groups for m in group.members),
            "activation": sum(bool(group.activation) for group in plan.groups),
            "residual": sum(group.has_residual for group in plan.groups),
            "experts": len(plan.experts),
        },
    }
