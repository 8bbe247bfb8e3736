"""Decide which nodes become one.

- A product takes in the Add of its bias.
- Gate and up become one node, with the activation function and the Mul between them.
- Otherwise q, k and v, or gate and up, become one node with several outputs.
- `attn_proj` and `mlp_down` take in their residual Add, if its shapes are known to be equal.

Nothing is fused across a rounded edge, nor if another node or a graph output reads the value.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from onnxq.graph import Model, Node, Product, Tensor
from onnxq.graph.constants import CannotFold
from onnxq.graph.ir import only_reader
from onnxq.rewriter.plan.attention import Bench
from onnxq.rewriter.plan.data import Member, WeightGroup, WeightJob, is_direct
from onnxq.rewriter.plan.edges import RoundedEdge
from onnxq.rewriter.plan.gates import find_gate
from onnxq.rewriter.plan.prologues import FusedNorm, plan_prologues

_SIBLINGS = {
    "attn_q": "attn",
    "attn_k": "attn",
    "attn_v": "attn",
    "mlp_gate": "mlp",
    "mlp_up": "mlp",
}
_MOST_OUTPUTS = 3
_STEPPED_SLICE_OPSET = 10  # the body of a gated node takes every second row

Edges = dict[Tensor, RoundedEdge]


class Sums(NamedTuple):
    """What tells a residual Add."""

    skip_norms: Container[Node | None]  # plain Adds, once a product has taken their norm
    have_one_shape: Callable[[Tensor, Tensor], bool]  # where the graph does not declare it


def plan_products(
    bench: Bench, jobs: Sequence[WeightJob], edges: Edges
) -> tuple[list[FusedNorm], list[WeightGroup]]:
    """The norms that go into products, and the products' nodes."""
    uses = [use for job in jobs for use in job.uses if is_direct(use)]
    norms = plan_prologues(bench.model, uses, edges)
    skips = {fused.norm.skip for fused in norms}
    return norms, plan_fusions(bench.model, jobs, edges, Sums(skips, bench.have_one_shape))


def plan_fusions(
    model: Model, jobs: Sequence[WeightJob], edges: Edges, sums: Sums
) -> list[WeightGroup]:
    groups = []
    siblings: dict[Hashable, list[Member]] = defaultdict(list)
    for job in jobs:
        member = _as_member(model, job, edges)
        if member:
            siblings[_sibling_key(member, edges)].append(member)
        else:
            groups.append(WeightGroup([job]))
    taken: set[Node] = set()
    for members in siblings.values():
        for start in range(0, len(members), _MOST_OUTPUTS):
            group = _fuse(model, members[start : start + _MOST_OUTPUTS], edges, taken, sums)
            taken.update(group.tail)
            groups.append(group)
    return groups


def constant_bias(model: Model, tensor: Tensor, n: int, rank: int) -> bool:
    """Whether adding this to a result of the given rank adds one fixed number to each column."""
    if not model.constants.is_fixed(tensor) or model.constants.is_dequantized(tensor):
        return False
    try:
        shape = model.constants.value(tensor).shape
    except CannotFold:
        return False
    return shape == (1,) * (len(shape) - 1) + (n,) and len(shape) <= rank


def _next_add(
    tensor: Tensor, after: Node, edges: Edges, skip_norms: Container[Node | None] = ()
) -> tuple[Node, Tensor] | None:
    """The Add that alone reads a tensor, unrounded, and its other operand."""
    add = only_reader(tensor)
    if add is None or add.graph is not after.graph or tensor in edges:
        return None
    if not add.is_op("Add") and add not in skip_norms:
        return None
    return add, add.inputs[add.inputs[0] is tensor]


def _as_member(model: Model, job: WeightJob, edges: Edges) -> Member | None:
    use = job.uses[0]
    if len(job.uses) > 1 or not job.direct or not isinstance(use, Product) or len(use.shape) > 2:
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
    """Equal for the products that can share a node."""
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
    model: Model, members: list[Member], edges: Edges, taken: set[Node], sums: Sums
) -> WeightGroup:
    by_role = {member.job.sites[0].name: member for member in members}
    if len(members) == 2 and set(by_role) == {"mlp_gate", "mlp_up"}:
        gated = _gated(model, by_role["mlp_gate"], by_role["mlp_up"], edges)
        if gated:
            return gated
    group = WeightGroup([member.job for member in members], members)
    if len(members) == 1 and by_role.keys() & {"attn_proj", "mlp_down"}:
        output = members[0].last.outputs[0]
        following = _next_add(output, members[0].last, edges, sums.skip_norms)
        # A parallel block adds two products together, and only one can take the Add.
        if following and following[0] not in taken and _same_shape(output, following[1], sums):
            group.tail = [following[0]]
    return group


def _same_shape(a: Tensor, b: Tensor, sums: Sums) -> bool:
    is_known = a.shape is not None and not {None, "", "?", -1} & set(a.shape)
    return (is_known and a.shape == b.shape) or sums.have_one_shape(a, b)


def _gated(model: Model, gate: Member, up: Member, edges: Edges) -> WeightGroup | None:
    gate_output, up_output = gate.last.outputs[0], up.last.outputs[0]
    found = find_gate(model, gate_output, up_output)
    if not found or gate.job.weight.n != up.job.weight.n or model.opset < _STEPPED_SLICE_OPSET:
        return None
    name, nodes = found
    if any(node.graph is not gate.last.graph or edges.keys() & node.inputs for node in nodes):
        return None
    return WeightGroup([gate.job, up.job], [gate, up], name, nodes)
