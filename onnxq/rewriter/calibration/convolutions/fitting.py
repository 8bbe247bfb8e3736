"""Fit the grids of the integer ops' activations, and then each Conv's weight and bias."""

from collections import defaultdict
from collections.abc import Sequence

from onnxq.model.interface import Sample
from onnxq.rewriter.calibration.convolutions.grids import fit_grids
from onnxq.rewriter.calibration.convolutions.profiles import enough_samples, measure_profiles
from onnxq.rewriter.calibration.convolutions.weights import fit_conv
from onnxq.rewriter.calibration.ranges import tensor_values
from onnxq.rewriter.passes.convolutions import FittedConv, FittedOps
from onnxq.rewriter.plan import Plan, WeightJob


def fit_convolutions(plan: Plan, samples: Sequence[Sample]) -> FittedOps:
    """Each Conv is fitted to the float model's inputs, and makes up for its own error alone.

    To take back earlier layers' error too, as a linear does, ruins a deep network. Most of a Conv's
    outputs lie far below the Relu after it, so a fit to all of them shrinks the few that pass.
    """
    samples = enough_samples(samples)
    grids = fit_grids(plan, measure_profiles(plan, samples))
    readers = defaultdict(list)
    for job in (job for job in plan.jobs if job.integer):
        readers[job.uses[0].input].append(job)
    convs: dict[WeightJob, FittedConv] = {}
    provider, title = plan.settings.provider, "Calibrating convolutions"
    for tensor, arrays in tensor_values(plan.model, readers, samples, provider, title):
        convs |= {job: fit_conv(job, grids[tensor], arrays) for job in readers[tensor]}
    return FittedOps(grids, convs)
