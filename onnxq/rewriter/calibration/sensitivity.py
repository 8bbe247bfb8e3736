"""Measure what each weight's rounding costs at the output, and spend bytes where they help most.

Each weight is rounded to 4 bits, and the float model shows what that does to its output. Small
errors add up nearly independently, and each in proportion to its square: so that one measurement
prices all of a weight's formats, and the choice is a knapsack.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model, Use
from onnxq.model.interface import Interface, Sample
from onnxq.quant import WeightFormat, quantize_rows
from onnxq.quant.gptq import Factors, expected_cost, factorize, gptq, row_sample
from onnxq.rewriter.calibration.convolutions import convolution_losses
from onnxq.rewriter.calibration.fitting import stage_moments, swappable_operands
from onnxq.rewriter.calibration.moments import Moments
from onnxq.rewriter.calibration.solving import Calibrated, paying_input_scale
from onnxq.rewriter.calibration.stages import (
    Stage,
    as_operand,
    find_stages,
    operand,
    why_not_calibrated,
)
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.running.probing.effects import THOROUGH, Effort, Step, probe_samples, site_effects
from onnxq.running.probing.pieces import Piece, Values, cut_graph
from onnxq.running.probing.spilling import States
from onnxq.terminal import progress

Unit = tuple[WeightJob, ...]  # jobs that get one format, because they are to be one node
Format = WeightFormat | None  # None leaves a weight in float
Losses = dict[Unit, dict[Format, float]]

_PROBES = 4
_QUICK, _QUICKEST = Effort(bands=14, horizon=2), Effort(bands=5, horizon=1)
_QUICK_WORK = 1e8  # weights times probes, so that a small model gets more of them
_FEWEST_PROBES, _MOST_PROBES = 1, 6
_VALUES_A_PROBE = 40_000
_PROBE_FORMAT = WeightFormat(bits=4, block_size=32)
_FITTED_SHARE = 4  # a quarter of the samples give the Hessians
_PRICED_ROWS, _QUICKLY_PRICED_ROWS = 128, 32


def is_measurable(unit: Unit) -> bool:
    return not any(map(why_not_calibrated, unit[0].uses))


def measure_losses(
    plan: Plan,
    candidates: Mapping[Unit, Sequence[Format]],
    samples: Sequence[Sample],
    *,
    quick: bool = False,
) -> Losses:
    """What each unit would add to the loss at the model's output, in each candidate format.

    If `quick`, weights are rounded without GPTQ and fewer runs go to the output. A unit that
    cannot be measured has no loss.
    """
    units = [unit for unit in candidates if len(candidates[unit]) > 1 and is_measurable(unit)]
    losses = {unit: dict.fromkeys(own, 0.0) for unit, own in candidates.items()}
    if others := {unit: candidates[unit] for unit in units if not unit[0].integer}:
        losses |= _weight_losses(plan, others, samples, quick)
    if convs := [unit for unit in units if unit[0].integer]:
        stakes = convolution_losses(plan, samples)
        for unit in convs:
            losses[unit][unit[0].format] = stakes[unit[0]].loss
    return losses


def _weight_losses(
    plan: Plan, candidates: Mapping[Unit, Sequence[Format]], samples: Sequence[Sample], quick: bool
) -> Losses:
    model, provider, units = plan.model, plan.settings.provider, list(candidates)
    interface = Interface(model.proto.graph)
    unit_of = {job: unit for unit in units for job in unit}
    owners = {use: job for job in unit_of for use in job.uses}
    stops = _stops(model, owners)
    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    swappable = swappable_operands(list(unit_of))
    pieces = cut_graph(model, [*([stop.input] for stop in stops), results], swappable, provider)
    readers = defaultdict(list)
    for use in owners:
        readers[operand(use)].append(use)
    read = [[use for tensor in piece.swappable for use in readers[tensor]] for piece in pieces]
    last_read = {owners[use]: index for index, uses in enumerate(read) for use in uses}
    formats = {job: candidates[unit] for job, unit in unit_of.items()}
    trials = _Trials(formats, plan.channel_scales, _QUICKLY_PRICED_ROWS if quick else _PRICED_ROWS)

    # The probes come from the other end, as a weight looks too good on data it was fitted to.
    count = _quick_probes(stops) if quick else _PROBES
    probes = probe_samples(reversed(samples), interface, count)
    fitted, effort = samples[: max(len(samples) // _FITTED_SHARE, 1)], THOROUGH
    if quick:
        probes, fitted = _affordable(probes, count), probes[:1]
        effort = _QUICK if count > _FEWEST_PROBES else _QUICKEST

    def steps() -> Iterator[Step]:
        states = States([interface.feeds(sample) for sample in fitted])
        for index, (piece, uses) in enumerate(zip(pieces, read, strict=True)):
            swaps: dict[Unit, dict[str, np.ndarray]] = defaultdict(dict)
            for use in uses:
                swaps[unit_of[owners[use]]][operand(use).name] = trials.operand(owners[use], use)
            yield partial(_step, piece, swaps)
            trials.forget([owners[use] for use in uses if last_read[owners[use]] == index])
            if index < len(stops):
                stop, states = stops[index], states.after(piece.run)
                if isinstance(stop, Stage):
                    jobs = list(dict.fromkeys(owners[use] for use in stop.uses))
                    if quick:
                        trials.round_plainly(jobs, _energies(stop, fitted, states))
                    else:
                        trials.fit(jobs, stage_moments(stop, fitted, states))
            piece.close()
            advance(1)

    entries = [list(dict.fromkeys(unit_of[owners[use]] for use in uses)) for uses in read]
    kinds = {unit: unit[0].sites[0].name for unit in units}
    with progress("Measuring each site's effect", len(pieces)) as advance:
        effects = site_effects(interface, probes, kinds, entries, steps(), effort)
    if not np.isfinite(list(effects.values())).all():
        raise InputError("the model's output holds NaN or infinity on the calibration data")
    return {
        unit: {f: effects.get(unit, 0.0) * trials.ratio(unit, f) for f in own}
        for unit, own in candidates.items()
    }


def _stops(model: Model, owners: Mapping[Use, WeightJob]) -> list[Stage | Use]:
    """The stages of MatMuls, and each use of a Conv's or RNN's weight, in the order of running."""
    position = {node: index for index, node in enumerate(model.graph.nodes)}
    filters = [use for use, job in owners.items() if job.expanded]
    stops: list[Stage | Use] = [*find_stages(model, owners), *filters]
    return sorted(stops, key=lambda s: position[s.uses[0].node if isinstance(s, Stage) else s.node])


def _quick_probes(stops: Sequence[Stage | Use]) -> int:
    uses = [use for stop in stops for use in (stop.uses if isinstance(stop, Stage) else [stop])]
    count = _QUICK_WORK / max(sum(use.n * use.k for use in uses), 1)
    return int(np.clip(count, _FEWEST_PROBES, _MOST_PROBES))


def _affordable(probes: list[Sample], count: int) -> list[Sample]:
    """An image or a clip is far more work than a short text, so it counts as several probes."""
    values = sum(np.size(array) for array in probes[0].values())
    return probes[: min(math.ceil(count * _VALUES_A_PROBE / max(values, 1)), _MOST_PROBES)]


def _energies(stage: Stage, samples: Sequence[Sample], states: States) -> np.ndarray:
    """The sum of squares of each input channel."""
    rows = np.concatenate(list(map(stage.rows, states, samples)))
    return np.einsum("ij,ij->j", rows, rows, dtype=np.float64)


def _step(
    piece: Piece, swaps: Mapping[Unit, Values], units: Sequence[Unit], values: Values
) -> Values:
    return piece.run(values, {name: array for u in units for name, array in swaps[u].items()})


def _probe_format(job: WeightJob) -> WeightFormat:
    """A Conv's or RNN's weight has only one format."""
    return job.format if job.expanded else _PROBE_FORMAT


class _Trials:
    """Weights in the probe format, rounded much as they will be in the end but more quickly."""

    def __init__(
        self, formats: Mapping[WeightJob, Sequence[Format]], channel_scales: bool, priced_rows: int
    ) -> None:
        self._formats, self._channel_scales = formats, channel_scales
        self._priced_rows = priced_rows
        self._rounded: dict[WeightJob, Calibrated] = {}
        self._costs: dict[WeightJob, dict[Format, float]] = defaultdict(dict)

    def fit(self, jobs: list[WeightJob], moments: Moments) -> None:
        """Round the weights that read one input."""
        factors = factorize(moments.hessian, _PROBE_FORMAT.block_length(0, 0), moments.damping)
        scale = None
        if self._channel_scales and all(job.can_scale and job.calibrated for job in jobs):
            parts = [row_sample(job.weight.values(), self._priced_rows) for job in jobs]
            scale = paying_input_scale([_PROBE_FORMAT] * len(jobs), parts, [factors] * len(jobs))
        if scale is not None:
            factors = factors.scaled(1 / scale.astype(np.float32))
        for job in (job for job in jobs if job.calibrated):
            rows = job.weight.values()
            rows = rows if scale is None else rows / scale.astype(np.float32)
            weight = gptq(rows, factors, _PROBE_FORMAT, np.dtype(np.float32), quick=True)
            self._rounded[job] = Calibrated(job, weight, scale)
            self._price(job, rows, factors)
        self.round_plainly([job for job in jobs if not job.calibrated], np.diag(moments.hessian))

    def round_plainly(self, jobs: list[WeightJob], costs: np.ndarray) -> None:
        """To the nearest codes. `costs` weighs the error in each input channel."""
        for job in jobs:
            rows = job.weight.values()
            if job not in self._rounded:
                format = replace(_probe_format(job), method="rtn")
                self._rounded[job] = Calibrated(job, quantize_rows(rows, format))
            self._price(job, rows, Factors.independent(costs))

    def operand(self, job: WeightJob, use: Use) -> np.ndarray:
        if job not in self._rounded:  # it is no MatMul's, or a table that is looked up first
            self.round_plainly([job], np.ones(job.weight.k))
        return as_operand(use, self._rounded[job].effective())

    def forget(self, jobs: list[WeightJob]) -> None:
        for job in jobs:
            self._rounded.pop(job, None)

    def ratio(self, unit: Unit, format: Format) -> float:
        """A format's loss, over the probe format's."""
        own = sum(self._costs[job].get(format, 0.0) for job in unit)
        return own / (sum(self._costs[job].get(_probe_format(job), 0.0) for job in unit) or 1.0)

    def _price(self, job: WeightJob, rows: np.ndarray, factors: Factors) -> None:
        sample = row_sample(rows, self._priced_rows)
        for format in filter(None, (_probe_format(job), *self._formats[job])):
            cost = expected_cost(sample, factors, format)
            self._costs[job][format] = cost / len(sample) * len(rows)


def choose_formats(
    losses: Losses, budget: int, size_of: Callable[[Unit, Format], int]
) -> dict[Unit, Format]:
    """From the smallest formats, keep taking the upgrade that gains most for each byte."""
    sizes = {unit: {f: size_of(unit, f) for f in options} for unit, options in losses.items()}
    chosen = {
        unit: min(sizes[unit], key=lambda f: (sizes[unit][f], losses[unit][f])) for unit in losses
    }
    left = budget - sum(sizes[unit][format] for unit, format in chosen.items())
    if left < 0:
        raise InputError(f"the weights need at least {budget - left:,} bytes; got {budget:,}")
    units = list(losses)

    def upgrades(index: int) -> list[tuple[float, int, int, int]]:
        """Minus the gain for a byte, the unit, its present size, and the format's place."""
        unit = units[index]
        loss, size = losses[unit][chosen[unit]], sizes[unit][chosen[unit]]
        return [
            ((new_loss - loss) / (sizes[unit][format] - size), index, size, place)
            for place, (format, new_loss) in enumerate(losses[unit].items())
            if new_loss < loss and sizes[unit][format] > size
        ]

    queue = sorted(upgrade for index in range(len(units)) for upgrade in upgrades(index))
    while queue:
        _, index, size, place = heapq.heappop(queue)
        unit = units[index]
        format = list(losses[unit])[place]
        if size == sizes[unit][chosen[unit]] and sizes[unit][format] - size <= left:
            left -= sizes[unit][format] - size
            chosen[unit] = format
            for upgrade in upgrades(index):
                heapq.heappush(queue, upgrade)
    return chosen
