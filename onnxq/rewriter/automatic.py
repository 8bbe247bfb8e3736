"""Decide what the `auto` method can do for a model. Where it can do nothing, it is `search`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from onnxq.errors import InputError
from onnxq.graph import Linear
from onnxq.model.interface import EMBEDDINGS, Interface
from onnxq.model.vision_language import is_vision_language_part
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.plan import Plan, WeightJob

if TYPE_CHECKING:
    from onnxq.rewriter.calibration.channels import Channels

_FEWEST_WEIGHTS = 4_000_000  # with fewer, running the model would take most of the time
# Elsewhere the large channels change from token to token, and fixed scales do harm.
_AFTER_A_NORM = ("attn_qkv", "attn_q", "attn_k", "attn_v", "mlp_gate_up", "mlp_gate", "mlp_up")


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
    reads_text = bool(interface.tokens and not interface.tokens.others)
    if EMBEDDINGS in interface.ports and is_vision_language_part(plan.model):
        reads_text = True  # through the embedding beside it
    return jobs if reads_text and interface.logits_name() else []


def freely_scaled(plan: Plan, jobs: list[WeightJob]) -> set[WeightJob]:
    """The weights whose MatMul applies a norm's gain, which takes channel scales at no cost."""
    normed = {node for fused in plan.norms if not fused.is_shared for node in fused.linears}
    return {job for job in jobs if plan.channel_scales and job.uses[0].node in normed}


def smoothed_jobs(plan: Plan) -> list[WeightJob]:
    """The integer MatMuls whose input channels are to be evened out, if the model can be run."""
    return [
        job
        for job in plan.matrix_jobs
        if job.format.bounds_pairs and job.format.method == "auto"
        if plan.channel_scales and job.can_scale and job.sites[0].name in _AFTER_A_NORM
    ]


def channel_weights(plan: Plan, journal: Journal) -> dict[WeightJob, Channels]:
    """What a trial run tells of each job that it can, and a note of what was done."""
    weighed: dict[WeightJob, Channels] = {}
    smoothed: dict[WeightJob, Channels] = {}
    to_weigh, to_smooth, cause = weighed_jobs(plan), smoothed_jobs(plan), ""
    if (to_weigh or to_smooth) and find_spec("onnxruntime") is None:
        kind = "a causal model" if to_weigh else "the model"
        cause = f". With ONNX Runtime installed (onnxq's 'cpu' extra), {kind} loses less"
    elif to_weigh or to_smooth:
        from onnxq.rewriter.calibration.channels import weigh_channels
        from onnxq.rewriter.calibration.smoothing import smoothed_channels

        model, provider = plan.model, plan.settings.provider
        try:
            if to_weigh:
                weighed = weigh_channels(model, to_weigh, freely_scaled(plan, to_weigh), provider)
            if to_smooth:
                smoothed = smoothed_channels(model, to_smooth, provider)
        except (InputError, MemoryError) as error:
            cause = f", as a trial run failed: {error}"
    opt_out = "To use the weights alone: --method search"
    if weighed:
        journal.note(
            f"Weighed the input channels of {len(weighed)} matrices by running the model on random "
            f"tokens. {opt_out}"
        )
    if smoothed:
        journal.note(
            f"Evened out the input channels of {len(smoothed)} matrices by running the model on "
            f"made-up inputs. {opt_out}"
        )
    is_automatic = any(job.format.method == "auto" and not job.ready for job in plan.matrix_jobs)
    if is_automatic and not (weighed or smoothed):
        journal.note(f"Chose codes from the weights alone{cause}.")
    return weighed | smoothed
