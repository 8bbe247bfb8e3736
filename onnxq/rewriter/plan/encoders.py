"""Encoders read many tokens at once. Stock ONNX Runtime's MatMulNBits is then slower than float."""

import numpy as np

from onnxq.graph import Linear
from onnxq.rewriter.plan.records import Plan

# Loading takes about 23 bytes for each weight that is expanded, so a larger model stays small.
MOST_EXPANDED = 150_000_000


def is_encoder(plan: Plan) -> bool:
    """Whether a graph has attention, and is not one that writes text a token at a time."""
    names = {site.name for site in plan.sites}
    fused = plan.attention.fused
    if any(site.cross for site in plan.sites) or any("past_key" in each.feeds for each in fused):
        return False
    if "lm_head" in names:
        return bool(fused) and not any(each.form.causal for each in fused)
    return bool(fused) or "attn_proj" in names


def is_cpu_encoder(plan: Plan) -> bool:
    """One in half precision is meant for a GPU, where MatMulNBits is fast."""
    uses = [use for job in plan.matrix_jobs for use in job.uses]
    return is_encoder(plan) and all(use.dtype == np.float32 and not use.routed for use in uses)


def can_expand(plan: Plan) -> bool:
    """Whether it is small enough for the runtime to make every linear's float matrix at load."""
    linears = [job for job in plan.matrix_jobs if any(isinstance(u, Linear) for u in job.uses)]
    return sum(job.weight.n * job.weight.k for job in linears) <= MOST_EXPANDED


def has_float_bodies(plan: Plan) -> bool:
    """Whether our linears are plain MatMuls where the library is absent."""
    return plan.settings.target.HAS_OWN_OPS and is_cpu_encoder(plan) and can_expand(plan)
