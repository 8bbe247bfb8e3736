"""`onnxq.rewrite`: open, plan, quantize, emit, check and save, for one graph or several."""

import inspect
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, get_type_hints

from onnxq.errors import CheckFailed, InputError, check_choice, suggestion, warn
from onnxq.files import PathLike
from onnxq.graph import ModelSource
from onnxq.hosts import web
from onnxq.model.bundle import Bundle, open_bundle
from onnxq.model.config_files import CARD, own_files
from onnxq.model.shared_data import SharedStore
from onnxq.rewriter import tensorrt
from onnxq.rewriter.check import Unchecked
from onnxq.rewriter.check.attempts import Draft, Planner
from onnxq.rewriter.check.safe_widths import safe_settings
from onnxq.rewriter.destination import (
    Destination,
    choose_destination,
    stage_recipe,
)
from onnxq.rewriter.emitting import Emitted, emit
from onnxq.rewriter.host_files import for_host, prepare_for_host, stage_files
from onnxq.rewriter.journal import Journal, journal_for
from onnxq.rewriter.model_card import stage_card
from onnxq.rewriter.options import Keywords, flag
from onnxq.rewriter.plan import Plan, ReadyWeight
from onnxq.rewriter.quantizing import Calibration, blank_weights
from onnxq.rewriter.recipes import make_settings, recipe_text
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.summary import Summary, describe
from onnxq.running import runtime
from onnxq.terminal import size_text

_KEYWORDS = get_type_hints(Keywords)


def rewrite(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    dry_run: bool = False,
    check: bool = True,
    host: str | None = None,
    provider: str = "cpu",
    **options: Unpack[Keywords],
) -> Summary:
    """Quantize a model: a file, a folder that holds one, or a proto, which is not changed.

    The options are those of `onnxq rewrite`; None means the recipe's value, or else the default.
    Without `output`, a file is written to `<stem>.int4.onnx` beside it, and a proto's result stays
    in memory. Either way it is the summary's `.model`. `provider` is where calibration runs.
    `host` is the flag `--for`: with "genai" or "web", the output is laid out for that host.
    A result that fails the check, or that cannot hold a limit, raises CheckFailed.
    """
    if "asymmetric" in options:  # the nearest name, act_asymmetric, would mislead
        raise TypeError("rewrite() has no argument 'asymmetric'. Write symmetric=False.")
    for name in sorted(options.keys() - _KEYWORDS.keys()):
        raise TypeError(f"rewrite() has no argument '{name}'.{suggestion(name, _KEYWORDS)}")
    settings = make_settings(options, recipe, provider)
    if host is not None:
        settings = for_host(settings, host)
    check_choice("the provider", provider, ("cpu", "cuda"))
    if provider == "cuda" and (obstacles := runtime.cuda_obstacles()):
        raise InputError(f"CUDA cannot be used: {'; '.join(obstacles)}")
    if settings.limits and not check:
        raise InputError(f"{flag(next(iter(settings.limits)))} cannot be judged with --no-check")
    return _rewrite(model, output, settings, {}, recipe, dry_run=bool(dry_run), check=bool(check))


def _with_keywords(signature: inspect.Signature) -> inspect.Signature:
    *named, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _KEYWORDS.items()
    ]
    return signature.replace(parameters=[*named, *keywords])


# So that help() and completion list the options.
rewrite.__signature__ = _with_keywords(inspect.signature(rewrite))  # type: ignore[attr-defined]


def rewrite_ready(
    model: ModelSource, output: PathLike, ready: Mapping[str, ReadyWeight], **options: Any
) -> Summary:
    """Rewrite a model, taking the weights of the named initializers ready-made.

    The model has only stand-ins for those, so there is nothing to check the result against.
    """
    settings = replace(make_settings(options), chooses_widths=False)
    return _rewrite(model, output, settings, ready, None, dry_run=False, check=False)


def _rewrite(
    source: ModelSource,
    output: PathLike | None,
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
    recipe: PathLike | None,
    *,
    dry_run: bool,
    check: bool,
) -> Summary:
    started = time.perf_counter()
    bundle = open_bundle(source)
    beside = own_files(bundle.entry.path).values() if bundle.entry.path else []
    inputs = [*bundle.files, *beside, *settings.paths, *([Path(recipe)] if recipe else [])]
    destination = choose_destination(bundle, output, inputs, settings.host)
    if settings.host:
        prepare_for_host(bundle, destination, settings)
    summary = Summary(
        input=bundle.path and str(bundle.path),
        output=destination.path and str(destination.path),
        graphs=list(destination.names.values()) if destination.path else [],
        target=settings.target.NAME,
        dry_run=dry_run,
        input_bytes=bundle.size,
        copied=[],
        recipe=None,
    )
    planner = Planner(bundle, ready)
    plans = _first_plans(planner, settings, check)
    if settings.host == "web":  # what is known before the work, at 4 bits a weight
        count = sum(job.weight.n * job.weight.k for plan in plans for job in plan.jobs)
        web.check_loadable(bundle.entry.proto, count // 2)
    with _journal(bundle, destination, settings, dry_run) as journal:
        calibration = Calibration(journal)
        if any(plan.integer_ops for plan in plans):
            from onnxq.rewriter.lossy_convolutions import settle_convolutions  # slow to load

            plans = settle_convolutions(planner, plans, calibration, dry_run)
        if settings.max_size and not settings.limits:
            from onnxq.rewriter.size_budget import spend_budget  # late, as it is slow to load

            plans = spend_budget(bundle, plans, destination, calibration)
            planner.warn_of(plans)
        with _files(destination, dry_run) as (scratch, store):
            draft = Draft(planner, destination.names, store, scratch, calibration)
            if dry_run:
                summary["check"] = _rehearse(draft, plans, check)
            else:
                summary["check"] = _write_checked(draft, plans, check)
            assert draft.settings
            if settings.max_size and store.total_size > settings.max_size and not dry_run:
                cause = "holds the limit" if settings.limits else "passes the check"
                size = size_text(store.total_size)
                raise CheckFailed(f"the smallest file that {cause} is {size}, over --max-size")
            if settings.host == "web":
                web.check_loadable(store.graphs[destination.main.name], store.size)
            summary.update(describe(draft.emitted, summary["check"]), output_bytes=store.total_size)
            if scratch and (first := bundle.entry.path):
                graph = store.graphs[destination.main.name]
                summary["copied"] = stage_files(first, graph, destination, scratch, settings.host)
                if stage_card(bundle, settings, summary, destination, scratch):
                    summary["copied"].append(CARD)
            if scratch and (settings.max_size or settings.limits):
                chosen = recipe_text(draft.settings)
                summary["recipe"] = str(stage_recipe(chosen, destination, scratch))
    if not dry_run and not destination.path:
        summary.in_memory = store.graphs[destination.main.name]
    _warn_of_tensorrt(draft.emitted)
    steps = [*journal.steps, *(step for each in draft.emitted for step in each.steps)]
    summary.update(
        steps=list(dict.fromkeys(steps)), seconds=round(time.perf_counter() - started, 2)
    )
    return summary


def _first_plans(planner: Planner, settings: Settings, check: bool) -> list[Plan]:
    """Plan, and warn as early as can be."""
    given = dict(settings.given)
    if settings.limits:  # a size budget is then one more limit, which the result is held to
        given.pop("max_size", None)
    if check and settings.calibration_data and (settings.limits or settings.chooses_widths):
        given.setdefault("hold_out", True)  # written out, so that the file's recipe repeats it
    plans = planner.plans(replace(settings, given=given))
    if any(plan.edges for plan in plans):  # wider weights would hide what the rounding costs
        plans = [replace(p, settings=replace(p.settings, chooses_widths=False)) for p in plans]
    planner.warn_of(plans)
    return plans


def _files(
    destination: Destination, dry_run: bool
) -> AbstractContextManager[tuple[Path | None, SharedStore]]:
    """The scratch folder, if anything is to be written, and the store for the weights."""
    if dry_run or not destination.path:
        return nullcontext((None, destination.unwritten_store(counting=dry_run)))
    return destination.staged()


def _rehearse(draft: Draft, plans: list[Plan], check: bool) -> dict[str, Any]:
    """Size the plans with blank weights, and refuse the data that the real run would."""
    settings = plans[0].settings
    if not check and settings.chooses_widths:
        plans = draft.planner.plans(safe_settings(plans))
    for plan in plans:
        draft.calibration.check(plan)
    bundle = draft.planner.bundle
    draft.emitted = emit(bundle, plans, draft.names, draft.store, draft.calibration, blank_weights)
    may_change = check and (settings.chooses_widths or settings.limits)
    outlook = ", and the real run may choose other widths" if may_change else ""
    return {"checked": False, "reason": f"this is a dry run{outlook}"}


def _write_checked(draft: Draft, plans: list[Plan], check: bool) -> dict[str, Any]:
    """Returns the summary's entry on the check."""
    settings, reason = plans[0].settings, "--no-check was given"
    if not any(plan.changes_model for plan in plans):
        draft.write(plans)
        return {"checked": False, "reason": "nothing was changed"}
    if check:
        from onnxq.rewriter.check.checking import Check  # late, as it is slow to load

        try:
            return Check(draft, plans).run()
        except Unchecked as cause:
            reason = str(cause)
        if settings.limits:
            raise InputError(f"a limit cannot be judged: {reason}")
    if draft.emitted:  # the check gave up after a first attempt, which used the plans up
        plans = draft.planner.plans(settings)
    if settings.chooses_widths:
        plans = draft.planner.plans(safe_settings(plans))
    if plans[0].settings != draft.settings:
        draft.write(plans)
    if settings.chooses_widths:
        draft.calibration.journal.note("Took the widths that are safe for this kind of model.")
    return {"checked": False, "reason": reason}


def _journal(
    bundle: Bundle, destination: Destination, settings: Settings, dry_run: bool
) -> AbstractContextManager[Journal]:
    """On disk where a calibration from one file to another could be resumed."""
    if settings.calibration and bundle.path and not dry_run:
        return journal_for(destination.main, recipe_text(settings), destination.inputs)
    return nullcontext(Journal())


def _warn_of_tensorrt(emitted: Sequence[Emitted]) -> None:
    broken: dict[str, None] = {}
    for each in emitted:
        plan = each.plan
        if plan.settings.target.FOLLOWS_TENSORRT and (plan.jobs or plan.edges):
            signed = [
                job.weight.name for job, s in each.statistics.items() if s["least_scale"] <= 0
            ]
            is_checkpoint = any(job.ready for job in plan.jobs)
            broken |= dict.fromkeys(tensorrt.broken_rules(plan.model, signed, is_checkpoint))
    for rule in broken:
        warn(rule)
