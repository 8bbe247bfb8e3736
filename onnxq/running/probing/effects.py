"""Measure what each site's error does to a model's output, in time that is linear in its depth.

To run the rest of the model after every site would take the square of the depth. So sites of one
kind and of nearby layers form a band, and a fixed number of bands run to the output, each with all
its sites' errors. Small errors add up, so a band's loss is then shared among its sites, by how far
each one alone has moved the activations a little later. A band of one site is exact.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import call
from typing import Any, NamedTuple

import numpy as np

from onnxq.model.interface import IDS, MASK, Interface, Sample, real_rows
from onnxq.model.vision_language import answer_rows
from onnxq.running.probing.metrics import Difference, Divergence
from onnxq.running.probing.pieces import Values, numbered
from onnxq.threads import in_parallel

# Runs the next piece of a model on one sample's tensors, with the errors of the given sites.
Step = Callable[[list[Any], Values], Values]

_PROBE_LENGTH = 128
_TAIL = 2  # the last steps may hold logits, so only one lane at a time goes through them


class Effort(NamedTuple):
    bands: int = 40
    horizon: int = 4  # steps that a site is followed for; 4 are a block of a transformer


THOROUGH = Effort()


def probe_samples(samples: Iterable[Sample], interface: Interface, count: int) -> list[Sample]:
    """Samples worth `count` short windows. They run many times, so they must be cheap."""
    tokens = interface.tokens
    probes, rows = [], 0
    for sample in samples:
        if tokens and not tokens.fixed_length and sample.keys() <= {IDS, MASK}:
            sample = {key: array[:, :_PROBE_LENGTH] for key, array in sample.items()}
        probes.append(sample)
        rows += sample[IDS].size if IDS in sample else _PROBE_LENGTH
        if rows >= count * _PROBE_LENGTH:
            break
    return probes


def output_loss(
    interface: Interface,
    samples: Sequence[Sample],
    expected: Sequence[Values],
    actual: Iterable[Values],
) -> float:
    """KL for a model with logits; otherwise the sum of its outputs' squared relative errors."""
    divergence = Divergence()
    outputs = {name: a for name, a in expected[0].items() if name in interface.results}
    differences = {name: Difference() for name in outputs}
    logits = interface.logits_name(outputs)
    for sample, first, second in zip(samples, expected, actual, strict=True):
        for name in [logits] if logits else differences:
            total = divergence if logits else differences[name]
            total.add(*(real_rows(answer_rows(v[name], sample), sample) for v in (first, second)))
    return divergence.kl if logits else sum(d.relative_error**2 for d in differences.values())


@dataclass(eq=False)
class _Lane:
    """The probes on their way through the model, with the errors of some sites."""

    sites: Sequence[Any]
    states: list[Values]


def _advance(lanes: Sequence[_Lane], step: Step, entering: Sequence[Any]) -> None:
    runs = [
        partial(step, [site for site in entering if site in lane.sites], state)
        for lane in lanes
        for state in lane.states
    ]
    results = iter(in_parallel(call, runs))
    for lane in lanes:
        lane.states = list(islice(results, len(lane.states)))


def site_effects(
    interface: Interface,
    probes: Sequence[Sample],
    kinds: Mapping[Any, Hashable],
    entries: Sequence[Sequence[Any]],
    steps: Iterator[Step],
    effort: Effort = THOROUGH,
) -> dict[Any, float]:
    """The loss that each site of `kinds` causes. `entries` has each step's sites."""
    body = max(len(entries) - _TAIL, 0)
    ends = _ends(
        entries[:body], {site for sites in entries[body:] for site in sites}, effort.horizon
    )
    bands = _bands({site: kinds[site] for sites in entries for site in sites}, ends, effort.bands)
    exact = _Lane((), numbered(map(interface.feeds, probes)))
    lanes: dict[tuple[Any, ...], _Lane] = {}
    distances = {site: 1.0 for site, band in bands.items() if len(band) == 1}

    for index, step in enumerate(islice(steps, body)):
        for site in entries[index]:
            for sites in (bands[site], (site,)):
                lanes.setdefault(sites, _Lane(sites, exact.states))
        _advance([exact, *lanes.values()], step, entries[index])
        for site in [s[0] for s in lanes if s != bands[s[0]] and ends[s[0]] == index]:
            distances[site] = _distance(probes, exact.states, lanes.pop((site,)).states)

    tail = list(zip(steps, entries[body:], strict=True))

    def finished(lane: _Lane) -> list[Values]:
        for step, entering in tail:
            _advance([lane], step, entering)
        return lane.states

    expected, losses = finished(_Lane((), exact.states)), dict.fromkeys(kinds, 0.0)
    for band in dict.fromkeys(bands.values()):
        lane = lanes.pop(band) if band in lanes else _Lane(band, exact.states)
        loss = output_loss(interface, probes, expected, finished(lane))
        total = sum(distances[site] for site in band)
        for site in band:
            losses[site] = loss * (distances[site] / total if total else 1 / len(band))
    return losses


def _ends(entries: Sequence[Sequence[Any]], later: set[Any], horizon: int) -> dict[Any, int]:
    """The step up to which each site is followed alone, unless it is too near the output.

    A site, such as a stack of experts, may take many steps. Only its last one counts.
    """
    last = {site: index for index, sites in enumerate(entries) for site in sites}
    marks = sorted(set(last.values()))
    horizons = dict(zip(marks, marks[horizon:], strict=False))
    return {site: horizons[at] for site, at in last.items() if at in horizons and site not in later}


def _bands(
    kinds: Mapping[Any, Hashable], ends: Mapping[Any, int], most: int
) -> dict[Any, tuple[Any, ...]]:
    """Each site's band. `kinds` is in the order that the sites run."""
    bands = {site: (site,) for site in kinds}
    alike = defaultdict(list)
    for site in filter(ends.__contains__, kinds):
        alike[kinds[site]].append(site)
    for sites in alike.values():
        count = min(max(most * len(sites) // len(ends), 1), len(sites))
        for places in np.array_split(np.arange(len(sites)), count):
            band = tuple(sites[place] for place in places)
            bands |= dict.fromkeys(band, band)
    return bands


@np.errstate(all="ignore")
def _distance(
    probes: Sequence[Sample], expected: Sequence[Values], actual: Sequence[Values]
) -> float:
    """Squared error, relative to each row, since a few tokens' activations dwarf the others'."""
    total = 0.0
    for sample, first, second in zip(probes, expected, actual, strict=True):
        for name, a in first.items():
            b = second[name]
            if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.shape == b.shape:
                a, b = (real_rows(array, sample).astype(np.float32) for array in (a, b))
                errors = np.square(a - b).sum(axis=1) / np.square(a).sum(axis=1)
                total += float(errors[np.isfinite(errors)].sum())  # masks hold infinities
    return total
