"""The widths for a model that could not be checked: those that are safe for its kind."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from onnxq.model.interface import Interface
from onnxq.model.task import reads_images
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.formats import has_fast_odd_widths
from onnxq.rewriter.settings import Rule, Settings

_LARGE_LANGUAGE_MODEL = 1e9  # weights; larger models lose less
_FLOAT_FILTER_SHARE = 0.01  # of a vision model's Conv weights: its first layers, which lose most


def safe_settings(plans: Sequence[Plan]) -> Settings:
    settings, (plan, *others) = plans[0].settings, plans
    interface = Interface(plan.model.proto.graph)
    has_head = any(site.name == "lm_head" for site in plan.sites)
    is_language_model = has_head and interface.tokens and not others
    if is_language_model and _weight_count(plan) >= _LARGE_LANGUAGE_MODEL:
        bits = 4
    elif has_fast_odd_widths(plans):
        bits = 5 if is_language_model else 6
    else:
        bits = 8

    filters = [job.weight for job in plan.jobs if job.expanded and reads_images(interface)]
    totals = list(accumulate(weight.n * weight.k for weight in filters))
    first = [
        f"weight:{weight.name}"
        for weight, total in zip(filters, totals, strict=True)
        if total <= _FLOAT_FILTER_SHARE * totals[-1]
    ]
    rules = (*settings.rules, *([Rule({"sites": first, "skip": True})] if first else []))
    width = {"bits": bits} if any(each.matrix_jobs for each in plans) else {}
    return replace(settings, given={**settings.given, **width}, rules=rules)


def _weight_count(plan: Plan) -> int:
    return sum(job.weight.n * job.weight.k for job in plan.jobs)
