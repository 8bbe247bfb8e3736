"""Quantize a model's weights in the order that they run, each on the inputs it will really get.

Two copies of every sample go through the graph: one meets the float weights, and the other
the weights quantized so far.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from onnxq.errors import InputError, some, warn
from onnxq.graph import Linear, Model, Tensor, Use
from onnxq.model.interface import Interface, Sample, real_rows
from onnxq.rewriter.calibration.experts import with_prior
from onnxq.rewriter.calibration.judging import Judge
from onnxq.rewriter.calibration.moments import Moments, measure, pooled
from onnxq.rewriter.calibration.resuming import journaled
from onnxq.rewriter.calibration.solving import Calibrated, uncalibrated
from onnxq.rewriter.calibration.stages import (
    Stage,
    as_operand,
    find_stages,
    operand,
    why_not_calibrated,
)
from onnxq.rewriter.calibration.variety import novel_share
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.plan import WeightJob
from onnxq.running.probing.pieces import Piece, Values, cut_graph
from onnxq.running.probing.spilling import States
from onnxq.terminal import progress


def calibrated_weights(
    model: Model,
    jobs: Sequence[WeightJob],
    samples: Sequence[Sample],
    *,
    channel_scales: bool = True,
    provider: str = "cpu",
    journal: Journal | None = None,
) -> Iterator[Calibrated]:
    """Yield each job once, with its weight. The graph must stay unedited until the last."""
    owners = {use: job for job in _jobs_to_calibrate(jobs) for use in job.uses}
    stages = find_stages(model, owners)
    stops = [stage.tensors for stage in stages]
    pieces = cut_graph(model, stops, swappable_operands(jobs), provider)
    swaps, journal = _Swaps(pieces), journal or Journal()
    yield from (swaps.add(uncalibrated(job)) for job in jobs if job.uses[0] not in owners)

    interface = Interface(model.proto.graph)
    judge = Judge(novel_share(samples, interface.vocabulary))
    exact = drifted = States([interface.feeds(sample) for sample in samples])
    shared: dict[WeightJob, list[Moments]] = defaultdict(list)

    def fit(stage: Stage) -> list[Calibrated]:
        readers = [owners[use] for use in stage.uses]
        alone = [job for job in readers if len(job.uses) == 1]
        rows = stacked_rows(alone, stage.uses[0].k)
        moments = stage_moments(stage, samples, drifted, exact if alone else None, rows)
        groups = [(alone, rows, moments)] if alone else []
        groups += _finished_shared(readers, moments, shared)
        return [
            result
            for group, rows, moments in groups
            for result in judge.best(group, rows, moments, channel_scales and group == readers)
        ]

    with progress("Calibrating", len(stages)) as advance:
        for index, (stage, piece) in enumerate(zip(stages, pieces, strict=True)):
            exact = exact.after(piece.run)
            drifted = drifted.after(partial(piece.run, swapped=swaps.take(piece)))
            piece.close()
            readers = [owners[use] for use in stage.uses]
            if any(len(_products(job)) > 1 for job in readers):  # later stages need its moments
                results = fit(stage)
            else:
                results = journaled(journal, f"stage{index}", readers, judge, partial(fit, stage))
            yield from map(swaps.add, results)
            advance(1)
    judge.report()


def swappable_operands(jobs: Sequence[WeightJob]) -> set[Tensor]:
    return {operand(use) for job in jobs for use in job.uses if use.node.graph.parent is None}


def _jobs_to_calibrate(jobs: Sequence[WeightJob]) -> list[WeightJob]:
    chosen, refused = [], defaultdict(list)
    for job in jobs:
        products = _products(job)
        # An 8-bit table loses next to nothing, and its lookups want the nearest codes.
        is_fine_table = len(products) < len(job.uses) and job.format.is_fine
        if not job.calibrated or not products or is_fine_table:
            continue
        if reason := next(filter(None, map(why_not_calibrated, products)), None):
            refused[reason].append(f"'{job.weight.name}'")
        else:
            chosen.append(job)
    for reason, names in refused.items():
        warn(f"{some(names, 1)} cannot be calibrated ({reason}); using the search method")
    return chosen


def _products(job: WeightJob) -> list[Use]:
    return [use for use in job.uses if isinstance(use, Linear)]


class _Swaps:
    """Holds each quantized weight until the last piece that reads it has run."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._last_reader = {tensor: piece for piece in pieces for tensor in piece.swappable}
        self._held: dict[Use, Calibrated] = {}

    def add(self, result: Calibrated) -> Calibrated:
        self._held |= {use: result for use in result.job.uses if operand(use) in self._last_reader}
        return result

    def take(self, piece: Piece) -> Values:
        arrays = {
            operand(use).name: as_operand(use, result.effective())
            for use, result in self._held.items()
            if operand(use) in piece.swappable
        }
        self._last_reader = {t: p for t, p in self._last_reader.items() if p is not piece}
        self._held = {u: r for u, r in self._held.items() if operand(u) in self._last_reader}
        return arrays


def stacked_rows(jobs: list[WeightJob], k: int) -> np.ndarray:
    matrices = [np.empty((0, k)), *(job.weight.values() for job in jobs)]
    return np.concatenate(matrices, dtype=np.float32, casting="unsafe")


def stage_moments(
    stage: Stage,
    samples: Sequence[Sample],
    states: States,
    exact: States | None = None,
    rows: np.ndarray | None = None,
    hold_out: bool = True,
) -> Moments:
    """The moments of a stage's input. Given the float model's `exact` tensors, they also hold the
    change to the weight `rows` that makes up for the error of earlier layers.
    """
    weight = np.empty((0, stage.uses[0].k), np.float32) if rows is None else rows
    if not np.isfinite(weight).all():
        names = ", ".join(f"'{use.weight.name}'" for use in stage.uses)
        raise InputError(f"a weight holds NaN or infinity: {names}")

    def counts(states: States) -> list[int]:
        return [len(stage.rows(*pair)) for pair in zip(states, samples, strict=True)]

    # Routing, as among experts, sends the two models different rows, which cannot be paired.
    own_counts = counts(states)
    if exact and (stage.uses[0].routed or counts(exact) != own_counts):
        exact = None

    def batch(index: int) -> list[np.ndarray]:
        sample, state = samples[index], states[index]
        inputs = stage.rows(state, sample)
        if exact is None:
            return [inputs]
        wanted = exact[index]
        parts = [inputs, stage.rows(wanted, sample) - inputs]
        if stage.residual is not None:
            ends = (real_rows(s[stage.residual.name], sample) for s in (wanted, state))
            first, second = (end.astype(np.float32, copy=False) for end in ends)
            fits = first.shape == second.shape == (len(inputs), len(weight))  # it may broadcast
            parts.append(first - second if fits else np.zeros((len(inputs), len(weight)), "f"))
        return parts

    try:
        with np.errstate(all="ignore"):
            moments = measure(map(batch, range(len(samples))), sum(own_counts), weight, hold_out)
    except FloatingPointError:
        name = stage.input.name
        raise InputError(f"'{name}' reaches NaN or infinity on the calibration data") from None
    return with_prior(moments) if stage.uses[0].routed else moments


def _finished_shared(
    readers: list[WeightJob], moments: Moments, shared: dict[WeightJob, list[Moments]]
) -> Iterator[tuple[list[WeightJob], np.ndarray, Moments]]:
    """The weights with several uses whose last use this is, with the moments of all of them."""
    for job in (job for job in readers if len(job.uses) > 1):
        shared[job].append(moments)
        if len(shared[job]) == len(_products(job)):
            yield [job], stacked_rows([job], job.weight.k), pooled(shared.pop(job), job.weight.n)
