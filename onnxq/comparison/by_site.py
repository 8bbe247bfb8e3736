"""Find where the error comes from, by matching the two graphs' tensors by name.

A site's own error is what the candidate's nodes for it make of the reference's exact inputs. Its
accumulated error is how far apart the two models are there, when each runs on its own.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.errors import InputError, warn
from onnxq.graph import Model, Node, Tensor, Weight, find_weights, storage
from onnxq.graph.ir import producer
from onnxq.probing.effects import output_loss, probe_samples
from onnxq.probing.metrics import Difference, ratio
from onnxq.probing.pieces import Piece, Values, cut_graph, in_parallel, run_through
from onnxq.samples import Interface, Sample, real_rows
from onnxq.tagging import Site, tag
from onnxq.terminal import progress

_FUSED_NODES = 12  # a fusion swallows no more than this many nodes after a product
_PASSES_ERROR_ON = ("Add", "Cast", "Identity", "Reshape")


@dataclass(eq=False)
class _Point:
    """A tensor that both graphs have, and the sites whose output it is, or first shows in."""

    tensor: Tensor
    sites: list[Site]
    # The tensor whose size the own error is set against: not a residual that was fused in.
    yardstick: Tensor
    own: Difference = field(default_factory=Difference)
    accumulated: Difference = field(default_factory=Difference)
    norm: float = 0.0


class SiteTotals:
    """Adds up each weight site's errors over samples."""

    def __init__(self, reference: Model, candidate: Model, provider: str) -> None:
        self._interfaces = Interface(reference.proto.graph), Interface(candidate.proto.graph)
        ours, theirs = _computed(reference), _computed(candidate)
        # The outputs of one fused node are measured together, so that it runs once.
        groups: dict[Node | None, list[_Point]] = defaultdict(list)
        for point in _points(reference, theirs):
            groups[producer(theirs[point.tensor.name])].append(point)
        self._groups = list(groups.values())

        stops = [[theirs[point.tensor.name] for point in group] for group in self._groups]
        shared = {tensor for name, tensor in theirs.items() if name in ours}
        self._actual = cut_graph(candidate, stops, provider=provider)
        self._own = [
            Piece(candidate, stop, shared.difference(stop).__contains__, provider=provider)
            for stop in stops
        ]
        ours |= {tensor.name: tensor for tensor in reference.graph.inputs}
        if foreign := [t.name for piece in self._own for t in piece.inputs if t.name not in ours]:
            raise InputError(f"the reference has no tensor '{foreign[0]}' to compare sites by")
        stops = [
            [ours[t.name] for t in own.inputs] + [t for p in group for t in (p.tensor, p.yardstick)]
            for group, own in zip(self._groups, self._own, strict=True)
        ]
        results = [t for t in reference.graph.outputs if t.name in self._interfaces[0].results]
        self._expected = cut_graph(reference, [*stops, results], provider=provider)
        self._probes: list[Sample] = []

    def add(self, sample: Sample) -> None:
        self._probes = probe_samples([*self._probes, sample], self._interfaces[0], 1)
        states: list[Values] = [interface.feeds(sample) for interface in self._interfaces]
        for index, group in enumerate(self._groups):
            pieces = self._expected[index], self._actual[index]
            states = in_parallel(lambda p: p[0].run(p[1]), zip(pieces, states, strict=True))
            expected, actual = states
            own = self._own[index].run(expected)
            for point in group:
                name = point.tensor.name
                if expected[name].shape != actual[name].shape:
                    raise InputError(f"the tensor '{name}' has another shape in the candidate")
                exact = real_rows(expected[name], sample)
                point.own.add(exact, real_rows(own[name], sample))
                point.accumulated.add(exact, real_rows(actual[name], sample))
                rows = real_rows(expected[point.yardstick.name], sample)
                point.norm += float(np.einsum("ij,ij", rows, rows, dtype=np.float64))

    def ranking(self, *, effects: bool) -> list[dict[str, Any]]:
        """An entry for each site, with the largest own error first."""
        losses = self._effects() if effects else {}
        entries, counted = [], set()
        for group, own in zip(self._groups, self._own, strict=True):
            weights = [_weight(site) for point in group for site in point.sites]
            sizes = {constant: storage.byte_size(constant.proto) for constant in own.initializers}
            bits = 8 * sum(sizes.values()) / sum(weight.n * weight.k for weight in weights)
            for point in group:
                for site in point.sites:
                    weight = _weight(site)
                    size = 0 if weight in counted else round(bits * weight.n * weight.k / 8)
                    counted.add(weight)
                    entries.append(_entry(site, point, bits, size, losses.get(point)))
        return sorted(entries, key=lambda e: -np.nan_to_num(e["own_error"], nan=np.inf))

    def _effects(self) -> dict[_Point, float]:
        """The loss at the output of the reference, when only one point has its own error."""
        interface, probes = self._interfaces[0], self._probes
        states: list[Values] = [interface.feeds(sample) for sample in probes]
        exact = [run_through(self._expected, state) for state in states]
        losses = {}
        with progress("measuring each site's effect", len(self._groups)) as advance:
            for index, group in enumerate(self._groups):
                states = [self._expected[index].run(state) for state in states]
                owns = [self._own[index].run(state) for state in states]
                for point in group:
                    name, rest = point.tensor.name, self._expected[index + 1 :]
                    changed = ({**s, name: own[name]} for s, own in zip(states, owns, strict=True))
                    ends = (run_through(rest, state) for state in changed)
                    losses[point] = output_loss(interface, probes, exact, ends)
                advance(1)
        return losses


def _weight(site: Site) -> Weight:
    assert site.use is not None
    return site.use.weight


def _entry(
    site: Site, point: _Point, bits: float, size: int, effect: float | None
) -> dict[str, Any]:
    assert site.node is not None
    return {
        "site": site.name,
        "layer": site.layer,
        "node": site.node.name,
        "tensor": point.tensor.name,
        "fused_with": [other.label for other in point.sites if other is not site],
        "own_error": ratio(point.own.error, point.norm),
        "accumulated_error": point.accumulated.relative_error,
        "effect": effect,
        "bits_per_weight": bits,
        "bytes": size,
    }


def _computed(model: Model) -> dict[str, Tensor]:
    """The activations of the main graph, by name."""
    tensors = (tensor for node in model.graph.nodes for tensor in node.outputs)
    return {t.name: t for t in tensors if t.name and not model.constants.is_constant(t)}


def _points(reference: Model, theirs: dict[str, Tensor]) -> list[_Point]:
    sites = [
        site
        for site in tag(reference, find_weights(reference))
        if site.use and site.use.n * site.use.k
    ]
    products = {site.node for site in sites}
    points: dict[Tensor, _Point] = {}
    unmatched = []
    for site in sites:
        assert site.use is not None
        in_main_graph = site.use.node.graph is reference.graph
        point = _first_shared(site.use.output, theirs, products) if in_main_graph else None
        if point is None:
            unmatched.append(site.label)
            continue
        point = points.setdefault(point.tensor, point)
        point.sites.append(site)
        if len(point.sites) > 1:
            point.yardstick = point.tensor
    if len(unmatched) >= len(sites) / 2:
        raise InputError(
            f"only {len(sites) - len(unmatched)} of the reference's {len(sites)} weight sites show "
            "in the candidate's main graph. Sites compare only with the file that was rewritten"
        )
    if unmatched:
        warn(f"these sites do not show in the candidate's main graph: {', '.join(unmatched)}")
    position = {node: index for index, node in enumerate(reference.graph.nodes)}
    return sorted(points.values(), key=lambda point: position[point.tensor.inputs[0]])


def _first_shared(
    output: Tensor, theirs: dict[str, Tensor], products: set[Node | None]
) -> _Point | None:
    """Follow a product's output forwards, until the candidate has a tensor of that name."""
    pending = [(output, True)]
    for tensor, unchanged in pending:
        if tensor.name in theirs:
            return _Point(tensor, [], output if unchanged else tensor)
        for node in tensor.outputs if len(pending) < 2 * _FUSED_NODES else ():
            if node not in products and node.graph is output.inputs[0].graph:
                pending += [(t, unchanged and node.is_op(*_PASSES_ERROR_ON)) for t in node.outputs]
    return None
