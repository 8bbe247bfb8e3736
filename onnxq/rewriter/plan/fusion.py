"""Decide which nodes become one. A linear is a MatMul or Gemm by a weight.

- A linear takes in the Add of its bias.
- Gate and up become one node, with the activation function and the Mul between them. So does a
  linear that holds both.
- Otherwise q, k and v, or gate and up, become one node with several outputs.
- `attn_proj` and `mlp_down` take in their residual Add, if its shapes are known to be equal,
  and a layer scale on the way to it.
- Any other linear takes in the activation function that follows it.

Nothing is fused across a rounded edge, nor if another node or a graph output reads the value.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence

from onnxq.analysis.activation_functions import GATES, Activation, find_activation, with_own_bias
from onnxq.analysis.column_cuts import CUTS
from onnxq.analysis.probes import Prober
from onnxq.analysis.shapes import have_one_shape, rank_of
from onnxq.graph import Linear, Model, Node, Tensor
from onnxq.graph.ir import only_reader, other_input
from onnxq.rewriter.plan.edges import RoundedEdge
from onnxq.rewriter.plan.layer_scale import find_layer_scale
from onnxq.rewriter.plan.prologues import FusedNorm, plan_prologues
from onnxq.rewriter.plan.records import Member, WeightGroup, WeightJob, is_direct

_SIBLINGS = {
    "attn_q": "attn",
    "attn_k": "attn",
    "attn_v": "attn",
    "mlp_gate": "mlp",
    "mlp_up": "mlp",
}
_BEFORE_RESIDUAL = ("attn_proj", "mlp_down")
_MOST_OUTPUTS = 3
_STEPPED_SLICE_OPSET = 10  # the body of a gated node takes every second row

Edges = dict[Tensor, RoundedEdge]


def plan_linears(
    prober: Prober, jobs: Sequence[WeightJob], edges: Edges
) -> tuple[list[FusedNorm], list[WeightGroup]]:
    """The norms that go into linears, and the linears' nodes."""
    as_members = {job: _as_member(prober.model, job, edges) for job in jobs}
    uses = [use for job in jobs for use in job.uses if is_direct(use)]
    hosts = {job.uses[0].node for job in jobs if as_members[job] and _can_return_norm(job)}
    norms = plan_prologues(prober, uses, edges, hosts)
    return norms, _groups(prober, as_members, edges, {fused.norm.skip for fused in norms})


def plan_runtime_linears(
    prober: Prober, jobs: Sequence[WeightJob], edges: Edges, *, joins_qkv: bool
) -> list[WeightGroup]:
    """For ONNX Runtime's own ops, the few fusions that make them faster.

    An integer MatMul takes in its layer scale and residual. With `joins_qkv`, which pays for one
    token at a time, q, k and v become one MatMulNBits.
    """

    def gains(job: WeightJob) -> bool:
        name = job.sites[0].name
        if job.format.bounds_pairs:
            return name in _BEFORE_RESIDUAL
        return joins_qkv and _SIBLINGS.get(name) == "attn"

    members = {job: _as_member(prober.model, job, edges) if gains(job) else None for job in jobs}
    return _groups(prober, members, edges, ())


def _groups(
    prober: Prober,
    as_members: dict[WeightJob, Member | None],
    edges: Edges,
    skip_norms: Container[Node | None],
) -> list[WeightGroup]:
    groups = []
    siblings: dict[Hashable, list[Member]] = defaultdict(list)
    for job, member in as_members.items():
        if member:
            siblings[_sibling_key(member, edges)].append(member)
        else:
            groups.append(WeightGroup([job]))
    taken: set[Node] = set()
    for members in siblings.values():
        for start in range(0, len(members), _MOST_OUTPUTS):
            group = _fuse(prober, members[start : start + _MOST_OUTPUTS], edges, skip_norms)
            # A parallel block adds two linears together, and only one can take the Add.
            if taken.intersection(group.tail):
                group = WeightGroup(group.jobs, group.members)
            taken.update(group.tail)
            groups.append(group)
    return groups


def _can_return_norm(job: WeightJob) -> bool:
    """Whether its node may give its norm's result as an output, for other readers.

    The op cannot do that beside a residual. A head must not, as decoding gives it the last token.
    """
    is_reordered = job.ready is not None and job.ready.order is not None
    return not is_reordered and job.sites[0].name not in (*_BEFORE_RESIDUAL, "lm_head")


def constant_bias(model: Model, tensor: Tensor, n: int, rank: int) -> bool:
    """Whether adding this to a result of the given rank adds one fixed number to each column."""
    values = None if model.constants.is_dequantized(tensor) else model.constants.fixed_value(tensor)
    return values is not None and 1 <= values.ndim <= rank and values.shape[-1] == values.size == n


def _next_add(
    tensor: Tensor, after: Node, edges: Edges, skip_norms: Container[Node | None] = ()
) -> tuple[Node, Tensor] | None:
    """The Add that alone reads a tensor, unrounded, and its other operand."""
    add = only_reader(tensor)
    if add is None or add.graph is not after.graph or tensor in edges:
        return None
    if not add.is_op("Add") and add not in skip_norms:
        return None
    return add, other_input(add, tensor)


def _as_member(model: Model, job: WeightJob, edges: Edges) -> Member | None:
    use = job.uses[0]
    if len(job.uses) > 1 or not job.direct or not isinstance(use, Linear) or len(use.shape) > 2:
        return None
    spelling = use.spelling
    if spelling.alpha != 1 or spelling.transpose_output:
        return None
    if spelling.has_addend:
        addend = use.node.inputs[2]
        is_bias = spelling.beta == 1 and constant_bias(model, addend, use.n, 2)
        return Member(job, addend, use.node) if is_bias and addend not in edges else None
    following = _next_add(use.output, use.node, edges)
    if following and following[1] not in edges:
        add, addend = following
        if constant_bias(model, addend, use.n, len(use.output.shape or (1,))):
            return Member(job, addend, add)
    return Member(job, None, use.node)


def _sibling_key(member: Member, edges: Edges) -> Hashable:
    """Equal for the linears that can share a node."""
    job = member.job
    use, site, format = job.uses[0], job.sites[0], job.format
    if site.name not in _SIBLINGS or format.block_size == "tensor":
        return job
    edge = edges.get(use.input)
    roundings = tuple(edge.chains.get((use.node, use.input_slot), ())) if edge else ()
    layout = (use.k, format.bits, format.block_length(use.n, use.k), format.symmetric, job.compute)
    ready = job.ready and (
        job.ready.block_size,
        job.ready.order is None or job.ready.order.tobytes(),
    )
    place = (use.node.graph, site.layer, _SIBLINGS[site.name])
    # Calibration may scale the input of the weights that it handles.
    return (place, use.input, roundings, layout, ready, job.calibrated)


def _fuse(
    prober: Prober, members: list[Member], edges: Edges, skip_norms: Container[Node | None]
) -> WeightGroup:
    by_role, first = {member.job.sites[0].name: member for member in members}, members[0]
    fused = None
    if len(members) == 2 and set(by_role) == {"mlp_gate", "mlp_up"}:
        fused = _gated(prober, [by_role["mlp_gate"], by_role["mlp_up"]])
    elif len(members) == 1 and by_role.keys() & _BEFORE_RESIDUAL:
        fused = _with_residual(prober, first, edges, skip_norms)
    elif len(members) == 1:
        fused = _gated(prober, members) or _activated(prober, first)
    if fused and _can_absorb(prober.model, fused, edges):
        return fused
    return WeightGroup([member.job for member in members], members)


def _can_absorb(model: Model, group: WeightGroup, edges: Edges) -> bool:
    if group.gate and model.opset < _STEPPED_SLICE_OPSET:
        return False
    nodes, graph = [*group.tail, *filter(None, [group.view])], group.members[0].last.graph
    # A residual may be rounded, as the node reads it from outside.
    inner = nodes[:-1] if group.has_residual else nodes
    is_rounded = any(edges.keys() & node.inputs for node in inner)
    return not is_rounded and all(node.graph is graph for node in nodes)


def _with_residual(
    prober: Prober, member: Member, edges: Edges, skip_norms: Container[Node | None]
) -> WeightGroup | None:
    layer_scale = find_layer_scale(prober.model, member)
    last = layer_scale.mul if layer_scale else member.last
    following = _next_add(last.outputs[0], last, edges, skip_norms)
    if not following or not have_one_shape(prober, last.outputs[0], following[1]):
        return None
    tail = [last, following[0]] if layer_scale else [following[0]]
    return WeightGroup([member.job], [member], tail=tail, layer_scale=layer_scale)


def _function_of(prober: Prober, sources: list[Tensor], job: WeightJob) -> Activation | None:
    dtype, readers = job.uses[0].dtype, sources[0].outputs
    assert dtype is not None
    # Only a cut needs the rank, which may take work to find.
    wants_rank = sources[0].shape is not None or any(n.is_op(*CUTS) for n in readers)
    rank = rank_of(prober, sources[0]) if wants_rank else None
    return find_activation(prober.model, sources, job.weight.n, dtype, rank)


def _gated(prober: Prober, members: list[Member]) -> WeightGroup | None:
    """Gate and up, or one linear that holds both."""
    jobs = [member.job for member in members]
    if jobs[0].weight.n != jobs[-1].weight.n:
        return None
    found = _function_of(prober, [member.last.outputs[0] for member in members], jobs[0])
    if not found or found.rows is None or found.name not in GATES:
        return None
    return WeightGroup(jobs, members, found.name, found.nodes, row_order=found.rows)


def _activated(prober: Prober, member: Member) -> WeightGroup | None:
    job, output = member.job, member.last.outputs[0]
    reader = only_reader(output)
    if reader and not member.bias and (name := with_own_bias(reader)):
        if not constant_bias(prober.model, reader.inputs[1], job.weight.n, 1):
            return None
        biased = Member(job, reader.inputs[1], member.last)
        return WeightGroup([job], [biased], tail=[reader], activation=name)
    view = reader if reader and reader.is_op("Reshape") and reader.input(1) else None
    found = _function_of(prober, [view.outputs[0] if view else output], job)
    # After a Reshape, the last axis may be another than the linear's columns.
    if not found or found.rows is not None or any(n.is_op(*CUTS) for n in found.nodes):
        return None
    return WeightGroup([job], [member], tail=found.nodes, activation=found.name, view=view)
