"""With `--filters int8`, leave in float the Convs that lose most for the time that they save."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxq.errors import InputError, some
from onnxq.rewriter.calibration.convolutions import convolution_losses
from onnxq.rewriter.check.attempts import Planner
from onnxq.rewriter.check.safe_widths import safe_settings
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.quantizing import Calibration
from onnxq.rewriter.widths import rules_for

# What the integer Convs may lose together in a trial, whose weights are not yet fitted. The aim
# is a KL of 0.1 on inputs that calibration did not see, which can lose more than those it did.
_MOST_LOSS = 0.07


def settle_convolutions(
    planner: Planner, plans: list[Plan], calibration: Calibration, dry_run: bool
) -> list[Plan]:
    """Plans whose settings have rules for those Convs, so that a recipe repeats the choice."""
    settings = plans[0].settings
    is_chosen_already = settings.rules and "filters" not in settings.flags
    if not dry_run and not is_chosen_already and (lossy := _lossy_jobs(plans, calibration)):
        names = some([f"'{job.weight.name}'" for job in lossy], 3)
        calibration.journal.note(f"Left in float the Convs that lose most in 8 bits: {names}.")
        if len(lossy) == sum(job.integer for plan in plans for job in plan.jobs):
            return planner.plans(replace(settings, given={**settings.given, "filters": "float"}))
        rules = rules_for(plans, {tuple(lossy): {"skip": True}})
        plans = planner.plans(replace(settings, rules=(*settings.rules, *rules)))
    if settings.chooses_widths and not settings.limits and any(p.integer_ops for p in plans):
        # The floors are for weights alone. To reach one, the check would give up the speed.
        plans = planner.plans(replace(safe_settings(plans), chooses_widths=False))
    return plans


def _lossy_jobs(plans: Sequence[Plan], calibration: Calibration) -> list[WeightJob]:
    lossy = []
    for plan in (plan for plan in plans if plan.integer_ops):
        jobs = [op.job for op in plan.integer_ops if op.job]
        measure = partial(_stakes, plan, calibration)
        losses, work = calibration.journal.part(plan.name).array("convolutions", measure).T
        if not np.isfinite(losses).all():
            raise InputError("the model's output holds NaN or infinity on the calibration data")
        best_first = np.argsort(losses / work)
        lossy += [jobs[at] for at in best_first[np.cumsum(losses[best_first]) > _MOST_LOSS][::-1]]
    return lossy


def _stakes(plan: Plan, calibration: Calibration) -> np.ndarray:
    stakes = convolution_losses(plan, calibration.samples(plan), _MOST_LOSS)
    return np.array(list(stakes.values()))
