"""`onnxq.rewrite`: open, plan, quantize, emit and save, for a model of one graph or several."""

import inspect
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Unpack, get_type_hints

from onnxq.errors import InputError, check_choice, suggestion, warn
from onnxq.files import PathLike
from onnxq.graph import ModelSource
from onnxq.model.bundle import Bundle, open_bundle
from onnxq.model.config_files import own_files
from onnxq.model.shared_data import save_graphs
from onnxq.rewriter import tensorrt
from onnxq.rewriter.destination import (
    Destination,
    choose_destination,
    stage_own_files,
    stage_recipe,
)
from onnxq.rewriter.emitting import Emitted, emit, plain_graphs
from onnxq.rewriter.journal import Journal, journal_for
from onnxq.rewriter.notes import warnings_on
from onnxq.rewriter.options import Keywords
from onnxq.rewriter.plan import Plan, ReadyWeight, make_plans
from onnxq.rewriter.quantizing import Calibration, blank_weights
from onnxq.rewriter.recipes import make_settings, recipe_text
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.summary import Summary, describe
from onnxq.running import runtime

_KEYWORDS = get_type_hints(Keywords)


def rewrite(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    dry_run: bool = False,
    provider: str = "cpu",
    **options: Unpack[Keywords],
) -> Summary:
    """Quantize a model: a file, a folder that holds one, or a proto, which is not changed.

    The options are those of `onnxq rewrite`; None means the recipe's value, or else the default.
    Without `output`, a file is written to `<stem>.int4.onnx` beside it, and a proto's result stays
    in memory. Either way it is the summary's `.model`. `provider` is where calibration runs.
    """
    if "asymmetric" in options:  # the nearest name, act_asymmetric, would mislead
        raise TypeError("rewrite() has no argument 'asymmetric'. Write symmetric=False.")
    for name in sorted(options.keys() - _KEYWORDS.keys()):
        raise TypeError(f"rewrite() has no argument '{name}'.{suggestion(name, _KEYWORDS)}")
    settings = make_settings(options, recipe, provider)
    check_choice("the provider", provider, ("cpu", "cuda"))
    if provider == "cuda" and (obstacles := runtime.cuda_obstacles()):
        raise InputError(f"CUDA cannot be used: {'; '.join(obstacles)}")
    return _rewrite(model, output, settings, {}, recipe, bool(dry_run))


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
    """Rewrite a model, taking the weights of the named initializers ready-made."""
    return _rewrite(model, output, make_settings(options), ready, None, False)


def _rewrite(
    source: ModelSource,
    output: PathLike | None,
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
    recipe: PathLike | None,
    dry_run: bool,
) -> Summary:
    started = time.perf_counter()
    bundle = open_bundle(source)
    beside = own_files(bundle.entry.path).values() if bundle.entry.path else []
    inputs = [*bundle.files, *beside, *settings.paths, *([Path(recipe)] if recipe else [])]
    destination = choose_destination(bundle, output, inputs)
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
    with _journal(bundle, destination, settings, dry_run) as journal:
        calibration = Calibration(journal)
        plans = _final_plans(bundle, destination, settings, ready, calibration)
        if dry_run:
            for plan in plans:
                calibration.check(plan)
        if dry_run or not destination.path:
            store = destination.unwritten_store(counting=dry_run)
            blank = blank_weights if dry_run else None
            emitted = emit(bundle, plans, destination.names, store, calibration, blank)
            summary.in_memory = None if dry_run else store.graphs[destination.main.name]
        else:
            with destination.staged() as (scratch, store):
                emitted = emit(bundle, plans, destination.names, store, calibration)
                save_graphs(store, scratch)
                if bundle.entry.path:
                    summary["copied"] = stage_own_files(
                        bundle.entry.path, destination.main, scratch
                    )
                if settings.max_size:
                    chosen = recipe_text(plans[0].settings)
                    summary["recipe"] = str(stage_recipe(chosen, destination, scratch))
    _warn_of_tensorrt(emitted)
    summary.update(describe(emitted), output_bytes=store.total_size, steps=journal.steps)
    summary["seconds"] = round(time.perf_counter() - started, 2)
    return summary


def _journal(
    bundle: Bundle, destination: Destination, settings: Settings, dry_run: bool
) -> AbstractContextManager[Journal]:
    """On disk where a calibration from one file to another could be resumed."""
    if settings.calibration and bundle.path and not dry_run:
        return journal_for(destination.main, recipe_text(settings), destination.inputs)
    return nullcontext(Journal())


def _final_plans(
    bundle: Bundle,
    destination: Destination,
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
    calibration: Calibration,
) -> list[Plan]:
    """Plan, spend the size budget if there is one, and warn as early as can be."""
    plans = make_plans(plain_graphs(bundle, settings), settings, ready)
    warnings = warnings_on(plans)
    for warning in warnings:
        warn(warning)
    if settings.max_size:
        from onnxq.rewriter.size_budget import spend_budget  # late, as it needs ONNX Runtime

        plans = spend_budget(bundle, plans, destination, calibration)
        for warning in warnings_on(plans):
            if warning not in warnings:
                warn(warning)
    return plans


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
