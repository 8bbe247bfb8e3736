"""What a rewrite did, as plain data."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx

from onnxq.model.bundle import STEPS, WITH_PAST
from onnxq.rewriter.advice import advice, slow_paths
from onnxq.rewriter.emitting import Emitted
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.attention import describe_attention
from onnxq.rewriter.plan.formats import job_bytes

Entry = dict[str, Any]


class Summary(dict[str, Any]):
    """The object that `onnxq rewrite --json` prints, with the rewritten model as `.model`."""

    in_memory: onnx.ModelProto | None = None

    @property
    def model(self) -> onnx.ModelProto:
        if self["dry_run"]:
            raise AttributeError("a dry run makes no model")
        if len(self["graphs"]) > 1:
            raise AttributeError("the model is several graphs: see 'output' and 'graphs'")
        return self.in_memory or onnx.load(self["output"])


def describe(emitted: Sequence[Emitted], check: Entry) -> Entry:
    """A weight is listed once, and a graph that is both a file and a branch counts once."""
    first_with_role = {each.plan.role: each for each in reversed(emitted)}
    distinct = [first_with_role[role] for role in STEPS if role in first_with_role]
    plans = [each.plan for each in distinct]

    def entries(of: Iterable[Emitted], listed: Callable[[Emitted], list[Entry]]) -> list[Entry]:
        if len(emitted) == 1:
            return listed(emitted[0])
        return [entry | {"graph": each.file} for each in of for entry in listed(each)]

    weights = entries(emitted, _weights)
    count = sum(entry["k"] * entry["n"] for entry in weights)
    uses = (use for plan in plans for job in plan.matrix_jobs for use in job.uses)
    fusions: Counter[str] = Counter()
    for plan in plans:
        fusions.update(_fusions(plan))
    # The decoder with a past leaves the same tensors in float as the one without.
    without_past = [each for each in distinct if each.plan.role != WITH_PAST]
    return {
        "opset": max(each.plan.model.opset for each in emitted),
        "quantized_weights": count,
        "bits_per_weight": 8 * sum(entry["bytes"] for entry in weights) / count if count else None,
        "weights": weights,
        "float_types": sorted({str(use.dtype) for use in uses}),
        "activations": entries(distinct, _activations),
        "hidden": entries(distinct, _hidden),
        "attention": entries(distinct, lambda each: describe_attention(each.plan.attention)),
        "slow_paths": list(dict.fromkeys(text for plan in plans for text in slow_paths(plan))),
        "advice": list(advice(plans, check)),
        "fusions": dict(fusions),
        "skipped": entries(without_past, lambda each: each.left_in_float),
    }


def _weights(emitted: Emitted) -> list[Entry]:
    entries = []
    for job in emitted.own_jobs:
        weight, measured = job.weight, emitted.statistics.get(job, {})
        scale_type = measured.get("scale_type", np.dtype(np.float16))
        length = job.format.block_length(weight.n, weight.k)
        entries.append(
            {
                "name": weight.name,
                "sites": [site.label for site in job.sites],
                "k": weight.k,
                "n": weight.n,
                **asdict(job.format),
                **({"block_size": length} if job.expanded else {}),
                "format": str(job.format),
                "compute": job.compute,
                "expanded": job.expanded,
                "calibrated": job.calibrated,
                "bytes": job_bytes(job, job.format, emitted.plan.settings.target, scale_type),
                "relative_error": measured.get("relative_error"),
            }
        )
    return entries


def _activations(emitted: Emitted) -> list[Entry]:
    return [
        {"site": site.name, "layer": site.layer, "format": str(rounding.format)}
        for site, rounding in emitted.plan.rounded_sites.items()
    ]


def _hidden(emitted: Emitted) -> list[Entry]:
    sites = emitted.plan.hidden_sites
    return [{"site": site.name, "layer": site.layer, "inside": site.hidden} for site in sites]


def _fusions(plan: Plan) -> dict[str, int]:
    groups = plan.groups
    return {
        "attention": len(plan.attention.fused),
        "norm": len(plan.norms),
        "gate": sum(bool(group.gate) for group in groups),
        "split": sum(len(group.jobs) > 1 and not group.gate for group in groups),
        "bias": sum(bool(member.bias) for group in groups for member in group.members),
        "activation": sum(bool(group.activation) for group in groups),
        "residual": sum(group.has_residual for group in groups),
        "experts": len(plan.experts),
    }
