"""Spend a byte budget on the weights where it helps the output most.

Each weight is rounded to 4 bits alone, and the rest of the float model runs to see what that does.
Small errors add up nearly independently, and each in proportion to its square: so that one
measurement prices all of a weight's formats, and the choice is a knapsack.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.quant import WeightFormat, quantize_rows
from onnxq.quant.gptq import Factors, expected_cost, factorize, gptq, searched_block
from onnxq.rewriter.calibration.fitting import stage_moments, swappable_operands
from onnxq.rewriter.calibration.stages import as_operand, find_stages, operand
from onnxq.running.interface import Interface, Sample
from onnxq.running.probing.effects import output_loss, probe_samples
from onnxq.running.probing.pieces import Piece, Values, cut_graph, run_through
from onnxq.terminal import progress
from onnxq.threads import in_parallel

if TYPE_CHECKING:
    from onnxq.rewriter.plan import WeightJob

    Candidates = Mapping[WeightJob, Sequence[WeightFormat]]
    Losses = dict[WeightJob, dict[WeightFormat, float]]

_PROBES = 4
_BLOCK = 32


def measure_losses(model: Model, candidates: Candidates, samples: Sequence[Sample]) -> Losses:
    """What each job would add to the loss at the model's output, in each candidate format."""
    interface, jobs = Interface(model.proto.graph), list(candidates)
    losses = {job: dict.fromkeys(formats, 0.0) for job, formats in candidates.items()}
    waiting = {job: None for job in jobs if len(candidates[job]) > 1}
    owners = {use: job for job in waiting for use in job.uses}
    stages = find_stages(model, owners)
    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    stops = [*([stage.input] for stage in stages), results]
    pieces = cut_graph(model, stops, swappable_operands(jobs))

    # The probes come from the other end, as a weight looks too good on data it was fitted to.
    probes = probe_samples(reversed(samples), interface, _PROBES)
    fitted = samples[: max(len(samples) // 3, 1)]
    starts: list[Values] = [interface.feeds(sample) for sample in probes]
    expected = in_parallel(partial(run_through, pieces), starts)

    def price(job: WeightJob, rest: list[Piece], states: list[Values], factors: Factors) -> None:
        rows, format = job.weight.values(), _probe_format(job)
        rounded = quantize_rows(rows, format, name=f"'{job.weight.name}'")
        if factors.feedback.size:
            rounded = gptq(rows, factors, format, rounded.scales.dtype)
        swapped = {operand(use).name: as_operand(use, rounded.dequantize()) for use in job.uses}
        actual = in_parallel(partial(run_through, rest, swapped=swapped), states)
        loss = output_loss(interface, probes, expected, actual)
        if not np.isfinite(loss):
            raise InputError("the model's output holds NaN or infinity on the calibration data")
        rate = loss / (expected_cost(rows, factors, format) or 1.0)
        losses[job] = {f: rate * expected_cost(rows, factors, f) for f in candidates[job]}
        del waiting[job]

    fitted_states: list[Values] = [interface.feeds(sample) for sample in fitted]
    states = starts
    with progress("Measuring each site's effect", len(waiting)) as advance:
        for index, stage in enumerate(stages):
            fitted_states = in_parallel(pieces[index].run, fitted_states)
            states = in_parallel(pieces[index].run, states)
            moments = stage_moments(stage, fitted, fitted_states)
            for job in dict.fromkeys(owners[use] for use in stage.uses):
                if job not in waiting:
                    continue
                block = searched_block(_probe_format(job), job.weight.n, job.weight.k)
                factors = factorize(moments.hessian, block, moments.damping)
                if not job.calibrated:
                    factors = _without_feedback(np.diag(moments.hessian))
                if len(job.uses) == 1:
                    price(job, pieces[index + 1 :], states, factors)
                else:
                    price(job, pieces, starts, factors)
                advance(1)
        for job in list(waiting):  # tables that are only looked up
            price(job, pieces, starts, _without_feedback(np.ones(job.weight.k)))
            advance(1)
    return losses


def _probe_format(job: WeightJob) -> WeightFormat:
    return replace(job.format, bits=4, block_size=_BLOCK)


def _without_feedback(costs: np.ndarray) -> Factors:
    return Factors(np.arange(len(costs)), np.empty((0, 0)), costs)


def choose_formats(
    losses: Losses, budget: int, size_of: Callable[[WeightJob, WeightFormat], int]
) -> dict[WeightJob, WeightFormat]:
    """From the smallest formats, keep taking the upgrade that gains most for each byte."""
    sizes = {job: {f: size_of(job, f) for f in options} for job, options in losses.items()}
    chosen = {job: min(sizes[job], key=lambda f: (sizes[job][f], losses[job][f])) for job in losses}
    left = budget - sum(sizes[job][format] for job, format in chosen.items())
    if left < 0:
        raise InputError(f"the weights need at least {budget - left:,} bytes; got {budget:,}")
    jobs = list(losses)

    def upgrades(index: int) -> list[tuple[float, int, int, int]]:
        """Minus the gain for a byte, the job, its present size, and the format's place."""
        job = jobs[index]
        loss, size = losses[job][chosen[job]], sizes[job][chosen[job]]
        return [
            ((new_loss - loss) / (sizes[job][format] - size), index, size, place)
            for place, (format, new_loss) in enumerate(losses[job].items())
            if new_loss < loss and sizes[job][format] > size
        ]

    queue = sorted(upgrade for index in range(len(jobs)) for upgrade in upgrades(index))
    while queue:
        _, index, size, place = heapq.heappop(queue)
        job = jobs[index]
        format = list(losses[job])[place]
        if size == sizes[job][chosen[job]] and sizes[job][format] - size <= left:
            left -= sizes[job][format] - size
            chosen[job] = format
            for upgrade in upgrades(index):
                heapq.heappush(queue, upgrade)
    return chosen
