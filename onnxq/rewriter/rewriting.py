"""`onnxq.rewrite`."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack, get_type_hints

import onnx

from onnxq.errors import InputError, check_choice, suggestion, warn
from onnxq.files import PathLike
from onnxq.graph import Model, ModelSource, load
from onnxq.graph.output import usual_data_path
from onnxq.graph.save import Store
from onnxq.model.bundle import find_graphs
from onnxq.model.config_files import find_companions
from onnxq.rewriter import quantizing, summary, tensorrt
from onnxq.rewriter.destination import checked_output, write_output
from onnxq.rewriter.journal import Journal, journal_for
from onnxq.rewriter.options import PATH_OPTIONS, Keywords
from onnxq.rewriter.passes.pipeline import apply_plan
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, ReadyWeight, make_plan
from onnxq.rewriter.recipes import make_settings, recipe_text
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.summary import Summary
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
    for name in sorted(options.keys() - _KEYWORDS.keys()):
        raise TypeError(f"rewrite() has no argument '{name}'.{suggestion(name, _KEYWORDS)}")
    settings = _with_provider(make_settings(options, recipe), provider)
    if graphs := find_graphs(model):
        from onnxq.rewriter.folders import rewrite_folder

        return rewrite_folder(model, graphs, output, settings, recipe, bool(dry_run))
    return _rewrite(model, output, settings, {}, recipe, bool(dry_run))


def _with_provider(settings: Settings, provider: str) -> Settings:
    """No recipe holds this option, since it belongs to the machine."""
    check_choice("the provider", provider, ("cpu", "cuda"))
    if provider == "cuda" and (obstacles := runtime.cuda_obstacles()):
        raise InputError(f"CUDA cannot be used: {'; '.join(obstacles)}")
    return replace(settings, options={**settings.options, "provider": provider})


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
    model = load(source)
    companions = find_companions(model.path) if model.path else []
    named = filter(None, (recipe, *map(settings.options.get, PATH_OPTIONS)))
    inputs = [*model.files, *companions, *map(Path, named)]
    path = checked_output(model, output, inputs)
    data_name = usual_data_path(path).name if path else None
    result = Summary(
        input=model.path and str(model.path),
        output=path and str(path),
        target=settings.target,
        dry_run=dry_run,
        input_bytes=sum(file.stat().st_size for file in model.files) or model.proto.ByteSize(),
        copied=[],
        recipe=None,
    )
    from onnxq.rewriter import folders  # late, since it uses carry_out

    if path and folders.calibrates_in_halves(model, settings):
        folders.rewrite_halves(model, path, settings, inputs, result)
        result["seconds"] = round(time.perf_counter() - started, 2)
        return result
    can_resume = settings.calibration and model.path and not dry_run
    keeping = journal_for(path, recipe_text(settings), inputs) if path and can_resume else None
    with keeping or nullcontext(Journal()) as journal:
        model, plan, samples = _prepare(model, settings, ready, data_name, dry_run, journal)
        make = partial(carry_out, model, plan, samples, result, journal=journal)
        if dry_run:
            make(Store(data_name or "model.onnx.data"))
        elif path is None:
            result._in_memory = make(Store())
        else:
            chosen = recipe_text(plan.settings) if "max_size" in settings.options else None
            result.update(write_output(path, make, chosen, model.path, inputs))
    result["seconds"] = round(time.perf_counter() - started, 2)
    return result


def _prepare(
    model: Model,
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
    data_name: str | None,
    dry_run: bool,
    journal: Journal,
) -> tuple[Model, Plan, Any]:
    """The model to edit, the final plan, and the calibration samples if the work needs any."""
    model, plan = make_plan(model, settings, ready)
    notes = plan.notes
    for note in notes:
        warn(note)
    if "max_size" not in settings.options:
        # A dry run reads the data too, to refuse what the real run would.
        samples = quantizing.load_calibration(model, plan, check_only=dry_run, journal=journal)
        return model, plan, None if dry_run else samples
    from onnxq.rewriter.size_budget import Budget

    budget = Budget(model, plan, data_name)
    if not plan.needs_data:  # it fits, and no format is open to choice
        return model, plan, None
    samples = quantizing.load_calibration(model, plan, journal=journal)
    model, plan = budget.spend(samples, journal)
    for note in plan.notes:
        if note not in notes:
            warn(note)
    return model, plan, samples


def carry_out(
    model: Model,
    plan: Plan,
    samples: Any,
    result: Summary,
    data: Store,
    quantize: Callable[[quantizing.Statistics], Iterable[Quantized]] | None = None,
    journal: Journal | None = None,
) -> onnx.ModelProto:
    """Quantize and edit, and add what was done to the summary. `quantize` gives the weights."""
    floats, reasons = summary.float_constants(model), summary.weight_reasons(model, plan)
    statistics: quantizing.Statistics = {}
    journal = journal or Journal()
    if quantize:
        weights = quantize(statistics)
    elif result["dry_run"]:
        weights = quantizing.blank_weights(plan)
    else:
        weights = quantizing.quantized_weights(model, plan, samples, statistics, journal)
    proto = apply_plan(model, plan, weights, quantizing.static_ranges(model, plan, samples), data)

    if plan.settings.target == "qdq" and (plan.jobs or plan.edges):
        signed = [job.weight.name for job in statistics if statistics[job]["least_scale"] <= 0]
        for broken in tensorrt.broken_rules(model, signed, any(job.ready for job in plan.jobs)):
            warn(broken)

    described = summary.describe_plan(plan, statistics)
    count = sum(job.weight.n * job.weight.k for job in plan.jobs)
    size = sum(entry["bytes"] for entry in described["weights"])
    result.update(
        output_bytes=proto.ByteSize() + data.size,
        opset=model.opset,
        quantized_weights=count,
        bits_per_weight=8 * size / count if count else None,
        **described,
        steps=journal.steps,
        skipped=list(summary.left_in_float(model, floats, reasons)),
    )
    return proto
