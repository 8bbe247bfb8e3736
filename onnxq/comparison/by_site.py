"""Find where the error comes from.

A site's own error is what the candidate's nodes for it make of the reference's exact inputs. Its
accumulated error is how far apart the two models are there, when each runs on its own.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from onnxq.analysis.weights import find_weights
from onnxq.comparison.site_matching import Point, activations, match_sites
from onnxq.data.windows import WINDOW
from onnxq.errors import InputError
from onnxq.graph import Model, Node, Tensor, Use, Weight, storage
from onnxq.graph.ir import producer
from onnxq.graph.spell_out_experts import spell_out_experts
from onnxq.model.bundle import MODEL, WITH_PAST, Bundle
from onnxq.model.interface import IDS, Interface, Sample, real_rows
from onnxq.running.probing.effects import Step, probe_samples, site_effects
from onnxq.running.probing.metrics import Difference, ratio
from onnxq.running.probing.pieces import Piece, Values, cut_graph
from onnxq.tagging import Site
from onnxq.terminal import progress
from onnxq.threads import in_parallel

_ENOUGH_TOKENS = 8 * WINDOW


def _weight_count(use: Use) -> int:
    """An expert stands for its whole stack."""
    return use.n * use.k * (use.routed.stack.experts if use.routed else 1)


def _digest(weight: Weight) -> bytes:
    return hashlib.sha256(weight.values().tobytes()).digest()


class BundleSites:
    """The sites of each graph. A decoder with a past has the weights of the one without."""

    def __init__(self, reference: Bundle, candidate: Bundle, provider: str) -> None:
        # Each graph has its own name for a table that they share, which is stored once.
        identify = id if reference.is_single else _digest
        self._graphs = {
            role: _GraphSites(graph, candidate.steps[role], provider, identify)
            for role, graph in reference.steps.items()
            if role != WITH_PAST and (role == MODEL or find_weights(graph))
        }
        self._tokens = 0

    @property
    def has_enough(self) -> bool:
        return self._tokens >= _ENOUGH_TOKENS

    def add(self, inputs: Iterable[Mapping[str, Sample]]) -> None:
        """For each input, what each graph read, by role."""
        for samples in inputs:
            for role, sites in self._graphs.items():
                if role in samples:  # a prompt may have no image
                    sites.add(samples[role])
            entry = next(iter(samples.values()))
            self._tokens += entry[IDS].size if IDS in entry else WINDOW

    def ranking(self, *, effects: bool) -> list[dict[str, Any]]:
        """An entry for each site, with the largest own error first."""
        entries: list[dict[str, Any]] = []
        stored: set[object] = set()
        for role, sites in self._graphs.items():
            graph = None if role == MODEL else role
            entries += [{"graph": graph, **entry} for entry in sites.entries(effects, stored)]
        return sorted(entries, key=lambda entry: -np.nan_to_num(entry["own_error"], nan=np.inf))


class _GraphSites:
    """Adds up each site's errors over samples."""

    def __init__(
        self,
        reference: Model,
        candidate: Model,
        provider: str,
        identify: Callable[[Weight], object],
    ) -> None:
        self._identify = identify
        reference = spell_out_experts(reference)  # as the rewrite did
        self._interfaces = Interface(reference.proto.graph), Interface(candidate.proto.graph)
        # The outputs of one fused node are measured together, so that it runs once.
        groups: dict[Node | None, list[Point]] = defaultdict(list)
        for point in match_sites(reference, candidate):
            groups[producer(point.actual)].append(point)
        if not groups:
            raise InputError("the reference has no sites to compare")
        self._groups = list(groups.values())

        ours = activations(reference) | {tensor.name: tensor for tensor in reference.graph.inputs}
        # A stack of experts runs whole, even where its products are still separate nodes.
        uses = (site.use for group in self._groups for point in group for site in point.sites)
        nodes = [node for use in uses if use and use.routed for node in use.routed.nodes[:-1]]
        names = ours.keys() - {tensor.name for node in nodes for tensor in node.outputs}
        shared = {tensor for name, tensor in activations(candidate).items() if name in names}

        def is_given(stop: list[Tensor], tensor: Tensor) -> bool:
            return tensor in shared and tensor not in stop

        stops = [[point.actual for point in group] for group in self._groups]
        self._actual = cut_graph(candidate, stops, provider=provider)
        self._alone = [
            Piece(candidate, stop, partial(is_given, stop), provider=provider) for stop in stops
        ]
        if foreign := [t.name for piece in self._alone for t in piece.inputs if t.name not in ours]:
            raise InputError(f"the reference has no tensor '{foreign[0]}' to compare sites by")
        stops = [
            [ours[tensor.name] for tensor in piece.inputs]
            + [tensor for point in group for tensor in (point.expected, point.yardstick)]
            for group, piece in zip(self._groups, self._alone, strict=True)
        ]
        results = [t for t in reference.graph.outputs if t.name in self._interfaces[0].results]
        self._expected = cut_graph(reference, [*stops, results], provider=provider)

        self._own: dict[Point, Difference] = defaultdict(Difference)
        self._accumulated: dict[Point, Difference] = defaultdict(Difference)
        self._norms: dict[Point, float] = defaultdict(float)
        self._routed: set[Point] = set()  # experts, which the two models send different tokens
        self._probes: list[Sample] = []

    def add(self, sample: Sample) -> None:
        self._probes = probe_samples([*self._probes, sample], self._interfaces[0], 2)
        states: list[Values] = [interface.feeds(sample) for interface in self._interfaces]
        for index, group in enumerate(self._groups):
            pieces = self._expected[index], self._actual[index]
            states = in_parallel(
                lambda pair: pair[0].run(pair[1]), zip(pieces, states, strict=True)
            )
            expected, actual = states
            alone = self._alone[index].run(expected)
            for point in group:
                exact, name = expected[point.expected.name], point.actual.name
                if exact.shape != alone[name].shape:
                    raise InputError(f"the tensor '{name}' has another shape in the candidate")
                if exact.shape != actual[name].shape:
                    self._routed.add(point)
                exact = real_rows(exact, sample)
                self._own[point].add(exact, real_rows(alone[name], sample))
                if point not in self._routed:
                    self._accumulated[point].add(exact, real_rows(actual[name], sample))
                rows = real_rows(expected[point.yardstick.name], sample)
                self._norms[point] += float(np.einsum("ij,ij", rows, rows, dtype=np.float64))

    def entries(self, effects: bool, counted: set[object]) -> list[dict[str, Any]]:
        """A weight that is among the `counted` takes no more bytes. The others are added."""
        if not self._probes:
            return []
        losses = self._effects() if effects else {}
        entries = []
        for group, piece in zip(self._groups, self._alone, strict=True):
            count = sum(_weight_count(s.use) for point in group for s in point.sites if s.use)
            stored = sum(storage.byte_size(constant.proto) for constant in piece.initializers)
            for point, site in ((each, site) for each in group for site in each.listed):
                entry = self._entry(point, site) | {"effect": losses.get(point)}
                if site.use:
                    entry["bits_per_weight"] = 8 * stored / count
                    if (weight := self._identify(site.use.weight)) not in counted:
                        entry["bytes"] = round(stored * _weight_count(site.use) / count)
                        counted.add(weight)
                entries.append(entry)
        return entries

    def _entry(self, point: Point, site: Site) -> dict[str, Any]:
        accumulated = self._accumulated[point].relative_error
        return {
            "site": site.name,
            "layer": site.layer,
            "weight": site.use.name if site.use else None,
            "tensor": point.expected.name,
            "measured_with": [other.label for other in point.sites if other is not site],
            "own_error": ratio(self._own[point].error, self._norms[point]),
            "accumulated_error": None if point in self._routed else accumulated,
            "bits_per_weight": None,
            "bytes": 0,
        }

    def _effects(self) -> dict[Point, float]:
        """The loss at the output of the reference, when only one weight has its own error."""
        entries = [[point for point in group if point.is_weight] for group in self._groups]
        kinds = {point: point.sites[0].name for points in entries for point in points}

        def step(index: int, points: list[Point], state: Values) -> Values:
            state = self._expected[index].run(state)
            own = self._alone[index].run(state) if points else {}
            return {**state, **{point.expected.name: own[point.actual.name] for point in points}}

        def steps() -> Iterator[Step]:
            for index in range(len(self._expected)):
                yield partial(step, index)
                advance(1)

        with progress("Measuring each site's effect", len(self._expected)) as advance:
            return site_effects(self._interfaces[0], self._probes, kinds, [*entries, []], steps())
