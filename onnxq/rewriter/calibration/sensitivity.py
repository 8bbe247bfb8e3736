"""Spend a byte budget on the weights where it helps the output most.

Each weight is rounded to 4 bits, and the float model shows what that does to its output. Small
errors add up nearly independently, and each in proportion to its square: so that one measurement
prices all of a weight's formats, and the choice is a knapsack.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model, Use
from onnxq.model.interface import Interface, Sample
from onnxq.quant import WeightFormat, quantize_rows
from onnxq.quant.gptq import Factors, expected_cost, factorize, gptq, row_sample
from onnxq.rewriter.calibration.fitting import stage_moments, swappable_operands
from onnxq.rewriter.calibration.moments import Moments
from onnxq.rewriter.calibration.solving import Calibrated, paying_input_scale
from onnxq.rewriter.calibration.stages import as_operand, find_stages, operand
from onnxq.running.probing.effects import Step, probe_samples, site_effects
from onnxq.running.probing.pieces import Piece, Values, cut_graph
from onnxq.running.probing.spilling import States
from onnxq.terminal import progress

if TYPE_CHECKING:
    from onnxq.rewriter.plan import WeightJob

    Unit = tuple[WeightJob, ...]  # jobs that get one format, because they are to be one node
    Candidates = Mapping[Unit, Sequence[WeightFormat]]
    Losses = dict[Unit, dict[WeightFormat, float]]

_PROBES = 4
_PROBE_FORMAT = WeightFormat(bits=4, block_size=32)
_FITTED_SHARE = 4  # a quarter of the samples give the Hessians
_PRICED_ROWS = 128


def measure_losses(
    model: Model,
    candidates: Candidates,
    samples: Sequence[Sample],
    *,
    channel_scales: bool = True,
    provider: str = "cpu",
) -> Losses:
    """What each unit would add to the loss at the model's output, in each candidate format."""
    interface = Interface(model.proto.graph)
    unit_of = {job: unit for unit in candidates if len(candidates[unit]) > 1 for job in unit}
    owners = {use: job for job in unit_of for use in job.uses}
    stages = find_stages(model, owners)
    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    stops = [*([stage.input] for stage in stages), results]
    pieces = cut_graph(model, stops, swappable_operands(list(unit_of)), provider)
    readers = defaultdict(list)
    for use in owners:
        readers[operand(use)].append(use)
    read = [[use for tensor in piece.swappable for use in readers[tensor]] for piece in pieces]
    last_read = {owners[use]: index for index, uses in enumerate(read) for use in uses}
    trials = _Trials({job: candidates[unit] for job, unit in unit_of.items()}, channel_scales)

    # The probes come from the other end, as a weight looks too good on data it was fitted to.
    probes = probe_samples(reversed(samples), interface, _PROBES)
    fitted = samples[: max(len(samples) // _FITTED_SHARE, 1)]

    def steps() -> Iterator[Step]:
        states = States([interface.feeds(sample) for sample in fitted])
        for index, (piece, uses) in enumerate(zip(pieces, read, strict=True)):
            swaps: dict[Unit, dict[str, np.ndarray]] = defaultdict(dict)
            for use in uses:
                swaps[unit_of[owners[use]]][operand(use).name] = trials.operand(owners[use], use)
            yield partial(_step, piece, swaps)
            trials.forget([owners[use] for use in uses if last_read[owners[use]] == index])
            if index < len(stages):
                stage, states = stages[index], states.after(piece.run)
                jobs = list(dict.fromkeys(owners[use] for use in stage.uses))
                trials.fit(jobs, stage_moments(stage, fitted, states))
            piece.close()
            advance(1)

    entries = [list(dict.fromkeys(unit_of[owners[use]] for use in uses)) for uses in read]
    kinds = {unit: unit[0].sites[0].name for unit in unit_of.values()}
    with progress("Measuring each site's effect", len(pieces)) as advance:
        effects = site_effects(interface, probes, kinds, entries, steps())
    if not np.isfinite(list(effects.values())).all():
        raise InputError("the model's output holds NaN or infinity on the calibration data")
    return {
        unit: {f: effects.get(unit, 0.0) * trials.ratio(unit, f) for f in formats}
        for unit, formats in candidates.items()
    }


def _step(
    piece: Piece, swaps: Mapping[Unit, Values], units: Sequence[Unit], values: Values
) -> Values:
    return piece.run(values, {name: array for u in units for name, array in swaps[u].items()})


class _Trials:
    """Weights in the probe format, rounded much as they will be in the end but more quickly."""

    def __init__(
        self, formats: Mapping[WeightJob, Sequence[WeightFormat]], channel_scales: bool
    ) -> None:
        self._formats, self._channel_scales = formats, channel_scales
        self._rounded: dict[WeightJob, Calibrated] = {}
        self._costs: dict[WeightJob, dict[WeightFormat, float]] = defaultdict(dict)

    def fit(self, jobs: list[WeightJob], moments: Moments) -> None:
        """Round the weights that read one input."""
        factors = factorize(moments.hessian, _PROBE_FORMAT.block_length(0, 0), moments.damping)
        scale = None
        if self._channel_scales and all(job.can_scale and job.calibrated for job in jobs):
            parts = [row_sample(job.weight.values(), _PRICED_ROWS) for job in jobs]
            scale = paying_input_scale([_PROBE_FORMAT] * len(jobs), parts, [factors] * len(jobs))
        if scale is not None:
            factors = factors.scaled(1 / scale.astype(np.float32))
        for job in jobs:
            if job.calibrated:
                rows = job.weight.values()
                rows = rows if scale is None else rows / scale.astype(np.float32)
                weight = gptq(rows, factors, _PROBE_FORMAT, np.dtype(np.float32), quick=True)
                self._rounded[job] = Calibrated(job, weight, scale)
                self._price(job, rows, factors)
            else:
                self._round_plainly(job, np.diag(moments.hessian))

    def operand(self, job: WeightJob, use: Use) -> np.ndarray:
        if job not in self._rounded:  # a table, which is looked up before any product reads it
            self._round_plainly(job, np.ones(job.weight.k))
        return as_operand(use, self._rounded[job].effective())

    def forget(self, jobs: list[WeightJob]) -> None:
        for job in jobs:
            self._rounded.pop(job, None)

    def ratio(self, unit: Unit, format: WeightFormat) -> float:
        """A format's loss, over the probe format's."""
        own, probe = (
            sum(self._costs[j].get(f, 0.0) for j in unit) for f in (format, _PROBE_FORMAT)
        )
        return own / (probe or 1.0)

    def _round_plainly(self, job: WeightJob, costs: np.ndarray) -> None:
        rows = job.weight.values()
        self._rounded[job] = Calibrated(
            job, quantize_rows(rows, replace(_PROBE_FORMAT, method="rtn"))
        )
        self._price(job, rows, Factors.independent(costs))

    def _price(self, job: WeightJob, rows: np.ndarray, factors: Factors) -> None:
        sample = row_sample(rows, _PRICED_ROWS)
        for format in (_PROBE_FORMAT, *self._formats[job]):
            self._costs[job][format] = (
                expected_cost(sample, factors, format) / len(sample) * len(rows)
            )


def choose_formats(
    losses: Losses, budget: int, size_of: Callable[[Unit, WeightFormat], int]
) -> dict[Unit, WeightFormat]:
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
