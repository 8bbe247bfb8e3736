"""Decide which norms go into the linears that read them.

A norm goes if planned linears read its output, perhaps reshaped, and nothing else reads more than
its shape. If other nodes read it too, as BERT's residuals do, it goes only if a linear can return
it for them. It stays if its output or a value inside it is rounded or is a graph output.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from onnxq.analysis.norms import Norm, find_norm
from onnxq.analysis.probes import Prober
from onnxq.graph import Node, Tensor, Use
from onnxq.graph.ir import producer
from onnxq.graph.ops import SHAPE_READERS
from onnxq.rewriter.plan.edges import RoundedEdge

_FLATTENING = ("Reshape", "Flatten")  # as exporters put before a Gemm


@dataclass(frozen=True, eq=False)
class FusedNorm:
    norm: Norm
    linears: list[Node]
    is_shared: bool = False  # other nodes read it, so one of the linears returns it


def plan_prologues(
    prober: Prober,
    uses: Sequence[Use],
    edges: Mapping[Tensor, RoundedEdge],
    hosts: Container[Node],
) -> list[FusedNorm]:
    """`uses` are the linears that can have a prologue, and `hosts` those that can return it."""
    planned = {use.node: use for use in uses}
    fused = []
    for output, use in {_unviewed(use.input): use for use in uses}.items():
        assert use.dtype is not None
        only = _only_linears(output, planned, edges)
        linears = only or [
            node for node in _beside(output) if node in hosts and planned[node].input is output
        ]
        norm = linears and find_norm(prober.model, output, use.dtype)
        if not norm or not _is_private(prober, norm, edges):
            continue
        if all(_has_width(norm, planned[linear]) for linear in linears):
            fused.append(FusedNorm(norm, linears, is_shared=not only))
    return fused


def _beside(tensor: Tensor) -> list[Node]:
    """A tensor's readers in the graph that makes it."""
    maker = producer(tensor)
    return [node for node in tensor.outputs if maker and node.graph is maker.graph]


def _unviewed(tensor: Tensor) -> Tensor:
    while (node := producer(tensor)) and node.is_op(*_FLATTENING):
        tensor = node.inputs[0]
    return tensor


def _only_linears(
    tensor: Tensor, planned: Mapping[Node, Use], edges: Mapping[Tensor, RoundedEdge]
) -> list[Node] | None:
    """The linears that read a tensor or its views, or None if its values go elsewhere too."""
    if tensor.is_output or tensor in edges:
        return None
    linears = []
    for node in tensor.outputs:
        if node in planned and planned[node].input is tensor and node.inputs.count(tensor) == 1:
            linears.append(node)
        elif node.is_op(*_FLATTENING):
            further = _only_linears(node.outputs[0], planned, edges)
            if further is None:
                return None
            linears += further
        elif not node.is_op(*SHAPE_READERS):
            return None
    return linears


def _is_private(prober: Prober, norm: Norm, edges: Mapping[Tensor, RoundedEdge]) -> bool:
    """Whether no value inside the norm is returned, rounded, or lost to a node that needs it."""
    inside = [tensor for node in norm.nodes for tensor in node.outputs]
    if norm.skip:
        # The node becomes a plain Add, so only its sum is left, which the norm read unrounded.
        sums = norm.skip.outputs[3:]
        inside = [tensor for tensor in inside if tensor not in sums]
        readers = {node for t in inside if t is not norm.output for node in t.outputs}
        if not readers.issubset(norm.nodes) or edges.keys() & sums:
            return False
    if any(tensor.is_output or tensor in edges for tensor in inside):
        return False
    return bool(norm.skip) or prober.is_read_alike(norm.input, norm.nodes)


def _has_width(norm: Norm, use: Use) -> bool:
    """Whether the linear's rows are the norm's, which a view might have regrouped."""
    widths = {*norm.gain.shape, *norm.shift.shape, *(norm.input.shape or ())[-1:]}
    known = {width for width in widths if isinstance(width, int)}
    return known == {use.k} or (not known and use.input is norm.output)
