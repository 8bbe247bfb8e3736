"""What each integer Conv's rounding costs at the model's output, and how much time is at stake."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from onnxq.graph import Tensor
from onnxq.model.interface import Interface, Sample
from onnxq.quant.static_grid import StaticGrid
from onnxq.rewriter.calibration.convolutions.grids import fit_grids
from onnxq.rewriter.calibration.convolutions.profiles import enough_samples, measure_profiles
from onnxq.rewriter.calibration.convolutions.weights import trial_weight
from onnxq.rewriter.calibration.stages import as_operand, operand
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.plan.convolutions import MULTIPLICATIONS_A_VALUE
from onnxq.rewriter.plan.records import IntegerOp
from onnxq.running.probing.effects import Effort, Step, site_effects
from onnxq.running.probing.pieces import Piece, Values, cut_graph
from onnxq.terminal import progress

_PROBES, _PROBES_OF_TOTAL = 4, 12  # one sample may lose ten times what another does
_EFFORT = Effort(bands=12, horizon=3)


class Stake(NamedTuple):
    loss: float  # KL, or the squared relative error of a model without logits
    work: float  # in multiplications


def convolution_losses(
    plan: Plan, samples: Sequence[Sample], allowed: float = 0
) -> dict[WeightJob, Stake]:
    """The loss with all of them rounded, shared out by what each loses alone.

    A Conv answers for its weight, its input and output, and the integer ops that follow it.
    A total within `allowed` is shared out evenly, which saves most of the time.
    """
    model, ops, samples = plan.model, plan.integer_ops, enough_samples(samples)
    profiles = measure_profiles(plan, samples)
    grids, interface = fit_grids(plan, profiles), Interface(model.proto.graph)
    owners: dict[Tensor, WeightJob] = {}  # by output, in the order that they are computed
    work = {}
    for op in ops:
        if op.job:
            weight, positions = op.job.weight, profiles[op.output].positions
            work[op.job] = positions * weight.n * (weight.k + MULTIPLICATIONS_A_VALUE)
        owners[op.output] = op.job or next(o for t, o in reversed(owners.items()) if t in op.inputs)

    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    stops = [stop for op in ops for stop in (op.inputs, [op.output])]
    weights = {operand(job.uses[0]) for job in work}
    *pieces, last = cut_graph(model, [*stops, results], weights, plan.settings.provider)

    def steps(advance: Callable[[int], object]) -> Iterator[Step]:
        for op, before, own in zip(ops, pieces[::2], pieces[1::2], strict=True):
            swapped = {}
            if op.job:
                (use,), (x,) = op.job.uses, op.inputs
                trial = trial_weight(op.job, grids[x], profiles[x].means)
                swapped[operand(use).name] = as_operand(use, trial)
            yield partial(_step, op, before, own, grids, swapped)
            before.close()
            own.close()
            advance(1)
        yield lambda _, values: last.run(values)

    def effects(sites: Sequence[object], probes: int, title: str) -> dict[object, float]:
        """`sites` has, for each op, the site that its rounding belongs to."""
        kinds, entries = dict.fromkeys(sites, "conv"), [*([site] for site in sites), []]
        with progress(title, len(ops)) as advance:
            return site_effects(
                interface, samples[:probes], kinds, entries, steps(advance), _EFFORT
            )

    total = effects(["all"] * len(ops), _PROBES_OF_TOTAL, "Trying the Convs in 8 bits")["all"]
    alone: dict[object, float] = dict.fromkeys(work, 1.0)
    if total > allowed:
        alone = effects(list(owners.values()), _PROBES, "Measuring each Conv's effect")
    factor = total / (sum(alone.values()) or 1.0)
    return {job: Stake(alone[job] * factor, work[job]) for job in work}


def _step(
    op: IntegerOp,
    before: Piece,
    own: Piece,
    grids: Mapping[Tensor, StaticGrid],
    swapped: Values,
    sites: Sequence[object],
    values: Values,
) -> Values:
    values = before.run(values)
    if not sites:
        return own.run(values)
    inputs = {tensor.name: grids[tensor].round(values[tensor.name]) for tensor in op.inputs}
    after = dict(own.run({**values, **inputs}, swapped))
    after |= {name: values[name] for name in inputs if name in after}  # for their other readers
    return after | {op.output.name: grids[op.output].round(after[op.output.name])}
