"""Find where each of the reference's sites shows in the candidate.

A rewrite keeps the name of every tensor that survives it, and names the tensors that round `x`
after it; see graph/names.py.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from onnxq.analysis.weights import find_weights
from onnxq.errors import InputError, some, warn
from onnxq.graph import Model, Node, Tensor
from onnxq.graph.names import rounded_source
from onnxq.tagging import Site, tag

_MOST_STEPS = 256  # more tensors than a fusion swallows, even of attention that is spelled out
_PASSES_ERROR_ON = ("Add", "Cast", "Identity", "Reshape")


@dataclass(eq=False)
class Point:
    """A tensor of the reference, its counterpart, and the sites that first show in them."""

    expected: Tensor
    actual: Tensor
    sites: list[Site]
    yardstick: Tensor  # whose size own error is set against: never a residual that was fused in

    @property
    def is_weight(self) -> bool:
        return self.sites[0].use is not None

    @property
    def listed(self) -> list[Site]:
        """Fused weights are sites of their own, but a rounding's sites are names of one edge."""
        return self.sites if self.is_weight else self.sites[:1]


def activations(model: Model) -> dict[str, Tensor]:
    """What the main graph computes from its inputs, by name."""
    tensors = (tensor for node in model.graph.nodes for tensor in node.outputs)
    return {t.name: t for t in tensors if t.name and not model.constants.is_constant(t)}


def match_sites(reference: Model, candidate: Model) -> list[Point]:
    """Every weight site, and the activation sites that are rounded, in the order that they run."""
    sites = tag(reference, find_weights(reference))
    ours, theirs = activations(reference), activations(candidate)
    points = _weight_points(sites, ours, theirs) + _rounded_points(sites, ours, theirs)
    position = {name: index for index, name in enumerate(ours)}
    return sorted(points, key=lambda point: position.get(point.expected.name, -1))


def _weight_points(
    sites: list[Site], ours: dict[str, Tensor], theirs: dict[str, Tensor]
) -> list[Point]:
    uses = {site: site.use for site in sites if site.use and site.use.n * site.use.k}
    # A stack of experts is measured whole, as its first. QMoE shows only the end of two stacks.
    uses = {site: use for site, use in uses.items() if not use.routed or use is use.routed.uses[0]}
    leaps = {use.routed.nodes[0]: use.routed.output for use in uses.values() if use.routed}
    products = {use.node for use in uses.values()}
    points: dict[Tensor, Point] = {}
    unmatched = []
    for site, use in uses.items():
        start = use.routed.output if use.routed else use.output
        tensor, yardstick = _first_shared(start, theirs, products, leaps)
        if tensor is None or ours.get(tensor.name) is not tensor:
            unmatched.append(site.label)
        elif tensor in points:
            points[tensor].sites.append(site)
            points[tensor].yardstick = tensor
        else:
            points[tensor] = Point(tensor, theirs[tensor.name], [site], yardstick)
    if unmatched and len(unmatched) > len(uses) / 2:
        raise InputError(
            f"only {len(uses) - len(unmatched)} of the reference's {len(uses)} weight sites show "
            "in the candidate's main graph. Sites compare only with the file that was rewritten, "
            "and not with --filters int8"
        )
    if unmatched:
        warn(f"these sites do not show in the candidate's main graph: {some(unmatched)}")
    return list(points.values())


def _rounded_points(
    sites: list[Site], ours: dict[str, Tensor], theirs: dict[str, Tensor]
) -> list[Point]:
    """A rounding belongs to the sites whose readers are the nodes that read it."""
    edges = defaultdict(list)
    # One edge has several names. Those that `linear_in` picks are the likeliest to be known.
    usual = {site.input for site in sites}
    for site in sorted(sites, key=lambda site: site not in usual):
        for edge in site.edges if site.kind == "activation" else ():
            reached = _reached((node for node, _ in edge.readers), theirs)
            reached |= {edge.tensor.name} if edge.graph_output else set()
            edges[edge.tensor.name].append((site, edge.tensor, reached))
    points = []
    sources: dict[str, bool] = {}  # each rounded tensor, and whether it has been matched
    for name, rounded in theirs.items():
        source = rounded_source(name)
        if source is None or name in ours:
            continue
        outside = (n for n in rounded.outputs if rounded_source(n.outputs[0].name) != source)
        reached = _reached(outside, ours)
        fitting = [entry for entry in edges[source] if entry[2] and entry[2] <= reached]
        widest = [entry for entry in fitting if not any(entry[2] < other[2] for other in fitting)]
        sources[source] = sources.get(source) or bool(widest)
        if widest:
            tensor = widest[0][1]
            points.append(Point(tensor, rounded, [site for site, _, _ in widest], tensor))
    if unmatched := [source for source, is_matched in sources.items() if not is_matched]:
        warn(f"the roundings of {some(unmatched)} match no site, and are not listed")
    return points


def _reached(nodes: Iterable[Node], shared: Container[str]) -> set[str]:
    """Nodes may be fused or replaced, so they are known by the shared tensors that they lead to."""
    tensors = (
        found for node in nodes for t in node.outputs if (found := _first_shared(t, shared)[0])
    )
    return {tensor.name for tensor in tensors}


def _first_shared(
    start: Tensor,
    shared: Container[str],
    barriers: Container[Node] = (),
    leaps: Mapping[Node, Tensor] | None = None,
) -> tuple[Tensor | None, Tensor]:
    """The nearest tensor from `start` on that is shared, and the last one that scaled errors."""
    pending, seen = [(start, start)], set()
    for tensor, yardstick in pending:
        if tensor.name in shared:
            return tensor, yardstick
        for node in tensor.outputs if len(pending) < _MOST_STEPS else ():
            if node not in barriers and node not in seen and not node.is_op("Shape"):
                seen.add(node)
                passes = node.is_op(*_PASSES_ERROR_ON)
                if leaps and node in leaps:
                    pending.append((leaps[node], leaps[node]))
                else:
                    pending += [(t, yardstick if passes else t) for t in node.outputs]
    return None, start
