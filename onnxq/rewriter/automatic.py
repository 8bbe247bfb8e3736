"""Decide what the `auto` method can do for a model. Where it can do nothing, it is `search`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from onnxq.errors import InputError
from onnxq.graph import Linear
from onnxq.model.interface import Interface
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.plan import Plan, WeightJob

if TYPE_CHECKING:
    from onnxq.rewriter.calibration.channels import Channels

_FEWEST_WEIGHTS = 4_000_000  # with fewer, running the model would take most of the time


def weighed_jobs(plan: Plan) -> list[WeightJob]:
    """The weights whose input channels are to be weighed, if the model can be run."""
    # A checkpoint's weights are not in the graph, and random tokens reach too few experts.
    if any(job.ready or job.uses[0].routed for job in plan.matrix_jobs):
        return []
    jobs = [
        job
        for job in plan.matrix_jobs
        if job.format.method == "auto" and not job.format.is_fine
        if len(job.uses) == 1 and isinstance(job.uses[0], Linear)
    ]
    if sum(job.weight.n * job.weight.k for job in jobs) < _FEWEST_WEIGHTS:
        return []
    interface = Interface(plan.model.proto.graph)
    reads_text = interface.tokens and not interface.tokens.others
    return jobs if reads_text and interface.logits_name() else []


def freely_scaled(plan: Plan, jobs: list[WeightJob]) -> set[WeightJob]:
    """The weights whose MatMul applies a norm's gain, which takes channel scales at no cost."""
    normed = {node for fused in plan.norms if not fused.is_shared for node in fused.linears}
    return {job for job in jobs if plan.channel_scales and job.uses[0].node in normed}


def channel_weights(plan: Plan, journal: Journal) -> dict[WeightJob, Channels]:
    """What a trial run tells of each job that it can, and a note of what was done."""
    found, cause = {}, ""
    if jobs := weighed_jobs(plan):
        if find_spec("onnxruntime") is None:
            cause = ". With ONNX Runtime installed (onnxq's 'cpu' extra), a causal model loses less"
        else:
            from onnxq.rewriter.calibration.channels import weigh_channels

            try:
                found = weigh_channels(
                    plan.model, jobs, freely_scaled(plan, jobs), plan.settings.provider
                )
            except (InputError, MemoryError) as error:
                cause = f", as a trial run failed: {error}"
    if found:
        journal.note(
            f"Weighed the input channels of {len(found)} matrices by running the model on random "
            "tokens. To use the weights alone: --method search"
        )
    elif any(job.format.method == "auto" and not job.ready for job in plan.matrix_jobs):
        journal.note(f"Chose codes from the weights alone{cause}.")
    return found
